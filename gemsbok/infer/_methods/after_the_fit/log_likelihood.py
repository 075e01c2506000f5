"""Score data that a fit hasn't seen."""

from typing import Any

from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import Path
from gemsbok.infer._data.read import check_counts
from gemsbok.infer._methods.after_the_fit.fitted import Fitted, other_shapes
from gemsbok.infer._model import Gaps, Model, imputed_name
from gemsbok.infer._results.pointwise import Pointwise
from gemsbok.infer._results.posterior import Posterior
from gemsbok.infer._runtime.devices import placed
from gemsbok.infer._runtime.draws import evenly
from gemsbok.infer._types import ByPath, Named, Program, Values
from gemsbok.ppl._internal import Evidence, RandomSite


@placed()
def log_likelihood(
    program: Program,
    /,
    *args: PyTree,
    posterior: Posterior,
    observed: Named,
    num_samples: int | None = None,
) -> dict[Any, Any]:
    """The log-density of each of the `observed` values at each of a posterior's draws, by site.

    The arguments and the data may be new, such as rows that were held out. The terms are as in
    `Posterior.log_likelihood`, and have the shape (chains, draws, ...). To score the rest of a
    series, pass all of it and take the last terms. `num_samples` takes only that many draws of each
    chain.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior is what a fit or infer.load returned, not {posterior!r}.")
    chains, count = posterior._shape
    if num_samples is not None:
        check_counts(num_samples=num_samples)
    picks = evenly(min(num_samples or count, count), count)
    fitted, model = Fitted(posterior, picks), Model(program, args, observed or {}, Gaps.IMPUTED)
    if not model.data.observed:
        raise ValueError("There is nothing to score. Give the data as observed={name: values}.")
    fitted.check_columns(model.traced.columns)
    draws = _draws(model, fitted)
    return Pointwise(model, draws)(draws, (chains, len(picks)))


def _draws(model: Model, fitted: Fitted) -> Values:
    """The posterior's draws that still fit the program. Whatever it lacks will be summed out."""
    draws: Values = ByPath()
    for site in (model.site(path).as_a(RandomSite) for path in model.simulator_draws):
        owner = (*site.scopes, site.latent_of)
        if not fitted.is_continued_by(owner, _evidence(model, owner), and_no_more=True):
            raise NotImplementedError(
                f"{model.site(owner)} has a density only given {site}, and the posterior's draws "
                "of that belong to the data that was fitted. If each row or group has one such "
                "draw, wrap the simulator in ppl.integrate."
            )
    for path in (*model.latents, *model.discrete):
        old, new = fitted.shapes(path), [each.shape for each in model.types(path)]
        if path in fitted and old == new:
            draws[path] = fitted.draws(path)
        elif path in model.latents and path in fitted:
            raise ValueError(
                f"{other_shapes(model.site(path), old or [], new)} Give it the shape that it had, "
                "and pick from it by an index. To score new groups, draw their effects inside the "
                "observed site's simulator, where they are integrated out."
            )
        elif path in model.latents and path not in fitted.origin.observed:
            raise ValueError(
                f"The posterior has no draws for {model.site(path)}. Pass the program that was "
                "fitted, or give that site's values in observed."
            )
    for path in model.tied:
        if fitted.has_imputed(path, _evidence(model, path)):
            (imputed,) = fitted.draws(imputed_name(path))
            if imputed.shape[2:] == model.recorded_types(path)[0].shape:
                draws[path] = [imputed]
    return draws


def _evidence(model: Model, path: Path) -> Evidence:
    return Evidence(model.data.observed[path], [~model.gaps[path]] if path in model.gaps else None)
