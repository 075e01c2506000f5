"""JAX's primitives for random keys and bits."""

_KEY_TO_KEY = {"random_clone", "random_fold_in", "random_seed", "random_split", "random_wrap"}
KEYLESS_SAMPLERS = frozenset(["rng_uniform"])


class _RandomPrimitives:
    """Every way to a random number. Each JAX version has its own, all named alike."""

    def __contains__(self, primitive: object) -> bool:
        name = getattr(primitive, "name", "")
        return name in KEYLESS_SAMPLERS or (name.startswith("random_") and name not in _KEY_TO_KEY)


RANDOM_PRIMITIVES = _RandomPrimitives()
