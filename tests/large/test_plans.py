"""`jaxrace.plan`, and what every plan for an accelerator must hold."""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from race.helpers import planned_for

import jaxrace
from jaxrace import Problem, log_grid, problems, sweep
from jaxrace._runtime import machine
from jaxrace._runtime.accelerator_plan import AcceleratorPlanner, even_block
from jaxrace._runtime.plan import Request, steered
from jaxrace._runtime.timeline import cut, in_strides
from jaxrace._setup import set_up

FACTORIES = optax.sgd, optax.rmsprop, optax.adam
PROBLEMS = {
    "function": functools.partial(problems.rosenbrock, noise=0.5),
    "net": problems.digits_mlp,
}


def entries(*counts):
    pairs = zip(FACTORIES, counts, strict=False)
    return {f.__name__: sweep(f, learning_rate=log_grid(1e-4, 1e-2, n)) for f, n in pairs}


@functools.cache
def groups(problem, counts):
    options = dict.fromkeys(["keep", "target", "stop", "watch", "resume"])
    made = set_up(
        PROBLEMS[problem](), entries(*counts), steps=1, seeds=1, record=1, room=1 << 30, **options
    )
    return made.requests()[0][0]


@settings(max_examples=300)
@given(
    problem=st.sampled_from(list(PROBLEMS)),
    counts=st.sampled_from([(2,), (512,), (10, 10, 10), (2, 50, 7), (3001, 2, 2999)]),
    seeds=st.integers(1, 70),
    devices=st.integers(1, 16),
    memory=st.integers(22, 36).map(lambda bits: 1 << bits),
    has_kernel=st.booleans(),
)
def test_every_run_is_placed_once_in_memory_and_evenly(
    problem, counts, seeds, devices, memory, has_kernel
):
    request = Request(np.arange(0, 2001, 200), 0, seeds, False)
    cards = machine.Machine("gpu", has_kernel, devices, 1, memory)
    with steered(light_seconds=0):
        jobs = AcceleratorPlanner(groups(problem, counts), request, cards, memory).jobs()

    placed, blocks = np.zeros((sum(counts), seeds), int), []
    for job in jobs:
        ((bundle, first),) = job.blocks
        blocks.append(block := bundle.program.block)
        for group in bundle.groups:
            rows = group.configs[first : first + block.rows]
            placed[rows, job.first_seed : job.first_seed + block.seeds] += 1
        assert job.working_bytes <= memory
        assert first < max(group.rows for group in bundle.groups)
        assert job.first_seed < seeds
    assert (placed == 1).all()
    # A device idles only if the others' blocks could not be halved for it.
    least = 128 if has_kernel and problem == "function" else 1
    if len(jobs) <= devices // 2:
        assert all(block.runs == least for block in blocks)


@given(
    rows=st.integers(1, 40),
    seeds=st.integers(1, 40),
    most=st.integers(1, 2000),
    devices=st.integers(1, 9),
)
def test_no_other_block_would_give_the_busiest_device_less(rows, seeds, most, devices):
    def load(height, width):
        loops = math.ceil(math.ceil(rows / height) * math.ceil(seeds / width) / devices)
        return loops, height * width

    sizes = [(r + 1, s + 1) for r, s in np.ndindex(rows, seeds) if (r + 1) * (s + 1) <= most]
    assert load(*even_block(rows, seeds, most, devices)[:2]) == min(load(*x) for x in sizes)


@settings(max_examples=300)
@given(
    points=st.sets(st.integers(1, 300), min_size=1)
    | st.integers(1, 40).map(lambda x: range(x, 9 * x, x)),
    limits=st.tuples(st.integers(1, 400), st.integers(2, 50)),
    wait=st.none() | st.floats(0.01, 30),
    coarse=st.booleans(),
)
def test_slices_of_time_take_every_step_and_record_once(points, limits, wait, coarse):
    record = np.array([0, *sorted(points)])
    if wait is None:
        timeline = cut(record, 0, *limits, coarse)
    else:
        timeline = in_strides(record, 0, *limits, coarse=coarse, masking=0.1, wait=wait)
    now, recorded = 0, []
    for time, at in timeline.slices():
        lengths = np.diff(time.stops, prepend=time.first)
        assert (time.first, lengths.min() >= 0, lengths.sum() <= timeline.length) == (
            now,
            True,
            True,
        )
        np.testing.assert_array_equal(time.stops[time.recorded], record[at])
        if stride := timeline.stride:
            assert lengths.max() <= stride.steps
            assert stride.is_masked or (stride.skips_empty and set(lengths) <= {0, stride.steps})
        now, recorded = time.stops[-1], [*recorded, *record[at]]
    assert recorded == record.tolist()


@pytest.mark.parametrize(("rates", "seeds", "loops"), [(10, 10, 1), (16, 4, 1), (500, 4, 3)])
def test_a_card_takes_one_loop_and_then_one_for_each_entry(rates, seeds, loops):
    with planned_for("gpu"):
        plan = jaxrace.plan(
            problems.digits_mlp(), entries(*[rates] * 3), steps=2000, seeds=seeds, record=10
        )
    assert (plan.loops, plan.programs, plan.devices_used) == (loops, loops, 1)


def test_a_plan_says_why_and_compiles_and_writes_nothing(compiles, tmp_path, cpu):
    calls = []

    def f(p):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.sum(p**2)

    field = {"Adam": entries(3)["sgd"], "L-BFGS": optax.lbfgs()}
    valley, watched = problems.rosenbrock(), Problem.from_function(f, np.ones(2))
    compiles.clear()
    plan = jaxrace.plan(valley, field, steps=10, checkpoint=tmp_path / "folder")
    jaxrace.plan(watched, field, steps=10)
    assert not compiles
    assert not calls
    assert not list(tmp_path.iterdir())
    assert plan.paths == {"Adam": "lanes", "L-BFGS": "vmap"}
    assert "L-BFGS  vmap, since " in repr(plan)
    assert (plan.programs, plan.devices_used) == (2, 1)


def test_a_race_compiles_nothing_after_its_plan_has(compiles):
    arguments = problems.logistic_regression("iris", batch_size=7), entries(3, 5)
    plan = jaxrace.plan(*arguments, steps=13, seeds=3)
    assert len(plan.compile()) == plan.programs
    compiles.clear()
    result = jaxrace.race(*arguments, steps=13, seeds=3)
    assert len(compiles) <= 1  # the loss at the start
    assert result.data.attrs["path"] == "+".join(sorted(set(plan.paths.values())))


def test_a_plan_refuses_what_the_race_would():
    with pytest.raises(TypeError, match="Entry 'Adam': adam is a factory"):
        jaxrace.plan(problems.bowl(), {"Adam": optax.adam}, steps=1)


@pytest.mark.parametrize(
    ("statistics", "whole", "asked", "expected"),
    [
        ({"bytes_limit": 60 << 30}, 80 << 30, None, 30 << 30),
        (None, 80 << 30, None, 30 << 30),
        (None, 80 << 30, 1 << 40, 60 << 30),
        (None, 0, None, 2 << 30),
        (None, 0, 9 << 30, 9 << 30),
    ],
)
def test_a_cards_memory_is_never_taken_for_the_hosts(statistics, whole, asked, expected):
    card = mock.Mock(
        platform="gpu", memory_stats=lambda: statistics, device_memory_bytes_limit=whole
    )
    assert machine.resources([card], asked)[2] == expected
