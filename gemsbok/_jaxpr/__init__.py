"""Trace, walk, rebind and recognise jaxprs. The only code that knows JAX's versions."""
