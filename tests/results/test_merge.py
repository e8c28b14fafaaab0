import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from results.made_up import Source, result, swept

import jaxrace
from jaxrace import load, merge, problems, race, sweep
from jaxrace._result.comparable import entry_fingerprints
from jaxrace._sweep import Sweep


def outcome(name, arguments, seed):
    """A number that belongs to one run alone."""
    numbers = [value for _, value in sorted(arguments.items()) if isinstance(value, int | float)]
    return ord(name) + seed / 7 + sum(value * 3.0**i for i, value in enumerate(numbers))


def part(entries, seeds=(0,), steps=(0, 9), hashes=None, keep=None, start=500.0, **arguments):
    runs = [
        (name, sweep.arguments(i)) for name, sweep in entries.items() for i in range(sweep.size)
    ]
    final = np.array([[outcome(*run, seed) for seed in seeds] for run in runs])
    loss = np.where(np.array(steps) == 0, start, final[..., None] + steps[-1] - np.array(steps))
    kept = {"params": loss[..., None] * [1, 2], "final_params": final[..., None] * [1, 2]}
    digests = {name: [name] for name in entries} | (hashes or {})
    attrs = {"problem": "bowl", "problem_digest": "p", "entry_digests": json.dumps(digests)}
    if factory := arguments.pop("factory", None):
        attrs["entry_fingerprints"] = {
            k: entry_fingerprints(factory, v) for k, v in entries.items()
        }
    arguments |= {keep: kept[keep]} if keep else {}
    attrs |= arguments.pop("attrs", {})
    return result(entries, loss, seeds=np.array(seeds), steps=steps, attrs=attrs, **arguments)


def assert_every_run_is_in_its_place(merged):
    data = merged.data
    expected = [
        [outcome(name, merged.sweep_of(name).arguments(i), seed) for seed in data.seed.values]
        for name in pd.unique(data.entry.values)
        for i in range(merged.sweep_of(name).size)
    ]
    np.testing.assert_array_equal(data.loss.values[..., -1], expected)


def test_pieces_of_a_race_merge_into_that_race():
    grid = {"a": swept(rate=[1.0, 2.0, 3.0], b1=[5, 7], constants={"eps": 0.5})}
    low = {"a": swept(rate=[1.0, 2.0], b1=[5, 7], constants={"eps": 0.5})}
    high = {"a": swept(rate=[3.0], b1=[7, 5], constants={"eps": 0.5})}
    merged = merge(part(low, [2, 3]), part(high | {"b": swept()}, range(4)), part(low, [0, 1]))
    whole = part(grid | {"b": swept()}, range(4))
    xr.testing.assert_equal(merged.data, whole.data)
    xr.testing.assert_equal(merged.grid("a"), whole.grid("a"))
    pd.testing.assert_frame_equal(merged.leaderboard(), whole.leaderboard())
    assert merged.best("a") == whole.best("a")
    assert type(merged.best("a")["b1"]) is int


values = st.lists(st.sampled_from([0.5, 1.0, 2.0, 4.0]), min_size=1, max_size=3)


@settings(max_examples=25)
@given(st.lists(st.tuples(values, values), min_size=1, max_size=3))
def test_any_grids_merge_into_their_union(grids):
    merged = merge([part({"a": swept(p=p, q=q)}, [0, 1]) for p, q in grids])
    wanted = {(x, y) for p, q in grids for x in p for y in q}
    assert sorted(zip(merged.data.p.values, merged.data.q.values, strict=True)) == sorted(wanted)
    assert_every_run_is_in_its_place(merged)
    is_full = len(wanted) == len({x for x, _ in wanted}) * len({y for _, y in wanted})
    assert merged.grid().diverged_at.dims[:-1] == (("p", "q") if is_full else ("sample",))


