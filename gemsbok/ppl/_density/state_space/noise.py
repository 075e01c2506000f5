"""Write the steps of a program whose draws are all normal as a function of standard noise."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from gemsbok._jaxpr import Value
from gemsbok.ppl._density.env import Env
from gemsbok.ppl._density.law import Law, ModelNode, RandomNode
from gemsbok.ppl._density.rules.distribution import Drawn
from gemsbok.ppl._density.rules.rearranged import Picked

# For each draw, the type of its noise. Inside a scan, that has a leading axis for the steps.
NoiseTypes = dict[Law, jax.ShapeDtypeStruct]
NoiseArrays = Mapping[Law, Array]


class ScanLaw(Law):
    """The law of a scan that draws. If its draws are normal, it can be run from their noise."""

    @property
    @abstractmethod
    def noise_types(self) -> NoiseTypes | None:
        """None if some draw isn't normal."""

    @abstractmethod
    def run(self, env: Env, noise: NoiseArrays) -> "Run":
        """The scan's results, and what `recover` must say for a rerun to give those."""


@dataclass(frozen=True)
class Run:
    """What a program computes from some noise. `kept` is as in `Found`."""

    results: dict[Value, Array]
    kept: dict[Value, Array]


@dataclass(frozen=True)
class NormalSteps:
    """Steps in which every law is one normal draw, or a scan of those."""

    steps: list[ModelNode]
    noise_types: NoiseTypes

    @classmethod
    def of(cls, steps: Iterable[ModelNode], *, keeps_pieces: bool = False) -> "NormalSteps | None":
        """With `keeps_pieces`, a piece that was cut from a draw gets noise of its own."""
        unfolded, types = list(dict.fromkeys(_unfolded(steps, keeps_pieces))), NoiseTypes()
        for law in (step.law for step in unfolded if isinstance(step, RandomNode)):
            if isinstance(law, ScanLaw) and law.noise_types is not None:
                types |= law.noise_types
            elif isinstance(law, Drawn | Picked) and law.is_normal:
                types[law] = jax.ShapeDtypeStruct(law.shape, law.outputs[0].dtype)
            else:
                return None
        return cls(unfolded, types)

    @property
    def laws(self) -> list[Law]:
        return [step.law for step in self.steps if isinstance(step, RandomNode)]

    @property
    def noise_size(self) -> int:
        return sum(math.prod(each.shape) for each in self.noise_types.values())

    def run(
        self,
        env: Env,
        noise: NoiseArrays,
        wanted: Sequence[Value],
        given: Mapping[Value, Array] | None = None,
    ) -> Run:
        """Compute the wanted values. Whatever reads one that is `given` gets that array instead."""
        env, given = env.with_(), given or {}
        computed, kept = dict[Value, Array](), dict[Value, Array]()
        for step in self.steps:
            if isinstance(step, RandomNode):
                law = step.law
                own = (
                    law.run(env, noise) if isinstance(law, ScanLaw) else _run(law, env, noise[law])
                )
                env.assign(own.results, own.results.values())
                kept |= own.kept
            for value in filter(given.__contains__, step.outputs):
                computed[value] = env[value]
                env.assign([value], [given[value]])
        return Run({v: computed[v] if v in computed else env[v] for v in wanted}, kept)


def _unfolded(steps: Iterable[ModelNode], keeps_pieces: bool) -> Iterator[ModelNode]:
    """The steps, with each law that was folded from several put back as those."""
    for step in steps:
        law = step.law if isinstance(step, RandomNode) else None
        is_piece = isinstance(law, Picked) and law.is_static and isinstance(law.table, Drawn)
        if law is None or not law.subgraph.steps or (is_piece and keeps_pieces):
            yield step
        else:
            yield from _unfolded(law.subgraph.steps, keeps_pieces)


def _run(law: Law, env: Env, noise: Array) -> Run:
    (value,), env = law.outputs, Env({value: env[value] for value in law.inputs})
    if isinstance(law, Picked):
        zeros = jnp.zeros(law.table.shape, value.dtype)
        mean, scale = jax.jvp(lambda z: law.from_noise(env, lambda _: z)[0], [zeros], [zeros + 1])
        drawn = {value: mean + scale * noise}
    else:
        drawn = {value: law.from_noise(env, lambda _: noise)[0]}
    return Run(drawn, drawn)
