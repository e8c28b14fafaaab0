import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrace import optimizers, schedules

COUNTS = np.arange(130, dtype=np.int32)

# Each case: our factory, its numbers, its flags, and optax's spelling of the same schedule.
CASES = {
    "linear": (
        schedules.linear,
        {"start": 0.3, "end": 0.1, "total_steps": 70, "delay": 9},
        {},
        optax.linear_schedule(0.3, 0.1, 70, 9),
    ),
    "cosine": (
        schedules.cosine,
        {"peak": 0.4, "total_steps": 90, "end": 0.1, "exponent": 0.7},
        {},
        optax.cosine_decay_schedule(0.4, 90, alpha=0.25, exponent=0.7),
    ),
    "exponential": (
        schedules.exponential,
        {"peak": 0.4, "transition_steps": 20, "decay_rate": 0.5, "delay": 7, "end": 0.021},
        {},
        optax.exponential_decay(0.4, 20, 0.5, 7, end_value=0.021),
    ),
    "growing stairs": (
        schedules.exponential,
        {"peak": 0.1, "transition_steps": 16, "decay_rate": 1.5, "end": 0.6},
        {"staircase": True},
        optax.exponential_decay(0.1, 16, 1.5, staircase=True, end_value=0.6),
    ),
    "warmup": (
        schedules.warmup,
        {"peak": 0.4, "warmup_steps": 30, "start": 0.01},
        {},
        optax.warmup_constant_schedule(0.01, 0.4, 30),
    ),
    "warmup_linear": (
        schedules.warmup_linear,
        {"peak": 0.4, "warmup_steps": 30, "total_steps": 100, "start": 0.01, "end": 0.05},
        {},
        optax.join_schedules(
            [optax.linear_schedule(0.01, 0.4, 30), optax.linear_schedule(0.4, 0.05, 70)], [30]
        ),
    ),
    "warmup_cosine": (
        schedules.warmup_cosine,
        {"peak": 0.4, "warmup_steps": 30, "total_steps": 100},
        {},
        optax.warmup_cosine_decay_schedule(0.0, 0.4, 30, 100),
    ),
    "warmup_cosine in full": (
        schedules.warmup_cosine,
        {
            "peak": 0.4,
            "warmup_steps": 30,
            "total_steps": 100,
            "start": 0.1,
            "end": 0.05,
            "exponent": 2,
        },
        {},
        optax.warmup_cosine_decay_schedule(0.1, 0.4, 30, 100, 0.05, 2),
    ),
    "warmup_exponential": (
        schedules.warmup_exponential,
        {
            "peak": 0.4,
            "warmup_steps": 30,
            "transition_steps": 20,
            "decay_rate": 0.5,
            "start": 0.1,
            "delay": 5,
        },
        {},
        optax.warmup_exponential_decay_schedule(0.1, 0.4, 30, 20, 0.5, 5),
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def curve(case):
    factory, _, flags, _ = case
    return lambda numbers: factory(**numbers, **flags)(COUNTS)


@every_case
def test_constant_and_traced_arguments_give_optax_values(case):
    _, numbers, _, theirs = case
    as_floats = {name: float(value) for name, value in numbers.items()}
    traced = jax.jit(curve(case))
    for values in (curve(case)(numbers), traced(numbers), traced(as_floats)):
        np.testing.assert_allclose(values, theirs(COUNTS), rtol=1e-5, atol=1e-7)
        assert values.dtype == jnp.float32


@every_case
def test_a_sweep_of_any_one_argument_equals_one_by_one(case):
    numbers = case[1]
    for name, value in numbers.items():
        values = [value, 0.5 * value]
        swept = jax.vmap(lambda v, name=name: curve(case)(numbers | {name: v}))(jnp.array(values))
        expected = [curve(case)(numbers | {name: v}) for v in values]
        np.testing.assert_allclose(swept, expected, rtol=1e-5, atol=1e-7)


@every_case
def test_derivatives_agree_with_differences(case, x64):
    # Off whole numbers, so that no step falls on a corner of the schedule.
    numbers = {name: value * 1.0137 for name, value in case[1].items()}
    total = jax.jit(jax.value_and_grad(lambda numbers: curve(case)(numbers).sum()))
    for name, slope in total(numbers)[1].items():
        low, high = (total(numbers | {name: numbers[name] + h})[0] for h in (-1e-6, 1e-6))
        assert slope == pytest.approx(float(high - low) / 2e-6, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(
    ("factory", "rest"),
    [
        (schedules.warmup, ()),
        (schedules.warmup_linear, (100,)),
        (schedules.warmup_cosine, (100,)),
        (schedules.warmup_exponential, (100, 0.5)),
    ],
)
def test_no_warmup_starts_at_the_peak(factory, rest):
    def first_value(peak, warmup_steps):
        return factory(peak, warmup_steps, *rest)(0)

    assert first_value(0.1, 0) == np.float32(0.1)
    value, slopes = jax.jit(jax.value_and_grad(first_value, (0, 1)))(0.1, 0.0)
    assert value == np.float32(0.1)
    assert slopes[0] == 1
    assert np.isfinite(slopes[1])


@pytest.mark.parametrize("factory", [schedules.warmup_linear, schedules.warmup_cosine])
@pytest.mark.parametrize("total_steps", [4, 2])
def test_a_warmup_that_leaves_no_decay(factory, total_steps):
    with pytest.raises(ValueError, match=f"total_steps={total_steps} and warmup_steps=4"):
        factory(1.0, 4, total_steps)
    traced = jax.jit(lambda total: factory(1.0, 4, total, end=0.125)(jnp.arange(6)))(total_steps)
    assert traced.tolist() == [0, 0.25, 0.5, 0.75, 0.125, 0.125]


def test_the_ends_are_exact_however_small():
    schedule = schedules.warmup_cosine(1.0, 10, 100, start=1e-10, end=1e-12)
    expected = np.array([1e-10, 1.0, 1e-12, 1e-12], np.float32)
    np.testing.assert_array_equal(jax.jit(schedule)(jnp.array([0, 10, 100, 2**31 - 1])), expected)


def test_stairs_fall_on_the_exact_step():
    # In float32, 41 * (1 / 41) is below 1.
    values = jax.jit(schedules.exponential(1.0, 41, 0.5, staircase=True))(COUNTS)
    np.testing.assert_allclose(values, 0.5 ** (COUNTS // 41), rtol=1e-6)


def test_float64_values_have_float64_digits(x64):
    expected = 0.15 * (1 + np.cos(np.pi * COUNTS / 130))
    np.testing.assert_allclose(schedules.cosine(0.3, 130)(COUNTS), expected, rtol=0, atol=1e-15)


@every_case
def test_bad_values_are_refused_by_name(case):
    numbers = case[1]
    for name in numbers:
        needs_positive = name in ("total_steps", "transition_steps", "decay_rate", "exponent")
        for value in [-1, np.nan, jnp.array(jnp.inf), np.ones(2)] + [0] * needs_positive:
            with pytest.raises(ValueError, match=f"^{name} must"):
                curve(case)(numbers | {name: value})
        for value in ("10", True):
            with pytest.raises(TypeError, match=f"^{name} must"):
                curve(case)(numbers | {name: value})


@pytest.mark.parametrize("sgd", [optimizers.sgd, optax.sgd], ids=["ours", "optax"])
def test_drives_an_optimizer_from_step_zero(sgd):
    def updates(warmup_steps):
        tx = sgd(schedules.warmup(1.0, warmup_steps))
        one = jnp.ones(())
        return jax.lax.scan(lambda s, _: tx.update(one, s)[::-1], tx.init(one), length=4)[1]

    swept = jax.vmap(updates)(jnp.array([0.0, 2.0]))
    assert swept.tolist() == [[-1, -1, -1, -1], [0, -0.5, -1, -1]]


def test_wsd_is_two_of_optaxs_lines_and_refuses_an_overlap():
    pieces = [optax.linear_schedule(0.1, 2, 10), optax.linear_schedule(2, 0.5, 30)]
    times = np.arange(120)
    found = jax.vmap(schedules.wsd(2, 10, 100, 30, start=0.1, end=0.5))(times)
    np.testing.assert_allclose(
        found, jax.vmap(optax.join_schedules(pieces, [70]))(times), rtol=1e-6
    )
    with pytest.raises(ValueError, match="overlap"):
        schedules.wsd(1, 10, 100, 91)
