"""The handlers of sites. Start with `intervene`, the simplest, and then `score`.

`score` gives the joint density, and `hidden_draws` checks that its terms are the whole of it.
`intervene`, `mask_and_scale` and `noncenter` make new programs from old.
"""
