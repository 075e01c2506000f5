"""Sites and the transformations of programs, inside scan and vmap too."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats

from gemsbok import NoDensityError, harvest, ppl
from gemsbok.ppl import distributions as tfd
from tests.checks import assert_trees_close, line_of
from tests.effects.wrappers import by_shard_map
from tests.ppl.density.simulators import MOVE, MU, SD, W, Y, by_every_path, mixed, move, mu, sd

KEY, norm = random.key(0), stats.norm.logpdf
X = np.arange(6.0).reshape(2, 3) / 4
VALUES = {"rho": 0.5, "x": X, "y": np.abs(1 - X)}
LAGGED = np.pad(X[:, :-1], ((0, 0), (1, 0)))
RHO_TERM, X_TERMS = -np.log(2), norm(X, 0.5 * LAGGED, 2)
Y_TERMS = np.where(VALUES["y"] > 0, norm(VALUES["y"], X), stats.norm.logcdf(-X))
JOINT = RHO_TERM + X_TERMS.sum() + Y_TERMS.sum()


@ppl.seed
def panel():
    """Two subjects, three steps each: a latent walk, and a censored reading of it."""
    rho = ppl.sample("rho", tfd.Uniform(-1, 1))

    def step(last, _):
        x = ppl.sample("x", tfd.Normal(rho * last, 2))
        ppl.deterministic("doubled", 2 * x)
        return x, ppl.sample("y", lambda key: jnp.maximum(x + random.normal(key), 0))

    return jax.vmap(lambda start: lax.scan(step, start, length=3)[1])(jnp.zeros(2))


def score(program, values):
    return jax.jit(ppl.joint_log_prob(program))(values)


def without(*names):
    return {name: value for name, value in VALUES.items() if name not in names}


def test_trace_holds_what_the_program_draws():
    out, values = ppl.trace(panel)(KEY)
    assert_trees_close((out, values["y"], values["doubled"]), (panel(KEY), out, 2 * values["x"]))
    assert len(np.unique(values["x"])) == 6
    assert_trees_close(ppl.joint_sample(panel)(random.key_data(KEY)), values)


def test_joint_log_prob():
    assert_trees_close(score(panel, VALUES), JOINT)
    assert_trees_close(ppl.joint_log_prob(panel)({**VALUES, "doubled": X}), JOINT)
    gradient = jax.grad(lambda rho: score(panel, {**VALUES, "rho": rho}))(0.5)
    assert_trees_close(gradient, ((X - 0.5 * LAGGED) * LAGGED).sum() / 4)


def test_scan_around_vmap_orders_its_axes_so():
    model = ppl.seed(lambda: lax.map(jax.vmap(lambda m: ppl.sample("y", tfd.Normal(m, 1))), X))
    assert_trees_close(score(model, {"y": 2 * X}), norm(X).sum())


def test_trace_log_prob():
    density = ppl.trace_log_prob(panel)
    assert_trees_close(density(VALUES["y"], VALUES), JOINT)
    assert density(X, VALUES) == -np.inf

    def noisy(key):
        first, second = random.split(key)
        return ppl.rv(tfd.Normal(0, 1), "z")(first) + random.laplace(second)

    assert_trees_close(ppl.trace_log_prob(noisy)(1.0, {"z": 0.3}), norm(0.3) - 0.7 - np.log(2))


def test_intervene_conditional_and_graph_replace():
    assert_trees_close(score(ppl.intervene(panel, x=X), without("x")), RHO_TERM + Y_TERMS.sum())
    conditioned = ppl.joint_log_prob(ppl.conditional(panel, ["rho", "x"]))
    assert_trees_close(conditioned(without("rho", "x"), 0.5, X), Y_TERMS.sum())
    assert_trees_close(ppl.graph_replace(panel, "x", "doubled")(KEY, X), 2 * X)
    assert_trees_close(ppl.graph_replace(panel, ["x"], ["x", "doubled"])(KEY, X), [X, 2 * X])


def test_log_prob_of_a_seeded_scan():
    @ppl.seed
    def walk():
        drift = ppl.sample("drift", tfd.Normal(0, 1))
        return lax.scan(
            lambda x, _: (y := ppl.sample("x", tfd.Normal(x + drift, 1)), y), 0.0, length=40
        )[1]

    y = np.tile(Y, 10)
    assert_trees_close(
        ppl.log_prob(ppl.intervene(walk, drift=0.2))(y), norm(np.diff(y, prepend=0), 0.2).sum()
    )


def test_block():
    assert set(ppl.joint_sample(ppl.block(panel, ["y", "doubled"]))(KEY)) == {"rho", "x"}
    assert_trees_close(score(ppl.block(panel, "y"), without("y")), RHO_TERM + X_TERMS.sum())
    with pytest.raises(NoDensityError, match="'rho'"):
        score(ppl.block(panel, "rho"), without("rho"))


def test_blocked_finite_sites_are_summed_out():
    @ppl.seed
    def mixture():
        shift = ppl.sample("shift", tfd.Normal(0, 1))
        ppl.factor("extra", -shift)
        z = ppl.sample("z", tfd.Categorical(probs=np.tile(W, (100, 1))))
        ppl.sample("y", tfd.Normal(shift + mu[z], sd[z]))

    @ppl.seed
    def chain():
        def step(z, _):
            z = ppl.sample("z", tfd.Categorical(probs=move[z]))
            return z, ppl.sample("y", tfd.Normal(mu[z], sd[z]))

        lax.scan(step, jnp.int32(0), length=4)

    y = np.tile(Y, 25)
    assert_trees_close(
        score(ppl.block(mixture, "z"), {"shift": 0.3, "y": y}),
        norm(0.3) - 0.3 + mixed(y - 0.3).sum(),
    )
    assert_trees_close(score(ppl.block(chain, "z"), {"y": Y}), by_every_path(Y, MOVE[0]))


def test_nest():
    def pair(key):
        return [ppl.nest(panel, scope=s)(k) for s, k in zip("ab", random.split(key), strict=True)]

    assert set(ppl.joint_sample(pair)(KEY)["b"]) == {"rho", "x", "y", "doubled"}
    fixed = ppl.intervene(pair, b={"rho": 0.5})
    assert_trees_close(score(fixed, {"a": VALUES, "b": without("rho")}), 2 * JOINT - RHO_TERM)


def test_plate_of_a_size():
    stacked = jax.tree.map(lambda x: np.stack([x] * 4), VALUES)
    assert_trees_close(score(ppl.plate(panel, size=4), stacked), 4 * JOINT)


def test_plate_of_a_named_axis():
    def model(key):
        first, second = random.split(key)
        z = ppl.rv(tfd.Normal(0, 1), "z")(first)
        return ppl.plate(ppl.rv(tfd.Normal(z, 1), "x"), "rows")(second)

    def over_rows(f, in_axes):
        return jax.vmap(f, (in_axes,), axis_name="rows", axis_size=4)

    assert len(np.unique(over_rows(model, None)(KEY))) == 4
    actual = over_rows(ppl.joint_log_prob(model), {"z": None, "x": 0})({"z": 0.3, "x": Y})
    assert_trees_close(actual, np.full(4, norm(0.3) + norm(Y, 0.3).sum()))
    alone = ppl.log_prob(ppl.plate(random.normal, "rows"))
    assert_trees_close(over_rows(alone, 0)(Y), np.full(4, norm(Y).sum()))


def test_mask_and_scale():
    keep = X != 0.5
    masked = ppl.mask(panel, {"y": keep})
    gappy = {**VALUES, "y": np.where(keep, VALUES["y"], np.nan)}
    logp, gradient = jax.value_and_grad(lambda x: score(masked, {**gappy, "x": x}))(X)
    assert_trees_close(logp, JOINT - Y_TERMS[~keep].sum())
    assert np.isfinite(gradient).all()
    both = ppl.scale(masked, {"y": np.array([2.0, 3.0])})
    assert_trees_close(
        score(both, gappy), RHO_TERM + X_TERMS.sum() + (Y_TERMS * keep).sum(1) @ [2, 3]
    )
    assert_trees_close(score(ppl.scale(panel, 5), VALUES), 5 * JOINT)


def test_mask_cannot_split_a_joint_term():
    walk = ppl.seed(lambda: ppl.sample("y", lambda key: jnp.cumsum(random.normal(key, (4,)))))
    with pytest.raises(ValueError, match=r"'y'.*too fine.*split"):
        score(ppl.mask(walk, Y > 0), {"y": Y})


def test_floats_for_an_integer_site_are_refused():
    count = ppl.seed(lambda: ppl.sample("n", tfd.Categorical(probs=[0.5, 0.5])))
    assert ppl.intervene(count, n=1)(KEY) == 1
    with pytest.raises(ValueError, match=r"'n'.*integer.*holds floats"):
        ppl.intervene(count, n=1.5)(KEY)


def test_noncenter():
    model, raw = ppl.noncenter(panel, "x"), (X - 0.5 * LAGGED) / 2
    assert_trees_close(score(model, {**without("x"), "x_raw": raw}), JOINT + 6 * np.log(2))
    assert_trees_close(ppl.joint_sample(ppl.intervene(model, rho=0.5, x_raw=raw))(KEY)["x"], X)


def test_site_in_one_arm_only():
    def lane(x):
        return lax.cond(x > 0, lambda: ppl.sample("y", tfd.Gamma(x, 1)), lambda: x)

    model = ppl.seed(lambda: jax.vmap(lane)(Y))
    values = ppl.joint_sample(model)(KEY)
    np.testing.assert_array_equal(np.isnan(values["y"]), Y < 0)
    assert_trees_close(score(model, values), stats.gamma(Y[Y > 0]).logpdf(values["y"][Y > 0]).sum())


def test_sites_in_shard_map():
    model = ppl.seed(
        lambda: by_shard_map(lambda m: ppl.sample("y", tfd.Normal(m, 1)))(jnp.zeros(4))
    )
    assert len(np.unique(model(KEY))) == 4
    assert_trees_close(score(model, {"y": Y.reshape(2, 2)}), norm(Y).sum())


def test_python_control_flow_on_values():
    @ppl.seed
    def model():
        if ppl.sample("heads", tfd.Bernoulli(probs=0.3)):
            ppl.sample("x", tfd.Normal(0, 1))

    assert_trees_close(ppl.joint_log_prob(model)({"heads": 1, "x": 0.3}), np.log(0.3) + norm(0.3))
    assert_trees_close(ppl.joint_log_prob(model)({"heads": 0}), np.log(0.7))


def test_unnamed_draws_are_summed_out_or_refused():
    def model(key, hidden):
        first, second = random.split(key)
        return ppl.rv(tfd.Normal(hidden(first), 1), "y")(second)

    density = ppl.joint_log_prob(model)
    expected = special.logsumexp(norm(0.3, MU), b=W)
    assert_trees_close(density({"y": 0.3}, lambda k: mu[random.choice(k, 3, p=W)]), expected)
    with pytest.raises(NoDensityError, match=r"random\.laplace"):
        density({"y": 0.3}, random.laplace)


def test_key_shared_by_sites_is_refused():
    def model(key):
        return ppl.rv(tfd.Normal(0, 1), "a")(key), ppl.rv(tfd.Normal(0, 1), "b")(key)

    with pytest.raises(NoDensityError, match=r"'a'.*'b'") as refusal:
        ppl.joint_log_prob(model)({"a": 0.0, "b": 0.0})
    assert line_of(model, 1) in str(refusal.value)
    in_lanes = lambda key: jax.vmap(lambda s: ppl.rv(tfd.Normal(0, s), "a")(key))(SD)  # noqa: E731
    with pytest.raises(NoDensityError, match="lane"):
        ppl.joint_log_prob(in_lanes)({"a": SD})


def test_sow_in_a_scored_simulator_is_refused():
    model = ppl.seed(
        lambda: ppl.sample("y", lambda k: harvest.sow(random.normal(k), tag="t", name="v"))
    )
    assert_trees_close(score(model, {"y": 0.3}), norm(0.3))
    with pytest.raises(NotImplementedError, match="'y'"):
        harvest.reap(ppl.joint_log_prob(model), tag="t")({"y": 0.3})


def twice():
    return [ppl.sample("x", tfd.Normal(0, 1)) for _ in range(2)]


def in_a_while():
    return lax.while_loop(lambda v: v < 1, lambda v: ppl.sample("x", tfd.Normal(v, 1)), 0.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: score(panel, without("rho")), "No value.*'rho'"),
        (lambda: score(panel, {**without("rho"), "rh": 0.5}), "Did you mean 'rho'"),
        (lambda: score(panel, {**VALUES, "x": X.T}), r"'x'.*\(3, 2\).*\(2, 3\)"),
        (lambda: ppl.intervene(panel, x=0.0)(KEY), r"\(\).*\(2, 3\)"),
        (lambda: ppl.block(panel, "xx")(KEY), "Did you mean 'x'"),
        (lambda: ppl.mask(panel, {"y": np.ones(3)})(KEY), r"\(3,\).*\(2, 3\)"),
        (lambda: ppl.noncenter(panel, "rho")(KEY), "'rho'.*location"),
        (lambda: ppl.joint_sample(ppl.seed(twice))(KEY), "repeats the name"),
        (lambda: ppl.joint_sample(ppl.seed(in_a_while))(KEY), "lax.scan"),
        (twice, "ppl.seed"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_program_called_without_a_key():
    with pytest.raises(TypeError, match="first argument is one random key"):
        ppl.seed(lambda x: x)(jnp.ones(3), 1.0)


def test_describe():
    description = ppl.describe(panel)
    rows = {row.name: (row.distribution, row.shape, row.parents) for row in description.rows}
    assert rows == {
        "rho": ("Uniform", "()", ()),
        "x": ("Normal", "(2, 3)", ("rho", "x")),
        "doubled": ("deterministic", "(2, 3)", ("x",)),
        "y": ("simulator", "(2, 3)", ("x",)),
    }
    assert "censored" in str(description).splitlines()[-1]
    assert "test_programs.py:" in str(description).splitlines()[1]
    assert "refused" in str(ppl.describe(lambda key: jnp.sin(random.normal(key))))


def test_a_name_stays_text_in_the_picture(tmp_path):
    name = '</text><script>"&\n'
    ppl.describe(ppl.seed(lambda: ppl.sample(name, tfd.Normal(0, 1)))).save(tmp_path / "g.svg")
    picture = ElementTree.parse(tmp_path / "g.svg")
    assert [text.text for text in picture.findall("{*}text")] == ['</text><script>"&\\n', "Normal"]