def test_samples_grow_and_still_multiply_with_a_grid():
    def sampled(count):
        points = {"p": np.arange(count)[::-1] % 3 / 2, "q": np.arange(count)[::-1] / 4}
        return {"a": Sweep(dict, (points, {"flag": (False, True)}))}

    merged = merge(part(sampled(2)), part(sampled(5)))
    assert merged.grid().diverged_at.sizes == {"sample": 5, "flag": 2, "seed": 1}
    assert_every_run_is_in_its_place(merged)


def test_constants_that_differ_become_an_axis():
    a, b = (
        part({"a": swept({"b1": b1}, rate=[1.0, 2.0])}, hashes={"a": [str(b1)]}, factory=optax.adam)
        for b1 in (0.9, None)
    )
    merged = merge(a, b)
    assert merged.grid().b1.values.tolist() == [0.9, None]
    assert merged.best() == {"rate": 1.0, "b1": None}
    assert_every_run_is_in_its_place(merged)


def test_a_run_held_twice_counts_once_and_comes_from_the_first():
    first, second = part({"a": swept()}, [0, 1]), part({"a": swept()}, [1, 2])
    second.data.loss.values[..., -1] = -1
    final = merge(first, second).data.loss.values[0, :, -1]
    assert final.tolist() == [*first.data.loss.values[0, :, -1], -1]


def test_missing_runs_are_named():
    with pytest.raises(ValueError, match=r"2 runs missing: 'b' lacks seeds 1, 2\."):
        merge(part({"a": swept()}, range(3)), part({"b": swept()}))
    with pytest.raises(ValueError, match="lacks seeds 1 in 1 configuration, such as rate=3"):
        merge(part({"a": swept(rate=[1.0, 2])}, [0, 1]), part({"a": swept(rate=[3.0])}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": (0, 10)}, "steps: 9 and 10"),
        ({"attrs": {"dtype": "float32"}}, "dtype: float64 and float32"),
        ({"attrs": {"target": 0.5}}, "target: None and 0.5"),
        ({"attrs": {"problem": "beale", "problem_digest": "q"}}, "'bowl' and 'beale'"),
        ({"attrs": {"problem_digest": "q"}}, "function, start, noise"),
        ({"attrs": {"problem_digest": "q", "jax": "9"}}, "jax None and 9"),
        ({"attrs": {"problem_digest": None}, "start": 7.0}, "starts at 500 and 7"),
        ({"metrics": {"accuracy": np.ones((1, 1, 2))}}, r"metrics: \[loss\] and \[accuracy"),
        ({"hashes": {"a": ["lion"]}}, "'a' is not the same optimizer"),
        ({"entries": {"a": swept(rate=[2.0])}, "hashes": {"a": ["lion"]}}, "not the same"),
        ({"hashes": {"a": ["a", "edited"]}}, "not the same"),
        ({"hashes": {"a": [None]}}, "no fingerprint"),
        ({"entries": {"a": swept({"rate": 2.0})}, "hashes": {"a": ["2"]}}, "no fingerprint"),
        ({"entries": {"a": swept(b1=[1.0])}}, "'rate' in one and 'b1' in the other"),
    ],
)
def test_what_is_not_comparable_is_refused(change, message):
    same = {"entries": {"a": swept(rate=[1.0])}}
    with pytest.raises(ValueError, match=f"Results 1 and 3 cannot be merged.*{message}"):
        merge(part(**same), part(**same), part(**same | change))


def test_several_problems_must_be_the_same_ones():
    def starts(noise, entry):
        digests = {"problem_digest": "p", "entry_digests": "{}"}
        loss = np.arange(4.0).reshape(2, 1, 1, 2) + ord(entry)
        return result({entry: swept()}, loss, problems={"": swept(noise=noise)}, attrs=digests)

    merged = merge(starts([0.1, 0.2], "a"), starts([0.1, 0.2], "b"))
    assert merged.table(1, problem=1).loc[1].to_dict() == {"a": 100, "b": 101}
    with pytest.raises(ValueError, match="values of 'noise'"):
        merge(starts([0.1, 0.2], "a"), starts([0.1, 0.3], "b"))


