"""Backpropagation that rebuilds activations from the output, in place of storing them.

Start at `invertible`, which wraps a function in a `jax.custom_vjp`. Its backward rule is
`backward_pass`. With `custom_ivjp`, users write that rule for one layer themselves.
"""
