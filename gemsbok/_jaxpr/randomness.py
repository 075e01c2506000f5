"""Tell which operations are random. What isn't known to be harmless counts as random."""

from jax.extend.core import JaxprEqn

from gemsbok._jaxpr.equations import bodies
from gemsbok._jaxpr.types import is_key

_KEY_TO_KEY = {"random_clone", "random_fold_in", "random_seed", "random_split", "random_wrap"}
# These give other numbers at each run, even from the same inputs.
KEYLESS_SAMPLERS = frozenset(["rng_uniform"])
# Generators that take their state as plain integers, or take none.
_WITHOUT_A_KEY = ("rng_", "threefry", "philox")


class _RandomPrimitives:
    """JAX's ways to a random number. Each JAX version has its own, all named alike."""

    def __contains__(self, primitive: object) -> bool:
        name = getattr(primitive, "name", "")
        return name.startswith(("random_", *_WITHOUT_A_KEY)) and name not in _KEY_TO_KEY


RANDOM_PRIMITIVES = _RandomPrimitives()


def is_random(eqn: JaxprEqn) -> bool:
    """Whether an equation is one of JAX's generators, or turns a key into anything but a key.

    One with a body is judged by that body's equations, and an effect by its handlers.
    """
    if eqn.primitive in RANDOM_PRIMITIVES:
        return True
    if eqn.primitive.name.startswith("gemsbok_") or any(True for _ in bodies(eqn.params)):
        return False
    takes_a_key = any(is_key(atom.aval) for atom in eqn.invars)
    return takes_a_key and not all(is_key(var.aval) for var in eqn.outvars)
