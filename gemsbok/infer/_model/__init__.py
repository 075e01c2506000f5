"""Turn a program and its data into a log-density over one unconstrained vector.

Start with `Model` in `model.py`, and then read `Target` in `log_density.py`. A model traces the
program once (`traced_program.py`), lists its sites (`site_info.py`), and replays it under the
handler in `constrain.py`. That handler gives each latent its value through a chart: see
`transforms.py` for distributions, `site_transforms.py` for simulators, and `support_maps.py` for
the maps beneath both.
"""
