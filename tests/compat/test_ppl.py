"""Programs in Oryx's style, against SciPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import special, stats

import gemsbok
from gemsbok.compat.oryx import bijectors, core, util
from gemsbok.compat.oryx import distributions as tfd
from gemsbok.compat.oryx.core import ppl
from tests.checks import assert_trees_close

KEY = random.PRNGKey(0)
normal = stats.norm.logpdf


def chain(key):
    """Names a distribution, a function and a value."""
    keys = random.split(key, 3)
    z = ppl.rv(tfd.Normal(0.0, 1.0), name="z")(keys[0])
    x = ppl.rv(jax.jit(lambda key, z: z + 2 * random.normal(key)), name="x")(keys[1], z)
    return ppl.rv(jnp.exp(x + ppl.rv(tfd.Normal(0.0, 1.0))(keys[2])), name="y")


VALUES = {"z": 0.3, "x": -1.0, "y": 2.0}
TERMS = {"z": normal(0.3), "x": normal(-1, 0.3, 2), "y": stats.lognorm.logpdf(2, 1, 0, np.exp(-1))}


def test_random_variables_are_sows_with_oryxs_tag():
    z, x, y = map(random.normal, random.split(KEY, 3))
    expected = {"z": z, "x": z + 2 * x, "y": np.exp(z + 2 * x + y)}
    assert_trees_close(ppl.joint_sample(chain)(KEY), expected)
    assert_trees_close(core.reap(chain, tag="random_variable")(KEY), expected)
    assert_trees_close(ppl.trace(chain)(KEY), (expected["y"], expected))
    assert_trees_close(core.plant(chain, tag=ppl.RANDOM_VARIABLE)({"x": 0.0}, KEY), np.exp(y))


def test_the_joint_density_scores_all_three_sorts():
    value, grads = jax.jit(jax.value_and_grad(ppl.joint_log_prob(chain)))(VALUES)
    assert_trees_close(value, sum(TERMS.values()))
    assert_trees_close(grads["z"], -0.3 + (-1 - 0.3) / 4)
    assert_trees_close(core.log_prob(ppl.joint_sample(chain))(VALUES), sum(TERMS.values()))


def test_what_the_variables_fix_is_a_point_mass():
    assert_trees_close(ppl.trace_log_prob(chain)(2.0, VALUES), sum(TERMS.values()))
    assert ppl.log_prob(ppl.trace(chain))((2.5, VALUES)) == -np.inf

    def recorded(key):
        return ppl.rv(2 * ppl.rv(tfd.Normal(0.0, 1.0), name="z")(key), name="twice")

    density = ppl.joint_log_prob(ppl.nest(recorded, scope="s"))
    assert_trees_close(density({"s": {"z": 0.3, "twice": 0.6}}), normal(0.3))


def test_a_result_with_noise_of_its_own_is_scored():
    density = ppl.trace_log_prob(ppl.block(chain, ["y"]))
    assert_trees_close(density(2.0, {"z": 0.3, "x": -1.0}), sum(TERMS.values()))


def test_fixed_and_blocked_variables_leave_the_density():
    fixed = ppl.intervene(chain, z=0.3, typo=0.0)
    assert_trees_close(ppl.joint_log_prob(fixed)({"x": -1.0, "y": 2.0}), TERMS["x"] + TERMS["y"])
    assert_trees_close(ppl.log_prob(ppl.conditional(chain, "x"))(2.0, -1.0), TERMS["y"])
    prior = ppl.block(chain, names=["x", "y", "typo"])
    assert_trees_close(ppl.joint_log_prob(prior)({"z": 0.3}), TERMS["z"])


def test_graph_replace_keeps_the_names_that_it_does_not_return():
    x = 0.3 + 2 * random.normal(random.split(KEY, 3)[1])
    assert_trees_close(ppl.graph_replace(chain, "z", ["x"])(KEY, 0.3), [x])
    assert_trees_close(ppl.joint_sample(ppl.graph_replace(chain, "z", "y"))(KEY, 0.3), {"x": x})
    assert_trees_close(ppl.log_prob(ppl.graph_replace(chain, "z", "x"))(-1.0, 0.3), TERMS["x"])
    with pytest.raises(ValueError, match="no site 'w'"):
        ppl.graph_replace(chain, [], "w")(KEY)


def test_a_named_function_hides_its_variables_and_scopes_its_other_sows():
    program = ppl.rv(lambda key: util.summary(chain(key), name="seen"), name="whole")
    values, summaries = util.get_summaries(ppl.joint_sample(program))(KEY)
    assert list(values) == ["whole"]
    assert summaries == {"whole": {"seen": values["whole"]}}


def test_a_density_leaks_no_names_to_a_program_that_calls_it():
    assert (
        ppl.joint_sample(lambda key: ppl.log_prob(ppl.conditional(chain, "x"))(2.0, 0.0))(0) == {}
    )


def classifier(key, xs):
    """One set of weights, drawn inside a vmap over the data."""

    def dense(key, x):
        return ppl.rv(tfd.Sample(tfd.Normal(0.0, 1.0), (3, 2)), name="w")(key) @ x

    weights_key, label_key = random.split(key)
    logits = jax.vmap(partial(ppl.nest(dense, scope="layer"), weights_key))(xs)
    return ppl.rv(tfd.Independent(tfd.Categorical(logits=logits), 1), name="y")(label_key)


@pytest.mark.parametrize("joint_log_prob", [ppl.joint_log_prob, gemsbok.ppl.joint_log_prob])
def test_lanes_share_a_draw_whose_key_is_not_mapped(joint_log_prob):
    w, xs, y = np.arange(6.0).reshape(3, 2) / 5, np.arange(8.0).reshape(4, 2), np.arange(4) % 3
    expected = normal(w).sum() + special.log_softmax(xs @ w.T, 1)[np.arange(4), y].sum()
    got = jax.jit(joint_log_prob(classifier))({"layer": {"w": w}, "y": y}, xs)
    assert_trees_close(got, expected)


def test_gemsboks_transformations_see_what_oryxs_leave():
    program = ppl.block(ppl.intervene(chain, z=0.3), ["y"])
    assert_trees_close(gemsbok.ppl.joint_log_prob(program)({"x": -1.0}), TERMS["x"])
    assert gemsbok.ppl.joint_sample(ppl.joint_sample(chain))(KEY) == {}


def plated(key):
    z_key, x_key = random.split(key)
    z = ppl.rv(tfd.Normal(0.0, 1.0), name="z")(z_key)
    return ppl.rv(tfd.Normal(z, 1.0), name="x", plate="data")(x_key)


XS = np.array([0.1, -0.4, 2.0])
PLATED_JOINT = normal(0.3) + normal(XS, 0.3).sum()


def over_data(f, in_axes=0):
    return jax.jit(jax.vmap(f, in_axes, None, axis_name="data"))


def test_a_plate_whose_axis_is_inside_the_program():
    def program(key):
        return jax.vmap(lambda: plated(key), axis_name="data", axis_size=3)()

    values = jax.jit(ppl.joint_sample(program))(KEY)
    assert (values["z"].shape, len(set(values["x"].tolist()))) == ((), 3)
    assert_trees_close(ppl.joint_log_prob(program)({"z": 0.3, "x": XS}), PLATED_JOINT)


def test_a_plate_whose_axis_is_outside_sums_only_its_own_terms():
    joint = over_data(lambda x: ppl.joint_log_prob(plated)({"z": 0.3, "x": x}))
    assert_trees_close(joint(XS), PLATED_JOINT)
    given_z = over_data(ppl.log_prob(ppl.intervene(plated, z=0.3)))
    assert_trees_close(given_z(XS), normal(XS, 0.3).sum())
    with pytest.raises(NotImplementedError, match="plate"):
        over_data(ppl.log_prob(plated))(XS)


def test_plates_nest_as_decorators():
    @ppl.plate(name="data")
    @ppl.plate(name="time")
    def program(key):
        return jnp.exp(random.normal(key))

    grid = np.arange(1.0, 7.0).reshape(3, 2)
    density = over_data(jax.vmap(ppl.log_prob(program), 0, None, axis_name="time"))
    assert_trees_close(density(grid), stats.lognorm.logpdf(grid, 1).sum())


def test_a_distribution_is_scored_in_batches_and_a_bijector_by_its_own_rule():
    assert_trees_close(ppl.log_prob(tfd.Exponential(2.0))(XS), stats.expon.logpdf(XS, scale=0.5))

    def program(key):
        return bijectors.Sigmoid()(ppl.rv(tfd.Logistic(0.0, 1.0))(key))

    assert_trees_close(ppl.log_prob(program)(0.3), 0)


def test_new_types_can_be_registered():
    class Doubled:
        pass

    @ppl.random_variable.register(Doubled)
    def _(obj, *, name=None, plate=None):
        return ppl.rv(lambda key: 2 * random.normal(key), name=name, plate=plate)

    with pytest.raises(NotImplementedError, match=r"log_prob\.register"):
        ppl.log_prob(Doubled())
    ppl.log_prob.register(Doubled, lambda obj: ppl.log_prob(ppl.rv(obj)))
    assert_trees_close(ppl.log_prob(Doubled())(1.0), normal(1, 0, 2))
    assert ppl.joint_sample(ppl.rv(Doubled(), name="d"))(KEY) == {"d": 2 * random.normal(KEY)}


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="needs a name"):
        ppl.rv(jnp.ones(2))
    with pytest.raises(TypeError, match="name of an axis"):
        ppl.plate(chain)
    with pytest.raises(TypeError, match="a value for each"):
        ppl.conditional(chain, ["z", "x"])(KEY, 1.0)
    with pytest.raises(ValueError, match="structure"):
        ppl.joint_log_prob(chain)({"z": 0.3})
    with pytest.raises(gemsbok.NoDensityError, match="used twice"):
        draw = partial(ppl.rv, tfd.Normal(0.0, 1.0))
        twice = ppl.joint_log_prob(lambda key: draw(name="a")(key) + draw(name="b")(key))
        twice({"a": 0.0, "b": 0.0})
