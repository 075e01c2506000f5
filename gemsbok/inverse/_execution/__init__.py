"""Run a plan on arrays, with ordinary JAX operations.

Start at `run`, which keeps its values in the stores of `partial_arrays`. `integers` checks discrete
unknowns. `double_inverse` inverts an inverse that takes a loop.
"""
