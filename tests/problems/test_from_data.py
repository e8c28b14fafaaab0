"""`Problem.from_data` and `Problem.from_model`: their inputs, sets and scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental import sparse

import jaxrace
from jaxrace import Problem

X = np.random.default_rng(0).normal(size=(20, 2))
Y = X @ [2.0, -1.0] + 0.5
LINE = {"w": np.zeros(2), "b": 0.0}


def squared_error(params, batch):
    x, y = batch
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)


def line(**changes):
    return Problem.from_data(**{"loss": squared_error, "init": LINE, "data": (X, Y)} | changes)


def numbered(examples, **settings):
    """A problem whose examples are their own row numbers."""
    return Problem.from_data(lambda p, rows: p * rows.mean(), 1.0, np.arange(examples), **settings)


def descend(problem, rate, steps):
    def run(problem):
        return jaxrace.run(problem, jaxrace.sgd(rate), jax.random.key(0), steps=steps)

    return jax.device_get(jax.jit(run)(problem))


def test_full_batch_descent_equals_a_numpy_loop():
    w, b = np.zeros(2), 0.0
    for _ in range(5):
        residual = X @ w + b - Y
        w, b = w - 0.1 * 2 * residual @ X / 20, b - 0.1 * 2 * residual.mean()
    run = descend(line(init={"w": [0.0, 0.0], "b": 0.0}), 0.1, steps=5)
    np.testing.assert_allclose([*run.params["w"], run.params["b"]], [*w, b], rtol=1e-5)
    assert run.loss[-1] == pytest.approx(np.mean((X @ w + b - Y) ** 2), rel=1e-5)


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        (X.tolist(), Y.tolist()),
        ([tuple(row) for row in X], tuple(Y)),
        (pd.DataFrame(X, columns=["a", "b"]), pd.Series(Y, index=range(20, 0, -1))),
        (pd.DataFrame(X).astype({0: "Float64"}), pd.Series(Y, dtype="Float64")),
        (np.ma.array(X), np.ma.masked_equal(Y, -999)),
    ],
    ids=["float64", "lists", "tuples", "pandas", "nullable", "nothing masked"],
)
def test_data_may_come_in_any_array_like(data):
    x, y = line(data=data).data
    np.testing.assert_array_equal(x, np.float32(X), strict=True)
    np.testing.assert_array_equal(y, np.float32(Y), strict=True)


def test_columns_keep_their_kind_of_number():
    frame = pd.DataFrame({"size": [0.5, 1.5], "label": [0, 1], "is_new": [True, False]})
    dtypes = {name: column.dtype for name, column in line(data=dict(frame)).data.items()}
    assert dtypes == {"size": np.float32, "label": np.int32, "is_new": np.bool_}


def test_float64_stays_float64_where_it_is_enabled(x64):
    np.testing.assert_array_equal(line().data[0], X, strict=True)


def test_editing_the_given_arrays_changes_nothing():
    x, y, init = np.float32(X), np.float32(Y), {"w": np.zeros(2, np.float32), "b": 0.0}
    problem = line(data=(x, y), init=init)
    x[:], y[:], init["w"][:], init["b"] = 9, 9, 9, 9.0
    assert jax.jit(problem.loss)(problem.start) == pytest.approx(np.mean(Y**2), rel=1e-6)


def test_the_sets_share_out_every_example_by_seed():
    sets = numbered(100, split=(0.6, 0.3, 0.1)).scored
    assert {prefix: len(rows) for prefix, rows in sets.items()} == {"": 60, "val_": 30, "test_": 10}
    assert sorted(np.concatenate(list(sets.values()))) == list(range(100))
    assert np.ptp(np.array(sets["test_"])) > 50, "the rows were not shuffled first"

    again, other = (numbered(100, split=(0.6, 0.3, 0.1), split_seed=seed) for seed in (0, 1))
    np.testing.assert_array_equal(again.data, sets[""])
    assert not np.array_equal(other.data, sets[""])
    assert list(numbered(100, split=(0.8, 0.2)).scored) == ["", "val_"]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"batch_size": 8}, [512, 1000, 1000]),
        ({"batch_size": 100}, [512, 1000, 1000]),
        ({}, [512, 1000, 1000]),
        ({"batch_size": 8, "eval_size": 50}, [50, 50, 50]),
        ({"batch_size": 8, "eval_size": "all"}, [3000, 1000, 1000]),
        ({"eval_size": {"val": 200}}, [512, 200, 1000]),
        ({"eval_size": {"train": "all", "test": 10, "val": 10**6}}, [3000, 1000, 10]),
    ],
)
def test_how_many_examples_are_scored(settings, sizes):
    problem = numbered(5000, split=(0.6, 0.2, 0.2), **settings)
    assert [len(rows) for rows in problem.scored.values()] == sizes
    trained_on = [np.isin(rows, problem.data).mean() for rows in problem.scored.values()]
    assert trained_on == [1, 0, 0]


def test_a_training_set_that_ranks_is_scored_whole_and_kept_once():
    problem = numbered(5000, batch_size=8)
    assert problem.scored[""] is problem.data
    assert problem.loss(1.0) == 4999 / 2


def test_a_sample_ignores_the_batch_size():
    small, large = (numbered(5000, split=(0.6, 0.4), batch_size=size) for size in (8, 900))
    np.testing.assert_array_equal(small.scored[""], large.scored[""])


def test_every_metric_is_taken_on_every_set():
    problem = numbered(10, split=(0.6, 0.2, 0.2), metrics={"last": lambda p, rows: rows.max()})
    expected = {}
    for prefix, rows in jax.device_get(problem.scored).items():
        expected |= {f"{prefix}loss": 2 * rows.mean(), f"{prefix}last": rows.max()}
    assert jax.device_get(jax.jit(problem.evaluate)(2.0)) == pytest.approx(expected)


def test_a_metric_has_a_direction_if_it_is_given_or_obvious():
    names = ["top5_accuracy", "RMSE", "weight_norm", "accuracy_gap"]
    metrics = dict.fromkeys(names, squared_error) | {"margin": (squared_error, "higher")}
    directions = [metric.better for metric in line(metrics=metrics).metrics]
    assert directions == ["higher", "lower", None, None, "higher"]


def test_a_problem_can_be_built_from_traced_data():
    def first_loss(y):
        return line(data=(X, y)).loss(LINE)

    losses = jax.jit(jax.vmap(first_loss))(np.stack([Y, 2 * Y]))
    np.testing.assert_allclose(losses, np.mean(Y**2) * np.array([1, 4]), rtol=1e-6)


def test_state_advances_and_keys_are_fresh_in_training_only():
    def loss(params, state, rows, key):
        if key is None:
            return params, {**state, "steps": -1}
        return params, {
            "steps": state["steps"] + 1,
            "seen": state["seen"].at[rows].add(1),
            "draws": state["draws"].at[state["steps"]].set(jax.random.uniform(key)),
        }

    state = {"steps": 0, "seen": np.zeros(10, int), "draws": [0.0] * 5}
    metrics = {"steps": lambda params, state, rows: state["steps"]}
    problem = Problem.from_model(loss, (1.0, state), np.arange(10), batch_size=4, metrics=metrics)
    run = descend(problem, 0.5, steps=5)

    params, state = run.params
    assert params == -1.5
    assert run.metrics["steps"].tolist() == [0, 1, 2, 3, 4, 5]
    assert state["seen"].tolist() == [2] * 10, "two epochs meet each example twice"
    assert len(set(state["draws"].tolist())) == 5
    assert repr(problem) == "Problem('loss', 1 parameters, 10 training examples, batches of 4)"


def spoilt(array, value):
    array = array.copy()
    array[3] = value
    return array


MASKED = np.ma.masked_equal(spoilt(Y, -999), -999)


class FileVariable:
    """Gives a masked array when it is read, as a variable of netCDF4 does."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"x": X, "y": Y[:19]}}, r"data\['x'\] has 20, data\['y'\] has 19"),
        ({"data": {"x": X, "y": spoilt(Y, np.nan)}}, r"data\['y'\] has NaN in row 3"),
        ({"data": (spoilt(X, -np.inf), Y)}, r"data\[0\] has -inf in row 3"),
        ({"data": (X, spoilt(Y, 1e60))}, r"data\[1\] has 1e\+60 in row 3.*not fit in float32"),
        ({"data": [0, 2**40]}, "does not fit in int32"),
        ({"data": pd.DataFrame({"a": [1, 2], "b": [1, None]})}, "NaN in row 1 of column 'b'"),
        ({"data": (pd.Series([1, None], dtype="Int64"),)}, r"data\[0\] has NaN in row 1"),
        ({"data": pd.DataFrame({"a": [1], "b": ["x"]})}, r"data\['b'\] must hold only numbers"),
        ({"data": {"y": ["cat", "dog"]}}, r"data\['y'\] must hold only numbers"),
        ({"data": {"x": [[1, 2], [3]]}}, r"rows of data\['x'\] differ in length"),
        ({"data": {"x": X, "classes": 3}}, r"data\['classes'\] must be an array"),
        ({"data": (scipy.sparse.csr_array(X), Y)}, r"data\[0\].*toarray"),
        ({"data": (sparse.BCOO.fromdense(X), Y)}, r"data\[0\] is a sparse .*\.todense\(\)"),
        ({"data": sparse.BCSR.fromdense(X)}, r"data is a sparse .*\.todense\(\)"),
        ({"data": (X, MASKED)}, r"data\[1\] has a masked or null value in row 3"),
        ({"data": np.ma.masked_equal(spoilt(X, 0), 0)}, "data has a masked .* in row 3"),
        ({"data": (X, FileVariable())}, r"data\[1\] has a masked"),
        ({"split": {"val": (X, MASKED)}}, r"split\['val'\]\[1\] has a masked"),
        ({"data": (X[:0], Y[:0])}, "no examples"),
        ({"data": {}}, "no examples"),
        ({"batch_size": 21}, r"batch_size=21 .* data\[0\] has 20 training examples"),
        ({"batch_size": 11, "split": (0.5, 0.5)}, r"data\[0\] has 10 training examples"),
        ({"batch_size": 0}, "batch_size must be a positive whole number"),
        ({"split": (0.99, 0.01)}, r"validation set empty: data\[0\] has only 20"),
        ({"split": (0.8, 0.2, 0)}, "test set empty"),
        ({"split": (0, 1), "batch_size": 4}, "training set empty"),
        ({"split": (0.6, 0.2)}, "adding up to 1"),
        ({"split": 0.2}, r"such as \(0.8, 0.2\)"),
        ({"split_seed": 2**32}, "split_seed"),
        ({"eval_size": "most"}, "eval_size"),
        ({"eval_size": {"train": 0}}, "eval_size.*positive whole number"),
        ({"eval_size": {"val": 5}}, r"key 'val', but the sets of this problem are \['train'\]"),
        ({"eval_size": {"valid": 5}, "split": (0.5, 0.5)}, r"'valid'.*\['train', 'val'\]"),
        ({"init": {"w": np.zeros(2, np.int32)}}, r"params\['w'\] has dtype int32"),
        ({"init": {"w": np.zeros(2), "b": 0}}, r"params\['b'\] has dtype int"),
        ({"init": {"act": jnp.tanh}}, r"params\['act'\] is a .*not an array"),
        ({"init": {}}, "no parameters"),
        ({"init": lambda: LINE}, r"init must take \(key\)"),
        ({"loss": lambda params, x, y: 0}, r"\(params, batch\), but it takes \(params, x, y\)"),
        ({"metrics": [squared_error]}, "dict of names"),
        ({"metrics": {"val_error": squared_error}}, "cannot name a metric"),
        ({"metrics": {"fit": (squared_error, "max")}}, "'higher'"),
        ({"metrics": {"fit": lambda params: 0}}, r"'fit' must take \(params, batch\)"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        line(**arguments)


def test_arrow_nulls_are_named_and_full_columns_serve():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"a": [1.0, 2.0, 3.0], "b": [True, None, False]})
    for data, name in [
        (table, r"data\['b'\]"),
        (table.to_batches()[0], r"data\['b'\]"),
        ({"y": table["b"]}, r"data\['y'\]"),
        ({"y": pa.array([5, None, 5]).dictionary_encode()}, r"data\['y'\]"),
    ]:
        with pytest.raises(ValueError, match=f"{name} has a masked or null value in row 1"):
            line(data=data)
    with pytest.raises(ValueError, match="NaN in row 1 of column 'c'"):
        line(data=pa.table({"a": [1.0, 2.0], "c": [0.0, np.nan]}))
    with pytest.raises(TypeError, match=r"data\['t'\] must hold only numbers"):
        line(data=pa.table({"a": [1.0], "t": ["cat"]}))
    assert line(data=table.select(["a"])).data.tolist() == [[1], [2], [3]]


