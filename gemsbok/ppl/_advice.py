"""Say what would work, where a program has no exact density."""

from collections.abc import Sequence
from contextlib import suppress

from jax.extend.core import ClosedJaxpr

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import all_eqns, discharged, own_settings
from gemsbok.effects._internal import activating
from gemsbok.ppl._density.law import listed
from gemsbok.ppl._density.observation import Mask
from gemsbok.ppl._density.program import Density, replayed
from gemsbok.ppl._latents.choose import Search
from gemsbok.ppl._latents.split import draw_of
from gemsbok.ppl._sites.draws import DERIVING

_MOST_DRAWS = 12  # of a program for which it is worth looking


@own_settings()
def density_or_advice(
    jaxpr: ClosedJaxpr, *, may_be_fixed: bool = False, seen: Sequence[Mask] | None = None
) -> Density:
    """`Density.of`, with a refusal that ends in the nearest thing that works.

    Finding that takes a few more derivations, so this is for a refusal that the user will see.
    """
    try:
        return Density.of(jaxpr, may_be_fixed=may_be_fixed, seen=seen)
    except NoDensityError as refusal:
        advice = ""
        with activating(DERIVING), suppress(NoDensityError, NotImplementedError):
            advice = _advice(replayed(discharged(jaxpr, NoDensityError)), seen)
        raise NoDensityError(f"{refusal} {advice}".rstrip()) from None


def _advice(jaxpr: ClosedJaxpr, seen: Sequence[Mask] | None) -> str:
    draws = list(filter(None, map(draw_of, all_eqns(jaxpr))))
    if len(draws) > _MOST_DRAWS:
        return ""
    search = Search(jaxpr, len(jaxpr.out_avals))
    if len(search.nodes) < 2 or not search.candidates:
        return ""
    is_asked = all(draw.source.tolerance is not None for draw in draws)
    if not is_asked:
        with suppress(NoDensityError):
            Density.of(jaxpr, seen=seen, approximated="all")
            return "Or wrap the program in ppl.integrate, which finds its density by quadrature."
    if any(mask is not None for mask in seen or ()):
        return ""  # the gaps may be the cause, and latents are chosen for whole data
    found, advice = search.run(), search.obstacle
    if found is not None:
        advice = (
            f"It has a density given {listed(found[0].latents)}. As the simulator of an observed "
            "site it can be fitted, since a fit takes such draws as latents."
        )
    if is_asked:
        limit = (
            "Quadrature takes one hidden scalar for each independent part of the result, given "
            "which that part has an exact density, with no point mass that moves with the scalar."
        )
        return f"{limit} {advice}"
    return advice
