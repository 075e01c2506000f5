"""Functions that the user promises are monotone, so that their inverse can be searched for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemsbok._analysis import find_root, value_and_slope
from gemsbok._jaxpr import PyTree
from gemsbok.inverse._custom.primitive import InverseRule, Recovered, Request
from gemsbok.inverse._custom.slopes import Differentiable
from gemsbok.inverse._custom.traced_call import Part, UserFunction, name_of, traced_call


def monotone(f: UserFunction) -> UserFunction:
    """Promise that `f` is elementwise and strictly monotone in its first argument, an array.

    Its inverse is then found by a safeguarded search, and differentiated implicitly. Other
    arguments, and arrays that it closes over, must be known.
    """

    @functools.wraps(f, updated=())
    def marked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if (call := traced_call(marked, f, args, kwargs)) is None:
            return f(*args, **kwargs)
        taken = [jnp.shape(call.operands[i]) for i in call.first]
        returned = [y.shape for y in call.out_avals]
        if len(taken) != 1 or taken != returned:
            raise ValueError(
                f"monotone takes an elementwise function of one array, but `{name_of(f)}` maps "
                f"shapes {taken} to {returned}."
            )
        undo = functools.partial(_search, call.forward, jax.typeof(call.operands[0]).dtype)
        return call.finish(InverseRule(name_of(f), 1, call.first.__eq__, undo))

    return marked


def _search(
    forward: Part, dtype: np.dtype, request: Request, results: list[Array], operands: list[Array]
) -> Recovered:
    y = results[0].astype(dtype)
    differentiable = Differentiable.of(forward.of_first(operands), y)
    g = differentiable.function
    x, found = find_root(g, y, *request.bounds[0])
    if not request.mode.log_det:
        return Recovered([x], None, [found])
    _, slope = value_and_slope(g, x)
    # Scaling the tangent unevenly shows whether one element of x reaches another of y.
    weights = (2.0 ** (jnp.arange(x.size) % 7 - 3)).astype(dtype).reshape(x.shape)
    _, weighted = jax.jvp(g, (lax.stop_gradient(x),), (weights,))
    separate = jnp.isclose(weighted, weights * slope, 1e-3, 1e-30, equal_nan=True)
    separate &= differentiable.is_true_at(x) | ~found
    term = -jnp.log(jnp.abs(slope if not request.mode.safe else jnp.where(found, slope, 1)))
    return Recovered([x], [jnp.where(separate, term, jnp.nan)], [found | ~separate])
