"""Each mistake gets an error that names its cause, before anything compiles."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrace
from jaxrace import Problem, log_grid, log_uniform, problems, race, sweep, uniform

BOWL, SGD = problems.bowl(), optax.sgd(0.1)


def rates(values, **others):
    return {"Mine": sweep(jaxrace.adam, learning_rate=values, **others)}


def function(f, **options):
    return Problem.from_function(f, (1.0, 2.0), **options)


MISTAKES = [
    ("no entries", lambda: race(BOWL, {}, steps=1)),
    ("no entries", lambda: race(BOWL, [], steps=1)),
    ("dict with a name", lambda: race(BOWL, [SGD], steps=1)),
    ("name of an entry", lambda: race(BOWL, {3: SGD}, steps=1)),
    ("learning_rate is empty", lambda: rates([])),
    ("learning_rate is empty", lambda: rates(np.array([]))),
    ("learning_rate holds NaN", lambda: rates([0.1, np.nan])),
    ("momentum holds NaN", lambda: sweep(optax.sgd, learning_rate=1, momentum=[None, np.nan])),
    ("positive ends", lambda: log_grid(0, 1, 5)),
    ("size of a grid", lambda: log_grid(1, 2, 0)),
    ("lo < hi", lambda: uniform(1, 1)),
    ("0 < lo", lambda: log_uniform(0, 1)),
    ("Did you mean 'learning_rate'", lambda: sweep(optax.adam, learning_rte=[1])),
    ("Did you mean 'learning_rate'", lambda: sweep(jaxrace.adam, lr=[1])),
    ("Did you mean 'b1'", lambda: rates([1], beta1=[0.9])),
    ("missing .* 'learning_rate'", lambda: sweep(optax.adam, b1=[0.9])),
    (
        "'Mine': adam is a factory.*adam\\(1e-3\\)",
        lambda: race(BOWL, {"Mine": optax.adam}, steps=1),
    ),
    ("adam is a factory", lambda: race(BOWL, optax.adam, steps=1)),
    ("not a finished", lambda: sweep(SGD, learning_rate=[1])),
    ("'Mine'.*not float", lambda: race(BOWL, {"Mine": sweep(lambda r: 1.0, r=[1])}, steps=1)),
    ("bowl is a function", lambda: race(problems.bowl, SGD, steps=1)),
    ("Problem.* is needed", lambda: race(SGD, BOWL, steps=1)),
    ("no problems", lambda: race({}, SGD, steps=1)),
    ("'Mine': learning_rate.*\\.sample", lambda: race(BOWL, rates(log_uniform(1e-3, 1)), steps=1)),
    ("is a tuple.*a list", lambda: race(BOWL, sweep(optax.sgd, learning_rate=(0.1, 0.2)), steps=1)),
    ("Use jax.numpy", lambda: race(function(lambda p: np.sin(p).sum()), SGD, steps=1)),
    ("nothing to sample", lambda: rates([1])["Mine"].sample(4)),
    ("'Mine': b1", lambda: race(BOWL, rates([0.1], b1=[0.9, 1.5, 0.5]), steps=1)),
    ("'Mine': learning_rate", lambda: race(BOWL, rates([0.1, -1.0]), steps=1)),
    *[
        ("steps must be a positive whole", lambda s=s: race(BOWL, SGD, steps=s))
        for s in (0, -1, 2.5, "9", True, np.nan, np.inf)
    ],
    *[
        ("seeds must be a positive whole", lambda s=s: race(BOWL, SGD, steps=1, seeds=s))
        for s in (0, 1.5, "3", False)
    ],
    ("over the limit", lambda: race(BOWL, SGD, steps=1e10, record=1)),
    ("seeds must be a whole number from 0", lambda: race(BOWL, SGD, steps=1, seeds=[-1])),
    ("seeds repeats", lambda: race(BOWL, SGD, steps=1, seeds=[1, 1])),
    ("seeds is an empty", lambda: race(BOWL, SGD, steps=1, seeds=[])),
    ("below 2\\*\\*63", lambda: race(BOWL, SGD, steps=1, seeds=[2**64])),
    ("only 5 steps", lambda: race(BOWL, SGD, steps=5, record=[6])),
    ("record must be", lambda: race(BOWL, SGD, steps=5, record="every")),
    ("keep must be", lambda: race(BOWL, SGD, steps=5, keep="paths")),
    ("target must be finite", lambda: race(BOWL, SGD, steps=5, target=np.nan)),
    ("memory must be", lambda: race(BOWL, SGD, steps=5, memory="lots")),
    ("devices=99", lambda: race(BOWL, SGD, steps=5, devices=99)),
    ("devices must be", lambda: race(BOWL, SGD, steps=5, devices=[])),
    ("real scalar.*shape \\(2,\\)", lambda: race(function(lambda p: p**2), SGD, steps=1)),
    ("real scalar.*complex", lambda: race(function(lambda p: p.sum() * 1j), SGD, steps=1)),
    ("real scalar.*NoneType", lambda: race(function(lambda p: None), SGD, steps=1)),
    ("real scalar.*tuple", lambda: race(function(lambda p: (p[0], p[1])), SGD, steps=1)),
    ("noise must be one number", lambda: race(function(jnp.sum, noise=[1, 2, 3]), SGD, steps=1)),
    ("gradient must return", lambda: race(function(jnp.sum, gradient=jnp.sum), SGD, steps=1)),
    (
        "needs 4 steps",
        lambda: race(function(jnp.sum, noise=problems.replay(np.ones((3, 2)))), SGD, steps=4),
    ),
    (
        "'seed' of entry 'Mine'.*dimension",
        lambda: race(BOWL, {"Mine": sweep(lambda seed: SGD, seed=[1])}, steps=1),
    ),
    (
        "'step' of entry",
        lambda: race(BOWL, sweep(lambda step: optax.sgd(step), step=[0.1]), steps=1),
    ),
    ("40.0 TB.*record=", lambda: race(BOWL, SGD, steps=1e7, seeds=1e6, record="all")),
    ("TB.*record=", lambda: race(BOWL, SGD, steps=1, seeds=1e12)),
    (
        "same shapes",
        lambda: race(
            {"a": BOWL, "b": problems.rosenbrock(start=(0, 0, 0))}, SGD, steps=1, keep="path"
        ),
    ),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_a_mistake_is_refused_before_anything_compiles(message, mistake, compiles):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        mistake()
    assert not compiles


def test_a_lone_start_whose_loss_is_not_finite_is_refused_before_the_race_compiles(compiles):
    with pytest.raises(ValueError, match=r"loss at the start is not finite \(nan\)"):
        race(function(lambda p: jnp.log(p[0] - p[1])), SGD, steps=1)
    assert len(compiles) <= 1  # the loss alone


def test_an_error_in_the_users_code_keeps_its_type_and_names_the_entry():
    def broken(rate):
        return {}[rate > 0 and "missing"]

    with pytest.raises(KeyError, match="Entry 'Mine' raised this"):
        race(BOWL, {"Mine": sweep(broken, rate=[1.0])}, steps=1)
