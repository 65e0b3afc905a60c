"""Traces on disk: reused only for the same program, and never in the way."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmiss as jm
from jaxmiss import settings
from jaxmiss.batch import effort, runner, traces
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.random import normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's traces are kept")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "own_cache", lambda: tmp_path)
    return tmp_path / "traces"


def afresh(function, *arguments):
    """As in a new process."""
    effort._jitted.cache_clear()
    return effort.call(function, *arguments)


def test_a_trace_is_reused_only_for_the_same_source_constants_and_shapes(folder, monkeypatch):
    key, six = jax.random.key(0), np.arange(6.0)
    assert_array_equal(afresh(linalg.unvech, six, 3), [[0, 1, 3], [1, 2, 4], [3, 4, 5]])
    assert_array_equal(afresh(linalg.unvech, six, 2), [[0, 1], [1, 2]])
    assert afresh(linalg.unvech, six.astype(int), 2).dtype == int
    assert afresh(linalg.unvech, np.ones((6, 4)), 2).shape == (2, 2, 4)
    assert_allclose(afresh(normal, key, (3,)), normal(key, (3,)))
    monkeypatch.setattr(traces, "_traced", lambda *_: pytest.fail("traced again"))
    assert_array_equal(afresh(linalg.unvech, 2 * six, 2), [[0, 2], [2, 4]])
    assert len(list(folder.iterdir())) == 5
    with jax.default_matmul_precision("highest"), pytest.raises(pytest.fail.Exception):
        afresh(linalg.unvech, six, 2)
    monkeypatch.setattr(traces, "_SOURCE", b"another release")
    with pytest.raises(pytest.fail.Exception):
        afresh(linalg.unvech, six, 2)


def test_a_user_s_function_is_never_remembered(folder):
    for factor in 2, 3:
        own = functools.wraps(linalg.vech)(lambda x, factor=factor: factor * x)
        assert_array_equal(afresh(map_in_batches, own, np.ones(2), 2), [factor] * 2)
        assert afresh(jax.jit(own), 1.0) == factor
    assert not folder.exists()


def test_a_damaged_full_or_unwritable_cache_changes_no_answer(folder, monkeypatch):
    monkeypatch.setattr(traces, "MOST_TRACES", 2)
    for p in 1, 2, 3, 3:
        assert_array_equal(afresh(linalg.vech, np.ones((p, p))), np.ones(p * (p + 1) // 2))
        for path in folder.iterdir():
            path.write_bytes(path.read_bytes()[:-9])
    assert len(list(folder.iterdir())) <= 2
    monkeypatch.setattr(settings, "own_cache", lambda: folder / "absent")
    assert_array_equal(afresh(linalg.vech, np.eye(2)), [1, 0, 1])


def test_a_study_from_stored_traces_gives_the_same_bits(folder, monkeypatch):
    config = {
        "replicates": 8,
        "methods": ["complete_case"],
        "data": {"model": "normal", "n": 31, "mean": [0, 0]},
        "missing": {"rate": 0.2},
    }
    first = jm.run_study(config).estimates
    runner._program.cache_clear()
    monkeypatch.setattr(traces, "_traced", lambda *_: pytest.fail("traced again"))
    assert jm.run_study(config).estimates.equals(first)
    assert len(list(folder.iterdir())) == 2