def test_a_problem_that_cannot_be_checked_is_merged_with_a_warning():
    unhashed = part({"a": swept()}, [1], attrs={"problem_digest": None})
    with pytest.warns(UserWarning, match="share one problem"):
        merged = merge(part({"a": swept()}), unhashed)
    assert "problem_digest" not in merged.data.attrs


def test_problems_with_a_callback_are_compared_by_their_code():
    def run(name, noise):
        def loss(p):
            return jax.pure_callback(np.square, jax.ShapeDtypeStruct((1,), p.dtype), p)[0]

        problem = jaxrace.Problem.from_function(loss, (1.0,), gradient=lambda p: 2 * p, noise=noise)
        return race(problem, {name: optax.sgd(0.1)}, steps=2)

    first = run("a", 0.1)
    loss = merge(first, run("b", 0.1)).data.loss.values
    np.testing.assert_array_equal(loss[0], loss[1])
    with pytest.raises(ValueError, match="differ in that code"):
        merge(first, run("b", 0.2))


@pytest.mark.parametrize("digest", ["q", None])
def test_a_sample_of_the_first_release_does_not_merge_with_a_whole_set(digest):
    old = part({"a": swept()}, attrs={"jaxrace": "0.1.0"})
    whole = {"jaxrace": "0.2.0", "examples": [{"": [900, 900]}], "problem_digest": digest}
    with pytest.raises(ValueError, match="may have scored a sample"):
        merge(old, part({"b": swept()}, attrs=whole))


def test_a_file_of_the_first_release_merges_with_its_like():
    old = load(Path(__file__).with_name("format_1") / "paths.nc")
    halves = [jaxrace.Result(old.data.sel(seed=seeds)) for seeds in ([0], [1, 2])]
    xr.testing.assert_equal(merge(merge(halves), old).data, old.data)


def test_groups_in_another_order_are_not_taken_on_trust():
    def flagged(rate, flags, hashes):
        return part({"a": swept(rate=[rate], flag=flags)}, hashes={"a": hashes})

    first = flagged(1.0, (False, True), ["adam", "lion"])
    assert merge(first, flagged(2.0, (False, True), ["adam", "lion"])).data.sizes["config"] == 4
    for flags, hashes in [
        ((False, True), ["adam", "sgd"]),
        ((False, True), ["lion", "adam"]),
        ((True, False), ["adam", "lion"]),
        ((True,), ["adam"]),
    ]:
        with pytest.raises(ValueError, match="not the same optimizer"):
            merge(first, flagged(2.0, flags, hashes))


def test_overflows_and_work_up_to_the_target_are_filled_in():
    def reaching(name, **arrays):
        return part({name: swept()}, steps_to_target=[[3.0]], attrs={"target": 1.0}, **arrays)

    search = reaching("b", gradient_evaluations=[[40.0]], evaluations_to_target=[[7.0]])
    old = reaching("d", gradient_evaluations=[[40.0]])
    merged = merge(reaching("a"), search, reaching("c", overflowed=[[True]]), old).data
    np.testing.assert_array_equal(merged.evaluations_to_target[:, 0], [3, 7, 3, np.nan])
    assert merged.evaluations_to_target.better == "lower"
    assert merged.overflowed.values[:, 0].tolist() == [False, False, True, False]


def test_ints_and_floats_keep_their_types():
    merged = merge(part({"a": swept(p=[0.5, 2.0])}), part({"a": swept(p=[1, 0])}))
    assert repr(merged.sweep_of("a").values("p")) == "(0, 0.5, 1, 2.0)"
    assert_every_run_is_in_its_place(merged)


def test_arguments_in_another_order_land_in_their_places():
    turned = part({"a": swept(q=[1, 2], p=[3.0, 4.0])}, hashes={"a": ["turned"]}, factory=max)
    merged = merge(part({"a": swept(p=[1.0], q=[1, 2])}, factory=max), turned)
    assert merged.grid().diverged_at.sizes == {"p": 3, "q": 2, "seed": 1}
    assert_every_run_is_in_its_place(merged)


