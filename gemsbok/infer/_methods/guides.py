"""Families for variational inference. Each gives draws, and one estimate of the bound for each."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.stats import norm
from jax.typing import DTypeLike

from gemsbok._jaxpr import PyTree, Skeleton, is_inexact
from gemsbok.effects._internal import entries, show, suggest_path
from gemsbok.infer._data.copies import on_device
from gemsbok.infer._model import Data, Model
from gemsbok.infer._types import ByPath, Program, Values
from gemsbok.inverse import inverse_and_ildj
from gemsbok.ppl._internal import joint_log_prob, joint_sample

# From parameters and a vector, to a vector.
Flow = Callable[[PyTree, jax.Array], jax.Array]


class NormalFamily:
    """A normal distribution, with a diagonal covariance or a full one."""

    def __init__(self, size: int, dtype: DTypeLike, is_full: bool) -> None:
        lower = np.zeros((size, size), dtype) if is_full else None
        self.start = np.zeros(size, dtype), np.zeros(size, dtype), lower

    def push(self, params: PyTree, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A draw from standard normal noise, and its log-density."""
        loc, log_scale, lower = params
        scaled = jnp.exp(log_scale) * noise
        if lower is not None:
            # Adam moves every entry at one rate, which a long row would add up.
            scaled += jnp.tril(lower, -1) @ noise / max(1.0, len(noise) / 4) ** 0.5
        return loc + scaled, norm.logpdf(noise).sum() - log_scale.sum()

    def public(self, params: PyTree) -> None:
        """The user gave no parameters, and gets none back."""


class _WithUsersParams:
    """Splits a user's parameters into the floats that are fitted, from `start`, and all else."""

    def __init__(self, params: PyTree) -> None:
        arrays, self.skeleton = Skeleton.partition(params, _is_fitted)
        if not arrays:
            raise ValueError(
                "params has no float to fit. Give starting values, as 0.0 and not as 0."
            )
        self.start = [on_device(np.asarray(x, jnp.result_type(float))) for x in arrays]

    def public(self, params: PyTree) -> PyTree:
        """Fitted floats in the structure that the user gave."""
        return self.skeleton.combine(params)


def _is_fitted(leaf: object) -> bool:
    return isinstance(leaf, float | np.ndarray | np.floating | jax.Array) and is_inexact(leaf)


class FlowFamily(_WithUsersParams):
    """A user's invertible function of standard normal noise. Its log-det is derived."""

    def __init__(self, forward: Flow, params: PyTree, model: Model) -> None:
        self.forward = forward
        super().__init__(params)
        out = jax.eval_shape(lambda p, z: forward(self.public(p), z), self.start, model.example)
        if getattr(out, "shape", None) != model.example.shape:
            raise ValueError(
                f"The flow must map a vector of the model's {model.size} coordinates to another, "
                f"but it returned {out}."
            )

    def push(self, params: PyTree, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        forward = partial(self.forward, self.public(params))
        draw = forward(noise)
        return draw, norm.logpdf(noise).sum() + inverse_and_ildj(forward, noise)(draw)[1]


# A map from standard normal noise to coordinates that are roughly in standard units.
Family = NormalFamily | FlowFamily


class GuideProgram(_WithUsersParams):
    """A user's program `guide(key, params, *args)`, with a site for each of the model's latents."""

    def __init__(self, guide: Program, params: PyTree, model: Model) -> None:
        self.guide, self.model = guide, model
        super().__init__(params)
        if model.imputed:
            raise NotImplementedError(
                f"{model.site(model.imputed[0])} has entries to impute, which a guide program "
                'can\'t name. Use guide="meanfield", or give them a site of their own.'
            )
        own = Model(self._with(self.start), model.traced.skeleton.combine(model.data.args), {})
        for path in own.site_info:
            if path not in model.latents:
                raise ValueError(
                    f"The guide draws {own.site(path)}, which isn't a continuous latent of the "
                    f"model. {suggest_path(path, list(model.latents))}"
                )
            if not own.site_info[path].is_reparameterised:
                raise ValueError(
                    f"In the guide, {own.site(path)} isn't a differentiable function of noise, so "
                    "its gradient would be biased. Use a family such as Normal, Gamma or Beta."
                )
        for path in model.latents:
            if path not in own.site_info:
                raise ValueError(f"The guide has no site {show(path)}, for {model.site(path)}.")
            shapes = [[t.shape for t in each.types(path)] for each in (own, model)]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"In the guide, {own.site(path)} has shape {shapes[0][0]}, but in the model it "
                    f"has shape {shapes[1][0]}."
                )
            if own.blocks[path].size != model.blocks[path].size:
                raise ValueError(
                    f"In the guide, {own.site(path)} has {own.blocks[path].size} free coordinates, "
                    f"but in the model it has {model.blocks[path].size}. Give it the same support."
                )

    def _with(self, params: PyTree) -> Program:
        return lambda key, *args: self.guide(key, self.public(params), *args)

    def draw(self, params: PyTree, data: Data, key: jax.Array) -> tuple[Values, jax.Array]:
        """Values for the model's latents, and their log-density."""
        args = self.model.traced.skeleton.combine(data.args)
        values = joint_sample(self._with(params))(key, *args)
        # The term that this leaves out of the gradient has mean zero, and is only noise.
        density = joint_log_prob(self._with(lax.stop_gradient(params)))(values, *args)
        by_path = dict(entries(values))
        return ByPath((p, jax.tree.leaves(by_path[p])) for p in self.model.latents), density
