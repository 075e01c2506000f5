"""Run a plan on arrays, with ordinary JAX operations.

Start at `run`, which keeps its values in the stores of `partial_arrays`. `integers` checks discrete
unknowns. `fixed_point` differentiates an inverse that takes a loop, and `double_inverse` inverts
it.
"""
