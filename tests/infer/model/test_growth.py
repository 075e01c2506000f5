"""Work grows in step with the number of sites. It is counted in Python's calls, and not timed."""

import cProfile

import jax
import numpy as np
import pytest
from jax import lax

from gemsbok import infer, ppl
from gemsbok.infer._model.log_density import Target
from gemsbok.infer._model.model import Model
from gemsbok.ppl import distributions as tfd
from tests.infer.models import KEY


def chain(count):
    @ppl.seed
    def model():
        x = 0.0
        for i in range(count):
            x = ppl.sample(f"x{i}", tfd.Normal(x, 1))
            ppl.sample(f"y{i}", tfd.Normal(x, np.ones(2)))

    return model


def graph(count):
    description = ppl.describe(chain(count))
    assert description.rows[-2].parents == (f"x{count - 2}",)
    assert description.svg().count("marker-end") == 2 * count - 1


def density_with_gaps(count):
    model = Model(chain(count), (), {f"y{i}": [1.0, None] for i in range(count)})
    assert (len(Target(model).value_types), model.imputed) == (count, [])


@pytest.mark.slow
@pytest.mark.parametrize("work", [graph, density_with_gaps])
def test_work_is_linear_in_the_sites(work):
    def calls(count):
        with cProfile.Profile() as profile:
            work(count)
        return sum(entry.callcount for entry in profile.getstats())

    work(2)
    assert calls(24) < 1.1 * 6 * calls(4)


@pytest.mark.parametrize("seed", range(5))
def test_the_graph_of_a_generated_program(seed):
    """Values pass through calls, branches and loops together, and only some of them are read."""
    rng, count = np.random.default_rng(seed), 7
    parents = [sorted(rng.choice(i, min(i, 2), replace=False)) for i in range(count)]
    routes = [
        lambda xs, ours: sum(xs[i] for i in ours),
        lambda xs, ours: sum(jax.jit(lambda xs: xs)(xs)[i] for i in ours),
        lambda xs, ours: sum(lax.cond(True, lambda: xs, lambda: xs)[i] for i in ours),
        lambda xs, ours: sum(lax.scan(lambda c, _: (c, 0), xs, length=2)[0][i] for i in ours),
    ]
    chosen = rng.integers(len(routes), size=count)

    @ppl.seed
    def model():
        xs = []
        for i in range(count):
            xs.append(ppl.sample(str(i), tfd.Normal(routes[chosen[i]](xs, parents[i]), 1)))

    assert [row.parents for row in ppl.describe(model).rows] == [
        tuple(map(str, each)) for each in parents
    ]
    x = rng.normal(size=count)
    expected = sum(-0.5 * (x[i] - x[parents[i]].sum()) ** 2 for i in range(count))
    got = infer.unconstrain(model, KEY).log_density(x) + count / 2 * np.log(2 * np.pi)
    np.testing.assert_allclose(got, expected)
