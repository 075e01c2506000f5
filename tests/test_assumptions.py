"""What we assume of JAX holds, and a newer JAX on which it doesn't is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemsbok._jaxpr import equations, hooks, jax_internals, source
from gemsbok._jaxpr.jax_internals import JAX
from gemsbok.effects import effect, handle
from gemsbok.harvest import reap, sow
from gemsbok.inverse import inverse


@pytest.mark.parametrize("check", JAX.checks, ids=lambda check: check.__name__)
def test_that(check):
    assert check.__doc__
    assert check()


def pretend(monkeypatch, version, checks):
    monkeypatch.setattr(JAX, "version", version)
    monkeypatch.setattr(JAX, "checks", checks)
    monkeypatch.setattr(JAX, "is_checked", False)


def broken():
    """The sky is green."""
    return False


emit = effect(lambda x: x)
USES = {
    "inverse": lambda: inverse(lambda x: x + 1)(3.0),
    "reap": lambda: reap(lambda x: sow(x, tag="t", name="x"), tag="t")(2.0)["x"],
    "handle": lambda: handle(emit, {emit: lambda state, x: (x, state)})(0.0, 2.0)[0],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_failing_check_raises_only_on_an_untested_version(monkeypatch, use):
    pretend(monkeypatch, JAX.newest_tested, [broken])
    assert use() == 2
    pretend(monkeypatch, "99.0.0", [broken])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"JAX 99\.0\.0.*The sky is green"):
            use()


def test_first_use_inside_a_trace_leaves_nothing_in_it(monkeypatch):
    def program():
        return str(jax.make_jaxpr(jax.vmap(jax.grad(inverse(jnp.exp))))(np.ones(2)))

    expected = program()
    pretend(monkeypatch, "99.0.0", JAX.checks)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert program() == expected
    assert JAX.is_checked


def rename_vmap(monkeypatch):
    names = hooks.source_info_util.new_name_stack().transform("batch")
    monkeypatch.setattr(hooks.source_info_util, "current_name_stack", lambda: names)


def renumber_folds(monkeypatch):
    fold_in = jax.random.fold_in
    monkeypatch.setattr(jax.random, "fold_in", lambda key, i: fold_in(key, i + 1))


def setting(target, name, value):
    return lambda monkeypatch: monkeypatch.setattr(target, name, value)


# Each makes JAX and our idea of it disagree, as a new JAX could.
CHANGES = {
    "the_name_stack_counts_vmaps": rename_vmap,
    "split_and_fold_in_number_children_alike": renumber_folds,
    "random_primitives_are_named_alike": setting(
        jax.extend.core.primitives.random_bits_p, "name", "draw_bits"
    ),
    "prints_have_known_primitives": setting(jax.debug, "print", lambda *_: None),
    "calls_keep_their_bodies_where_we_look": setting(equations, "_CALL_BODIES", {"jit": "body"}),
    "libraries_remove_dead_code_through_dce_jaxpr": setting(
        hooks, "_asked_by_a_library", lambda: False
    ),
    "types_say_along_which_mesh_axes_they_vary": setting(
        jax_internals, "varying_axes", lambda *_: frozenset()
    ),
    "tracebacks_tell_a_users_line_from_a_cached_one": setting(source, "JAX_FOLDER", "/moved/"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_check_can_fail(monkeypatch, name):
    CHANGES[name](monkeypatch)
    assert not getattr(jax_internals, name)()