def test_a_list_of_configurations_is_a_grid_again_once_it_is_full():
    both, on, off = (False, True), (True,), (False,)
    ragged = merge(part({"a": swept(p=[1], flag=both)}), part({"a": swept(p=[2], flag=on)}))
    assert ragged.data.flag.values.tolist() == ["False", "True", "True"]
    full = merge(ragged, part({"a": swept(p=[2], flag=off)}))
    assert full.grid().diverged_at.sizes == {"p": 2, "flag": 2, "seed": 1}
    assert_every_run_is_in_its_place(full)


def test_part_of_a_result_brings_only_its_own_runs():
    whole = part({"a": swept(p=[1.0, 2.0, 3.0]), "b": swept()})
    merged = merge(jaxrace.Result(whole.data.isel(config=[0, 2])), part({"a": swept(p=[5.0])}))
    assert merged.data.p.values.tolist() == [1, 3, 5]
    assert_every_run_is_in_its_place(merged)


def test_schedules_are_matched_by_their_hashes_and_live_ones_survive(tmp_path):
    schedules = (lambda step: 1.0, lambda step: 2.0)
    entries, hashes = {"a": swept(rate=schedules)}, {"a": ["one", "two"]}
    part(entries, hashes=hashes).save(tmp_path / "a.nc")
    merged = merge(load(tmp_path / "a.nc"), part(entries, [1], hashes=hashes))
    assert (merged.data.sizes["config"], merged.best()) == (2, {"rate": schedules[0]})
    with pytest.raises(ValueError, match="not the same optimizer"):
        merge(merged, part(entries, [2], hashes={"a": ["one", "edited"]}))


@pytest.mark.parametrize(
    ("kept", "common"),
    [
        (("params", "params"), "path"),
        (("params", "final_params"), "final"),
        (("params", None), "none"),
    ],
)
def test_the_merged_result_has_what_all_have(kept, common):
    dense = part({"a": swept()}, steps=range(10), keep=kept[0])
    sparse = part({"b": swept()}, steps=(0, 4, 9), keep=kept[1], gradient_evaluations=[[30.0]])
    merged = merge(dense, sparse)
    assert (merged.data.step.values.tolist(), merged.data.keep) == ([0, 4, 9], common)
    xr.testing.assert_equal(merged.data.loss[0], dense.data.loss[0].sel(step=[0, 4, 9]))
    assert merged.data.gradient_evaluations.values.tolist() == [[9], [30]]
    if common != "none":
        assert merged.final_params("a").tolist() == dense.final_params().tolist()


def test_targets_seen_only_at_different_recorded_steps_are_refused():
    def reaching(name, steps, at):
        return part({name: swept()}, steps=steps, steps_to_target=[[at]], attrs={"target": 1.0})

    merged = merge(reaching("a", range(10), 3.0), reaching("b", (0, 4, 9), 5.0))
    assert merged.data.steps_to_target.values.tolist() == [[3], [5]]
    with pytest.raises(ValueError, match="same `record=`"):
        merge(reaching("a", range(10), 3.0), reaching("b", (0, 4, 9), 4.0))


def test_each_run_is_run_again_by_the_race_that_made_it():
    live = part({"a": swept(rate=[3.0, 1.0])}, [5, 4], source=Source())
    merged = merge(merge(part({"a": swept(rate=[2.0])}, [4, 5]), live))
    assert merged.final_params(config={"rate": 1.0}, seed=5) == ("run again", 0, 1, 0)
    with pytest.raises(ValueError, match='keep="final"'):
        merged.final_params(config={"rate": 2.0})


