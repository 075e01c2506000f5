import jax
import numpy as np
import pytest
from scipy import stats

from gemsbok.infer._methods.mcmc.splitmix import quick_key


def splitmix64(state, count):
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@pytest.mark.parametrize("width", [32, 64])
def test_bits_are_those_of_splitmix64(width):
    draw = jax.jit(lambda seed: jax.random.bits(quick_key(seed), (5,), f"uint{width}"))
    with jax.enable_x64(width == 64):
        found = draw(np.array([1234567, 9], np.uint32)).tolist()
    assert found == [z >> 64 - width for z in splitmix64(1234567 + 9 * 2**32, 5)]


def test_keys_derived_as_in_nuts_give_independent_normals():
    def draws(step):
        first, second = jax.random.split(jax.random.fold_in(quick_key(np.zeros(2, "uint32")), step))
        keys = first, jax.random.fold_in(second, 0), jax.random.fold_in(second, 1)
        return jax.numpy.concatenate([jax.random.normal(key, (2,)) for key in keys])

    table = np.asarray(jax.jit(jax.vmap(draws))(np.arange(50_001)))
    assert stats.kstest(table.ravel(), "norm").pvalue > 0.01
    with_next_step = np.hstack([table[:-1], table[1:]])
    assert np.abs(np.corrcoef(with_next_step.T) - np.eye(12)).max() < 4.5 / 50_000**0.5
