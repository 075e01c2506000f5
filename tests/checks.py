"""Comparisons that many tests share."""

import inspect

import jax
import numpy as np


def assert_trees_close(actual, expected, tol=1e-8):
    """Equal structure, shapes and values. NaN equals nothing."""
    actual_leaves, actual_tree = jax.tree.flatten(actual)
    expected_leaves, expected_tree = jax.tree.flatten(expected)
    assert actual_tree == expected_tree
    assert [np.shape(leaf) for leaf in actual_leaves] == [np.shape(e) for e in expected_leaves]
    for got, wanted in zip(actual_leaves, expected_leaves, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tol, atol=tol, equal_nan=False)


def line_of(function, offset):
    """ "file:line" of the line `offset` below a function's first, as messages give it."""
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno + offset}"
