"""Find the calls of jax.random's samplers in a jaxpr. Start at `find_draws.replay`."""