def test_loaded_results_merge_save_and_draw(tmp_path):
    paths = [tmp_path / name for name in ("a.nc", "b.nc", "both.nc")]
    for name, path in zip("ab", paths, strict=False):
        part({name: swept(rate=[1.0, 2.0])}, keep="params", source=Source()).save(path)
    merged = merge(map(load, paths[:2]))
    merged.save(paths[2])
    xr.testing.assert_identical(load(paths[2]).data, merged.data)
    np.testing.assert_equal(load(paths[2])._landscape(0), Source().landscape(0))


def test_mistakes():
    with pytest.raises(ValueError, match="no results"):
        merge([])
    with pytest.raises(TypeError, match=r"not str.*jaxrace\.load"):
        merge("a.nc")


def test_real_races(tmp_path):
    run = functools.partial(race, problems.bowl(noise=0.3), steps=8, keep="none")

    def tuned(rates, factory=jaxrace.sgd):
        return {"SGD": sweep(factory, learning_rate=rates)}

    run(tuned([0.01, 0.02]), seeds=[0, 1]).save(tmp_path / "first.nc")
    first = load(tmp_path / "first.nc")
    more = [run(tuned([0.01, 0.02]), seeds=[2, 3]), run(tuned([0.04]), seeds=4)]
    merged, whole = merge(first, *more), run(tuned([0.01, 0.02, 0.04]), seeds=4)
    xr.testing.assert_allclose(merged.data, whole.data)
    np.testing.assert_allclose(merged.final_params(seed=3), whole.final_params(seed=3), rtol=1e-5)

    with pytest.raises(ValueError, match="not the same optimizer"):
        merge(first, run(tuned([0.1, 0.2], optax.sign_sgd), seeds=2))
    with pytest.raises(ValueError, match="problems differ"):
        merge(first, race(problems.bowl(noise=0.4), tuned([0.01, 0.02]), steps=8, seeds=2))


def test_one_name_for_two_optimizers_is_refused():
    def run(factory, b1):
        entry = sweep(factory, learning_rate=[0.1], b1=b1)
        return race(problems.bowl(), {"a": entry}, steps=2, keep="none")

    with pytest.raises(ValueError, match="not the same optimizer"):
        merge(run(optax.adam, 0.9), run(optax.lion, 0.8))


def short_race(factory, **arguments):
    return race(problems.bowl(), {"a": sweep(factory, **arguments)}, steps=4, keep="none")


@pytest.mark.parametrize(
    ("factory", "first", "second"),
    [
        (optax.adam, {"b1": 0.9}, {"b1": 0.8}),
        (optax.adam, {"b1": 0.9}, {"b1": [0.7, 0.8]}),
        (optax.adam, {"nesterov": False}, {"nesterov": True}),
        (optax.adam, {"b1": [0.7], "b2": [0.9]}, {"b2": [0.9], "b1": [0.8]}),
        (functools.partial(optax.lbfgs, linesearch=None), {"memory_size": [1]}, {"memory_size": 2}),
    ],
)
def test_any_arguments_of_one_factory_merge(factory, first, second, tmp_path):
    parts = [short_race(factory, learning_rate=0.01, **each) for each in (first, second)]
    parts[0].save(tmp_path / "first.nc")
    merged = merge(merge(load(tmp_path / "first.nc"), parts[1]), parts[0])
    ends = [np.sort(np.hstack([x.data.loss[:, 0, -1] for x in xs])) for xs in ([merged], parts)]
    np.testing.assert_array_equal(*ends)


def test_what_a_factory_or_a_schedule_hides_is_seen():
    def hiding(eps):
        return lambda b1: optax.adam(0.1, b1, eps=eps)

    def decaying(rate, b1):
        return short_race(optax.adam, learning_rate=optax.cosine_decay_schedule(rate, 9), b1=b1)

    for run in (lambda eps, b1: short_race(hiding(eps), b1=b1), decaying):
        assert merge(run(0.1, 0.9), run(0.1, 0.8)).data.b1.values.tolist() == [0.8, 0.9]
        with pytest.raises(ValueError, match="not the same optimizer"):
            merge(run(0.1, 0.9), run(0.2, 0.8))
