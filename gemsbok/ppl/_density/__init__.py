"""Derive the density of what a sampling program returns.

Start at `program.py`, which runs these four passes. The first three read only shapes and constants.

1. `draws/` replays the traced program with each call of a sampler as one draw.
2. `keys/` follows every key, and refuses one that is used twice.
3. `body.py` turns the graph into draws and nodes, and `derive.py` folds them into one `Law`, by
   the table in `rules/`. A scan or a cond that draws gets its law from `control/`.
4. The law scores a value, in ordinary JAX.

docs/internals/densities.md takes a small program through all four.
"""
