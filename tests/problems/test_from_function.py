"""`Problem.from_function`, with its gradients and noise."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxrace
from jaxrace import Problem, problems


def squares(params):
    return sum(jnp.sum(jnp.abs(leaf) ** 2) for leaf in jax.tree.leaves(params))


def descend(problem, rate, steps=1):
    def run(problem):
        return jaxrace.run(problem, jaxrace.sgd(rate), jax.random.key(0), steps=steps)

    return jax.device_get(jax.jit(run)(problem))


@pytest.mark.parametrize(
    "start",
    [(3, 4), [3.0, 4], range(3, 5), np.array([3, 4]), pd.Series([3, 4]), [np.int8(3), np.half(4)]],
    ids=lambda start: type(start).__name__,
)
def test_numbers_in_a_row_are_one_float_vector(start):
    problem = Problem.from_function(squares, start)
    assert problem.start.dtype.kind == "f"
    assert problem.start.tolist() == [3.0, 4.0]


def test_a_dict_start_keeps_its_form():
    problem = Problem.from_function(squares, {"a": 2, "b": [4, 6], "c": (np.eye(2), 8)})
    final = descend(problem, 0.25).params
    np.testing.assert_equal(final, {"a": 1, "b": np.array([2, 3]), "c": (np.eye(2) / 2, 4)})


def test_a_drawn_start_may_give_integers():
    problem = Problem.from_function(squares, lambda key: (3, 4))
    assert descend(problem, 0.25).loss.tolist() == [25, 6.25]


def test_complex_parameters_go_downhill():
    assert descend(Problem.from_function(squares, 3 + 4j), 0.25).params == pytest.approx(1.5 + 2j)


def test_bfloat16_parameters_keep_their_dtype_and_small_steps_add_up():
    run = descend(Problem.from_function(squares, np.ones(2, jnp.bfloat16)), 2.5e-4, steps=400)
    assert (run.params.dtype, run.loss.dtype) == (jnp.bfloat16, np.float32)
    np.testing.assert_allclose(np.float32(run.params), (1 - 5e-4) ** 400, rtol=2**-8)


def test_a_start_built_in_float32_keeps_its_digits_for_float64():
    problem = Problem.from_function(squares, (0.1,))
    with jax.enable_x64(True):
        assert float(problem.loss(problem.start)) == 0.1**2


def test_editing_the_given_arrays_changes_nothing():
    given = {"noise": np.ones(2), "minimum": np.zeros(2), "plot_bounds": np.array([-1.0, 1.0])}
    start, draws = np.ones(2), np.ones((3, 2))
    made = Problem.from_function(squares, start, **given), problems.replay(draws)
    before = [np.array(leaf) for leaf in jax.tree.leaves(made)]
    for array in (start, draws, *given.values()):
        array += 5
    np.testing.assert_equal(jax.tree.leaves(made), before)


def test_problems_that_differ_in_numbers_share_a_program_and_stack():
    traces = []

    @jax.jit
    def first_loss(problem):
        traces.append(problem)
        return problem.loss(problem.start)

    near, far = problems.bowl(start=(1, 0)), problems.bowl(start=(0, 2))
    assert (first_loss(near), first_loss(far), len(traces)) == (1, 40, 1)
    both = jax.tree.map(lambda *leaves: np.stack(leaves), near, far)
    assert jax.vmap(first_loss)(both).tolist() == [1, 40]

    other = Problem.from_function(squares, (0, 2), minimum=(0, 0), plot_bounds=(-5, 5), name="bowl")
    assert first_loss(other) == 4


def test_the_manuals_constraints_reach_the_corner_of_the_box():
    page = (Path(__file__).parents[2] / "docs/problems.md").read_text(encoding="utf-8")
    recipe = page.split("## Constraints")[1].split("```")[1].removeprefix("python")
    ends = []
    exec(
        recipe,
        {"jax": jax, "jnp": jnp, "jaxrace": jaxrace, "Problem": Problem, "print": ends.append},
    )
    np.testing.assert_allclose(ends, [[1, 1]])


def test_minima_and_bounds_become_rows():
    problem = Problem.from_function(
        squares, {"y": 1, "x": 2}, minimum=[{"y": 4, "x": 3}, {"x": 5, "y": 6}], plot_bounds=(0, 9)
    )
    assert problem.minimum.tolist() == [[3, 4], [5, 6]]
    assert problem.bounds.tolist() == [[0, 9], [0, 9]]


def test_a_given_gradient_replaces_autodiff():
    problem = Problem.from_function(squares, (3, 4), gradient=lambda p: (p[1], 1))
    assert descend(problem, 0.5).params.tolist() == [1, 3.5]


def test_central_differences_match_the_closed_form(x64):
    point = np.linspace(-2, 3, 70)  # more coordinates than are taken at once
    gradient = jax.jit(problems.central_difference(problems.rosenbrock(start=point).loss))
    np.testing.assert_allclose(gradient(point), optimize.rosen_der(point), atol=1e-4)


def test_central_differences_take_any_start_and_have_their_known_error():
    gradient = problems.central_difference(lambda p: p["a"] ** 3 + p["b"][0] * p["b"][1], h=0.5)
    slopes = jax.device_get(jax.jit(lambda: gradient({"a": 2, "b": [3, 5]}))())
    np.testing.assert_equal(slopes, {"a": 3 * 2**2 + 0.5**2, "b": np.array([5, 3])})


def test_a_difference_too_small_for_the_float_is_widened():
    gradient = jax.jit(problems.central_difference(lambda x: 2 * x, h=1e-5))
    assert gradient(np.float32(4096)) == 2


def test_central_differences_race_a_function_that_jax_cannot_trace():
    def opaque(p):
        value = jax.ShapeDtypeStruct((), p.dtype)
        return jax.pure_callback(lambda x: np.sum(np.square(x)), value, p, vmap_method="sequential")

    problem = Problem.from_function(opaque, (3, 4), gradient=problems.central_difference(opaque))
    np.testing.assert_allclose(descend(problem, 0.25).params, [1.5, 2], rtol=1e-4)


def test_replayed_noise_is_added_step_by_step_and_may_be_traced():
    draws = np.float32([[1, -2], [3, 5], [-7, 4]])
    expected = np.array([3.0, 4.0])
    for row in draws:
        expected -= 0.25 * (2 * expected + row)

    def final(draws):
        problem = Problem.from_function(squares, (3, 4), noise=problems.replay(draws))
        return jaxrace.run(problem, jaxrace.sgd(0.25), jax.random.key(0), steps=3).params

    np.testing.assert_array_equal(jax.jit(final)(draws), expected)
    for form in (draws.tolist(), list(draws), pd.DataFrame(draws)):
        np.testing.assert_array_equal(problems.replay(form).draws, draws)


def test_a_recording_must_cover_the_race():
    recording = problems.replay({"Adam": np.zeros((3, 2))})
    assert recording.for_entry("Adam", 3, 2).shape == (3, 2)
    with pytest.raises(ValueError, match="Did you mean 'Adam'"):
        recording.for_entry("adam", 3, 2)
    with pytest.raises(ValueError, match="3 steps of 2 coordinates, but the race needs 4"):
        recording.for_entry("Adam", 4, 2)
    with pytest.raises(ValueError, match="one recording"):
        recording.for_entry(None, 3, 2)


@pytest.mark.parametrize("draws", [[], 1.0, [[1, 2], [3]], [[np.nan]], [[1j]], {"SGD": [np.inf]}])
def test_a_bad_recording_is_refused(draws):
    with pytest.raises(ValueError, match="finite real numbers, in equal rows"):
        problems.replay(draws)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"f": 3.0}, "f must be a function"),
        ({"f": lambda x, y: x * y}, r"f must take \(params\), but it takes \(x, y\)"),
        ({"gradient": "exact"}, "gradient must be a function"),
        ({"start": ()}, "at least one number"),
        ({"start": {"a": "one"}}, r"start\['a'\] must hold numbers"),
        ({"start": lambda: (1, 2)}, r"start must take \(key\)"),
        ({"noise": -1}, "standard deviation"),
        ({"noise": (0.1, np.nan)}, "standard deviation"),
        ({"minimum": 0.0}, "minimum is the point"),
        ({"minimum": [(0, 0), (1,)]}, "minimum is the point"),
        ({"minimum": (0, np.nan)}, "minimum is the point"),
        ({"bounds": (-1, 1)}, r"plot_bounds=\. To keep the parameters in a box"),
        ({"plot_bounds": (1, -1)}, r"plot_bounds must be \(low, high\)"),
        ({"plot_bounds": [(0, 1)] * 3}, r"plot_bounds must be \(low, high\)"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Problem.from_function(**{"f": squares, "start": (1, 2)} | arguments)


@pytest.mark.parametrize(
    ("f", "message"),
    [(lambda p: p, r"shape \(2,\)"), (lambda p: 1j, "complex"), (lambda p: None, "NoneType")],
)
def test_the_loss_must_be_a_real_scalar(f, message):
    with pytest.raises((TypeError, ValueError), match=f"real scalar.*{message}"):
        Problem.from_function(f, (1, 2)).loss((1, 2))


def test_central_difference_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="h must be positive"):
        problems.central_difference(squares, h=0)
    with pytest.raises(TypeError, match="real parameters"):
        jax.eval_shape(problems.central_difference(squares), 1j)
