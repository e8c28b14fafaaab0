import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from results.made_up import ending_in, result, swept

from jaxrace._result.names import check_names
from jaxrace._sweep import Sweep
from jaxrace._values import label

NAN = np.nan


def test_configurations_are_each_entrys_product_in_turn():
    sample = {"b1": np.array([0.8, 0.9]), "eps": np.array([1e-8, 1e-6])}
    entries = {
        "plain": swept(),
        "grid": swept({"eps": 1e-3}, rate=[0.1, 0.3], width=[1, 2, 3]),
        "sample": Sweep(dict, (sample, {"rate": np.array([0.5, 0.7])})),
    }
    data = ending_in(entries, np.ones((11, 2))).data

    expected = [("plain", NAN, NAN, NAN, NAN)]
    expected += [("grid", r, w, NAN, 1e-3) for r, w in itertools.product([0.1, 0.3], [1, 2, 3])]
    expected += [
        ("sample", r, NAN, b, e) for b, e in [(0.8, 1e-8), (0.9, 1e-6)] for r in [0.5, 0.7]
    ]
    for name, column in zip(
        ["entry", "rate", "width", "b1", "eps"], zip(*expected, strict=True), strict=True
    ):
        np.testing.assert_array_equal(data[name], column)
        assert data[name].dtype == (object if name == "entry" else np.float64)
    assert data.loss.dims == ("config", "seed", "step")


def test_big_arrays_are_not_copied():
    loss, params = np.ones((2, 3, 4), np.float32), np.ones((2, 3, 4, 2), np.float32)
    race = result({"a": swept(rate=[0.1, 0.2])}, loss, params=params)
    assert np.shares_memory(race.data.loss.values, loss)
    assert np.shares_memory(race.grid().params.values, params)


def test_other_values_get_labels_that_cannot_be_mistaken():
    entries = {
        "a": swept(momentum=(None, 0.9)),
        "b": swept(mode=(None, "None", "", "fast", True, "0.1")),
        "c": swept(momentum=(lambda: 1, lambda: 2)),
    }
    data = ending_in(entries, np.ones((10, 1))).data
    np.testing.assert_array_equal(data.momentum, [NAN, 0.9] + [NAN] * 8)
    assert data.momentum_label.values.tolist() == ["None", *[""] * 7, "<lambda> #0", "<lambda> #1"]
    modes = ["", "", "None", "'None'", "''", "fast", "True", "'0.1'", "", ""]
    assert data["mode"].values.tolist() == modes


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: optax.cosine_decay_schedule(1.0, 10), "cosine_decay_schedule"),
        (lambda: jnp.bfloat16, "bfloat16"),
        (lambda: np.float32, "float32"),
        (lambda: (0.9, 0.99), "(0.9, 0.99)"),
        (lambda: np.zeros((100, 3)), "array(100, 3)"),
        (lambda: np.str_("fast"), "fast"),
        (object, "<object object>"),
        (lambda: 2**53 + 1, "9007199254740993"),
    ],
)
def test_labels(make, expected):
    assert label(make()) == expected


def test_a_random_key_is_an_object_like_any_other():
    key = jax.random.key(0)
    assert ending_in({"a": Sweep(dict, (), {"key": key})}, [[1.0]]).best()["key"] is key


def test_problem_labels():
    starts = np.arange(6.0).reshape(3, 2)

    def data(problems, count):
        return ending_in({"a": swept()}, np.ones((count, 1, 1)), problems=problems).data

    assert data({"x": swept(), "y": swept()}, 2).problem.values.tolist() == ["x", "y"]

    bare = data({"": swept({"data": np.ones(5)}, start=starts, noise=[0.0, 0.5])}, 6)
    assert bare.problem.values.tolist() == list(range(6))
    assert bare.noise.values.tolist() == [0, 0.5] * 3
    np.testing.assert_array_equal(bare.start, np.repeat(starts, 2, axis=0))
    assert "data" not in bare.coords

    mixed = data(
        {"x": swept(start=starts), "y": Sweep(dict, (), {"start": (7, 8.0)}), "z": swept()}, 5
    )
    assert mixed.problem.values.tolist() == ["x[0]", "x[1]", "x[2]", "y", "z"]
    assert mixed.problem_name.values.tolist() == list("xxxyz")
    np.testing.assert_array_equal(mixed.start, [*starts, [7, 8], [NAN, NAN]])


@pytest.mark.parametrize(
    ("entries", "problems", "metrics", "message"),
    [
        ({"A": swept(step=[1.0])}, None, [], "'step' of entry 'A'.*dimension.*lambda my_step"),
        ({"A": Sweep(dict, (), {"seed": 1})}, None, [], "'seed' of entry 'A'.*dimension"),
        ({"A": swept(entry=[1.0])}, None, [], "'entry' of entry 'A'.*variable"),
        ({"A": swept(loss=[1.0])}, None, ["loss"], "'loss' of entry 'A'.*the metric 'loss'"),
        ({"A": swept(k=[1])}, {"P": swept(k=[1])}, [], "entry 'A'.*'k' of problem 'P'"),
        ({"A": swept()}, {"": swept(seed=[1])}, [], "'seed' of the problem.*dimension"),
        ({"A": swept()}, None, ["params"], "metric 'params'.*Rename the metric"),
        ({"A": swept(k=[1], k_label=[1])}, None, [], "'k_label' of entry 'A'.*describing"),
        ({1: swept()}, None, [], "1 cannot be the name of an entry"),
        ({"": swept()}, None, [], "non-empty"),
        ({"a\0b": swept()}, None, [], "null"),
        ({"A": swept()}, {"": swept(), "P": swept()}, [], "name of a problem"),
    ],
)
def test_names_that_cannot_be_stored_are_refused(entries, problems, metrics, message):
    with pytest.raises(ValueError, match=message):
        check_names(entries, problems, metrics)


def test_entries_share_arguments_and_problem_constants_take_no_name():
    entries = {"A": swept(rate=[1.0]), "B": Sweep(dict, (), {"rate": 2.0})}
    problems = {"": swept({"seed": 0, "rate": 3.0}, noise=[1.0])}
    check_names(entries, problems, ["loss"])
    data = ending_in(entries, np.ones((1, 2, 1)), problems=problems).data
    assert data.rate.values.tolist() == [1, 2]


def test_heavy_libraries_load_only_when_used():
    script = """
import sys
import jaxrace._result.names, jaxrace._result.landscape
assert not {"xarray", "pandas"} & set(sys.modules)
import jaxrace._result.result
assert not {"matplotlib", "h5netcdf", "h5py", "scipy.stats"} & set(sys.modules)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
