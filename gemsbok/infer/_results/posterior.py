"""The result of every method."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NoReturn, Protocol

import jax
import numpy as np

from gemsbok._errors import NoDensityError
from gemsbok._jaxpr import PyTree
from gemsbok.effects._internal import Path
from gemsbok.infer._data.read import check_counts
from gemsbok.infer._results import arviz
from gemsbok.infer._runtime.draws import evenly
from gemsbok.infer._types import Named

# Without being asked, `to_arviz` includes a pointwise log-likelihood of up to this many numbers.
_SMALL_LIKELIHOOD = 25_000_000


@dataclass(frozen=True)
class Origin:
    """What the fitted model's random sites were."""

    latents: tuple[Path, ...]
    summed_out: tuple[Path, ...]
    observed: tuple[Path, ...]
    columns: tuple[tuple[str, ...], ...]  # of each data frame among its arguments


class Likelihood(Protocol):
    """The observed data, and the log-density of each observation at the draws that are picked."""

    size: int  # how many terms a draw has, or 0 if they are given only on request

    def observed(self) -> dict[Any, Any]: ...
    def pointwise(self, picks: slice | np.ndarray) -> dict[Any, Any]: ...


class Posterior:
    """Draws from a fit, whichever method made them.

    Attributes:
        method: The name of the function that made it, such as "nuts".
        samples: NumPy arrays of shape (chains, draws, ...) by name, for the latents, the
            deterministic sites and the names inside simulators. A scope is a dict.
        stats: What the method recorded for each draw, under ArviZ's names.
        log_evidence: The log of the marginal likelihood: estimated by `smc`, approximated by
            `laplace`, bounded from below by `vi`, and otherwise None.
        info: Further results of the method, such as a guide's parameters. They aren't saved.
    """

    def __init__(
        self,
        method: str,
        samples: dict[Hashable, PyTree],
        stats: dict[str, np.ndarray],
        origin: Origin,
        likelihood: Likelihood,
        *,
        log_evidence: float | None = None,
        info: dict[str, PyTree] | None = None,
        extend: Callable[[int, bool], "Posterior"] | None = None,
        labels: arviz.Labels | None = None,
    ) -> None:
        self.method, self.samples, self.stats = method, samples, stats
        self.log_evidence, self.info = log_evidence, info or {}
        self._origin, self._likelihood, self._extend = origin, likelihood, extend
        self._labels = labels or arviz.Labels({}, {})

    def __repr__(self) -> str:
        chains, draws = self._shape
        names = ", ".join(arviz.flatten(self.samples))
        return f"<Posterior from {self.method}: {chains} x {draws} draws of {names}>"

    @property
    def _shape(self) -> tuple[int, int]:
        return next(iter(arviz.flatten(self.samples).values()))[1].shape[:2]

    def __getitem__(self, name: Hashable) -> NoReturn:
        raise TypeError(f"A posterior's draws are in its samples: posterior.samples[{name!r}].")

    def extend(self, num_samples: int, *, progress: bool = True) -> "Posterior":
        """A new posterior with that many more draws in each NUTS chain, and no new warm-up."""
        check_counts(num_samples=num_samples)
        if self._extend is None:
            raise ValueError("Only a run of nuts made in this process can be extended. Fit again.")
        return self._extend(num_samples, progress)

    def log_likelihood(self, num_samples: int | None = None) -> dict[Any, Any]:
        """The log-density of each observation at each draw, by site.

        A row's own label and missing entries are summed out, and a step of a series is given the
        earlier ones. The terms of a site with missing rows are those of the others, along one axis.
        `num_samples` takes only that many of each chain's draws, evenly spaced.
        """
        if num_samples is None:
            return self._likelihood.pointwise(slice(None))
        check_counts(num_samples=num_samples)
        return self._likelihood.pointwise(evenly(min(num_samples, self._shape[1]), self._shape[1]))

    def summary(
        self,
        names: str | Sequence[str] | None = None,
        *,
        prob: float = 0.9,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """A data frame of each element's mean, sd, central interval, ESS and R-hat."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must lie between 0 and 1, but is {prob!r}.")
        labels = self._labels.updated(dims, coords)
        is_chain = self.method in ("nuts", "smc", "unconstrain")
        return arviz.summary(self.samples, labels, names, prob, is_chain)

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: bool | None = None,
        posterior_predictive: Named | None = None,
        prior: Named | None = None,
    ) -> Any:
        """The fit as the installed ArviZ holds one: an InferenceData, or from 1.0 a DataTree.

        `dims` names each site's axes, and `coords` labels them. The pointwise log-likelihood is
        included by default if it has up to 25 million numbers. `posterior_predictive` and `prior`
        take what `predict` returned.
        """
        terms = self.log_likelihood() if log_likelihood else {}
        size = self._likelihood.size * self._shape[0] * self._shape[1]
        if log_likelihood is None and 0 < size <= _SMALL_LIKELIHOOD:
            with suppress(NoDensityError, NotImplementedError):  # the draws are still worth having
                terms = self.log_likelihood()
        observed = {path[0] for path in self._origin.observed}
        groups = {
            "posterior": self.samples,
            "sample_stats": self.stats,
            "observed_data": self._likelihood.observed(),
            "log_likelihood": terms,
            "posterior_predictive": posterior_predictive or {},
            "prior": {k: v for k, v in (prior or {}).items() if k not in observed},
            "prior_predictive": {k: v for k, v in (prior or {}).items() if k in observed},
        }
        about = {"method": self.method, "log_evidence": self.log_evidence, **vars(self._origin)}
        return arviz.convert(groups, self._labels.updated(dims, coords), about)

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write `to_arviz(**options)` to a netCDF file, for `infer.load` or `az.from_netcdf`.

        If writing fails, as on a full disk, it raises OSError and an older file stays whole.
        """
        arviz.write(self.to_arviz(**options), path)


class _StoredLikelihood:
    def __init__(self, groups: Mapping[str, dict[Any, Any]]) -> None:
        self.data, self.terms = groups.get("observed_data", {}), groups.get("log_likelihood", {})
        self.size = 1 if self.terms else 0  # terms that were saved are kept, however many

    def observed(self) -> dict[Any, Any]:
        return jax.tree.map(np.array, self.data)

    def pointwise(self, picks: slice | np.ndarray) -> dict[Any, Any]:
        if not self.terms:
            raise ValueError("The file has no log-likelihood. Save with log_likelihood=True.")
        return jax.tree.map(lambda x: np.array(x[:, picks]), self.terms)


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read a posterior that `Posterior.save` wrote, with either version of ArviZ."""
    groups, labels, about = arviz.read(path)
    origin = Origin(*(tuple(map(tuple, about[each.name])) for each in fields(Origin)))
    draws, stats = groups["posterior"], groups.get("sample_stats", {})
    parts = about["method"], draws, stats, origin, _StoredLikelihood(groups)
    return Posterior(*parts, log_evidence=about["log_evidence"], labels=labels)