def test_drawn_integer_parameters_are_named_before_compiling():
    problem = line(init=lambda key: {"w": jnp.zeros(2, int), "b": 0.0})
    with pytest.raises(TypeError, match=r"params\['w'\] has dtype int32"):
        descend(problem, 0.1, steps=1)


@pytest.mark.parametrize(
    ("loss", "init", "message"),
    [
        (squared_error, (LINE, None), r"must take \(params, state, batch, key\)"),
        (lambda *_: (0.0, None), LINE, r"init must give the pair \(params, state\)"),
        (lambda *_: (0.0, None), (LINE, {"mode": "train"}), r"state\['mode'\] is a str"),
        (lambda *_: 0.0, (LINE, None), r"must return the pair \(loss, state\)"),
    ],
)
def test_a_model_of_the_wrong_form_is_refused(loss, init, message):
    with pytest.raises(TypeError, match=message):
        Problem.from_model(loss, init, (X, Y)).loss(init)


def test_sets_of_your_own_are_used_as_given():
    sets = {"test": (X[15:], Y[15:]), "val": (X[12:15], Y[12:15])}
    problem = Problem.from_data(squared_error, LINE, (X[:12], Y[:12]), split=sets, batch_size=4)
    np.testing.assert_allclose(problem.data[1], Y[:12], rtol=1e-6)
    expected = {"loss": Y[:12], "val_loss": Y[12:15], "test_loss": Y[15:]}
    assert problem.evaluate(LINE) == pytest.approx({k: np.mean(y**2) for k, y in expected.items()})


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"validation": (X, Y)}, "'val'"),
        ({"val": (X[:, :1], Y)}, "same shapes"),
        ({"val": (X, Y * np.nan)}, r"split\['val'\]\[1\] has NaN"),
    ],
)
def test_bad_sets_of_your_own(split, message):
    with pytest.raises(ValueError, match=message):
        Problem.from_data(squared_error, LINE, (X, Y), split=split)
