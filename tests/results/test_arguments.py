"""Swept values on their way through a sweep, a race, a copy and a file."""

import copy
import itertools
import pickle

import numpy as np
import optax
import pytest
import xarray as xr

import jaxrace
from jaxrace import axis, fixed, grid, log_grid, problems, race, sweep, uniform


def anything(**arguments):
    return optax.sgd(0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sweep(anything, x=range(10**12)),
        lambda: sweep(anything, x=range(10**30)),
        lambda: sweep(anything, x=np.broadcast_to(1.0, 10**12)),
        lambda: axis(range(10**12)),
        lambda: axis(itertools.count()),
        lambda: grid(0, 1, 10**12),
        lambda: log_grid(1, 2, 1e12),
        lambda: sweep(anything, x=uniform(0, 1)).sample(10**12),
    ],
)
def test_a_huge_axis_is_refused_before_it_is_made(make):
    with pytest.raises(ValueError, match=r"0?,000,000 values"):
        make()


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ([0, 0.5], "(0, 0.5)"),
        ([np.int32(0), np.float32(0.1)], "(0, 0.1)"),
        ([1, np.inf], "(1, inf)"),
        ([2**63], f"({2**63},)"),
        (axis(range(2)), "array([0, 1])"),
        ([np.float64(1), 0.5], "array([1. , 0.5])"),
    ],
)
def test_each_number_keeps_its_type(given, stored):
    assert repr(sweep(anything, x=given).axes[0]["x"]) == stored


def test_an_int_among_floats_stays_an_int_on_a_numeric_axis(tmp_path):
    def run(momentum):
        entry = sweep(optax.sgd, learning_rate=0.05, momentum=momentum)
        return race(problems.bowl(), entry, steps=30, keep="none")

    live = run([0.99, 0])
    live.save(tmp_path / "race.nc")
    merged = jaxrace.merge(run([0.99]), live)
    for result in (live, jaxrace.load(tmp_path / "race.nc"), merged):
        assert repr(result.best()["momentum"]) == "0"
        assert sorted(result.data.momentum.values) == [0, 0.99]
        assert result.grid().loss.sel(momentum=0).min() == result.data.loss.min()


def test_best_is_what_was_raced_whatever_is_edited_later():
    def schedule(step):
        return 0.01

    options, widths, mask = {"decay": [0.1], "rate": schedule}, [1, 2], np.ones(2000)
    entry = sweep(anything, options=[options], widths=fixed(widths), pair=(mask, 1))
    result = race(problems.bowl(), entry, steps=1)
    for edited in ({"options": options, "widths": widths, "pair": (mask, 1)}, result.best()):
        edited["options"]["decay"].append(5)
        edited["widths"].clear()
        edited["pair"][0][:] = 0
    best = result.best()
    assert (best["options"], best["widths"]) == ({"decay": [0.1], "rate": schedule}, [1, 2])
    assert best["pair"][0].all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_as_good_as_a_loaded_result(clone, tmp_path):
    entry = sweep(lambda rate, b1: optax.adam(rate, b1), rate=[lambda step: 0.1], b1=[0.5, 0.9])
    live = race(problems.bowl(), entry, steps=5)
    copied = clone(live)
    live.save(tmp_path / "race.nc")
    loaded = jaxrace.load(tmp_path / "race.nc")
    xr.testing.assert_identical(copied.data, loaded.data)
    assert not np.shares_memory(copied.data.loss.values, live.data.loss.values)
    assert copied.best() == loaded.best()
    np.testing.assert_array_equal(copied.final_params(), live.final_params())
    np.testing.assert_equal(copied._landscape(0), loaded._landscape(0))
    assert copied._landscape(0) is not None
    assert copy.copy(live).best() == live.best()
