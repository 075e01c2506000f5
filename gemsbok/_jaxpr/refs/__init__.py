"""Follow data through refs, which are JAX's mutable arrays.

Start with `discharge`, which rewrites a jaxpr that uses refs as a pure one. `indexing` gives it
the reads and writes of parts of an array.
"""
