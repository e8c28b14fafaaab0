import errno
import shutil
import signal
import threading
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray as xr
from large import processes
from large.sweep_script import sweep_race
from race.helpers import tiled

import jaxrace
from jaxrace._result import files
from jaxrace._runtime import machine
from jaxrace._runtime.block import Block

pytest.importorskip("h5netcdf")

SQUARE = jaxrace.Problem.from_function(lambda p: (p**2).sum(), (1.0,))


@pytest.fixture
def calls(monkeypatch):
    """Plans many slices, stores after each, and counts them. Set `.limit` to press Ctrl-C."""

    class Calls(list):
        limit = None

    made, advance = Calls(), Block.advance

    def counted(*arguments):
        if made.limit is not None and len(made) >= made.limit:
            raise KeyboardInterrupt
        made.append(1)
        return advance(*arguments)

    monkeypatch.setattr(Block, "advance", counted)
    monkeypatch.setattr(machine, "cores", lambda: 2)
    with tiled(call_seconds=5e-6, store_seconds=0):
        yield made


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def wait_for_workers():
    """A stopped race returns at once, while its other workers end their last calls."""
    for thread in threading.enumerate():
        if thread.name.startswith("jaxrace"):
            thread.join()


def stop_after(calls, limit, **options):
    calls.clear()
    calls.limit = limit
    with pytest.raises(jaxrace.Interrupted) as stopped:
        sweep_race(**options)
    wait_for_workers()
    calls.clear()
    calls.limit = None
    return stopped.value


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_a_stopped_race_resumes_to_the_same_bits_and_repeats_little(tmp_path, calls, share):
    unbroken, total = sweep_race().data, len(calls)
    stop_after(calls, int(share * total), checkpoint=tmp_path)
    xr.testing.assert_identical(sweep_race(checkpoint=tmp_path).data, unbroken)
    assert len(calls) <= (1 - share) * total + 6
    calls.clear()
    xr.testing.assert_identical(sweep_race(checkpoint=str(tmp_path)).data, unbroken)
    assert not calls
    assert not list(tmp_path.glob("*running*"))


def test_one_long_run_is_stored_on_its_way(tmp_path, calls):
    options = {"rates": 1, "seeds": 1, "steps": 3000}
    unbroken, total = sweep_race(**options).data, len(calls)
    assert stop_after(calls, total // 2, checkpoint=tmp_path, **options).result is None
    xr.testing.assert_identical(sweep_race(checkpoint=tmp_path, **options).data, unbroken)
    assert len(calls) < 0.7 * total


def test_another_machine_resumes_with_the_first_ones_plan(tmp_path, calls, monkeypatch):
    unbroken, total = sweep_race().data, len(calls)
    stop_after(calls, total // 2, checkpoint=tmp_path)
    monkeypatch.setattr(machine, "cores", lambda: 7)
    xr.testing.assert_identical(sweep_race(checkpoint=tmp_path).data, unbroken)
    assert len(calls) < 0.7 * total


def test_another_plan_takes_up_the_stored_runs(tmp_path, calls, x64):
    options = {"rates": 90, "seeds": 9, "steps": 100}
    unbroken, total = sweep_race(**options).data, len(calls)
    stop_after(calls, int(0.6 * total), checkpoint=tmp_path, **options)
    stored = jaxrace.load(tmp_path).data
    with tiled(path="vmap", call_seconds=1e-4):
        found = sweep_race(checkpoint=tmp_path, **options).data
    assert (stored.attrs["path"], found.attrs["path"]) == ("lanes", "vmap")
    xr.testing.assert_allclose(found, unbroken, rtol=1e-6)
    is_stored = stored["loss"].notnull()
    xr.testing.assert_equal(found["loss"].where(is_stored), stored["loss"])


def test_a_checkpoint_resumes_after_an_upgrade(tmp_path, calls, monkeypatch):
    unbroken, total = sweep_race().data, len(calls)
    stop_after(calls, total // 2, checkpoint=tmp_path)
    monkeypatch.setattr(jaxrace, "__version__", "9.0.0")
    xr.testing.assert_equal(sweep_race(checkpoint=tmp_path).data, unbroken)
    assert len(calls) < 0.7 * total


def test_a_stored_folder_of_format_2_opens_and_resumes(tmp_path, calls):
    """`format_2` is a race that was stopped part way. Later releases must keep reading it."""
    shutil.copytree(Path(__file__).parent / "format_2", tmp_path, dirs_exist_ok=True)
    options = {"steps": 100, "seeds": 3, "rates": 4}
    stored, unbroken = jaxrace.load(tmp_path).data["loss"], sweep_race(**options).data
    assert 0.3 < stored.notnull().mean() < 1
    xr.testing.assert_allclose(stored, unbroken["loss"].where(stored.notnull()), rtol=1e-2)
    resumed = sweep_race(checkpoint=tmp_path, **options).data
    xr.testing.assert_equal(resumed["loss"].where(stored.notnull()), stored)
    xr.testing.assert_allclose(resumed["loss"], unbroken["loss"], rtol=1e-2)


def test_a_folder_opens_at_every_moment_with_what_was_recorded(tmp_path, calls):
    options = {"rates": 60, "seeds": 40, "steps": 40, "keep": "state"}
    unbroken, total = sweep_race(**options).data, len(calls)
    counts = []
    for limit in (0, total // 3, total // 3):
        stop_after(calls, limit, checkpoint=tmp_path, **options)
        live = jaxrace.load(tmp_path)
        data, is_recorded = live.data, live.data["loss"].notnull()
        assert "Unfinished" in repr(live)
        xr.testing.assert_equal(data["unfinished"], ~is_recorded.isel(step=-1, drop=True))
        xr.testing.assert_equal(data["loss"], unbroken["loss"].where(is_recorded))
        for name in ("steps_to_target", "final_params"):
            xr.testing.assert_equal(data[name], unbroken[name].where(~data["unfinished"]))
        counts.append(int(is_recorded.sum()))
    assert 0 == counts[0] < counts[1] < counts[2]
    with pytest.raises(ValueError, match="is unfinished"):
        sweep_race(**{**options, "steps": 50}, resume=live)
    finished = sweep_race(checkpoint=tmp_path, **options).data
    xr.testing.assert_identical(jaxrace.load(tmp_path).data, finished)
    xr.testing.assert_identical(finished.drop_vars("state"), unbroken.drop_vars("state"))


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "flipped": lambda data: data[:-400] + bytes(byte ^ 1 for byte in data[-400:-380]) + data[-380:],
    "flipped early": lambda data: (
        data[:100] + bytes(byte ^ 4 for byte in data[100:900]) + data[900:]
    ),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_files_are_computed_again(tmp_path, calls, damage):
    unbroken, total = sweep_race().data, len(calls)
    stop_after(calls, int(0.7 * total), checkpoint=tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    xr.testing.assert_identical(sweep_race(checkpoint=tmp_path).data, unbroken)


def fit(data=(1.0, 2.0), power=2, rates=(0.1, 0.2), factory=optax.sgd, **options):
    problem = jaxrace.Problem.from_data(lambda w, x: ((w - x) ** power).mean(), 0.0, np.array(data))
    entry = jaxrace.sweep(factory, learning_rate=list(rates))
    return jaxrace.race(problem, entry, **{"steps": 3, **options})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": (1.0, 2.5)}, "the problem"),
        ({"power": 4}, "the problem"),
        ({"rates": (0.1, 0.3)}, "the entries"),
        ({"factory": optax.adam}, "the entries"),
        ({"seeds": [1]}, "seeds"),
        ({"steps": 4}, "steps"),
        ({"record": 1}, "record"),
        ({"target": 0.1}, "target"),
    ],
)
def test_a_different_race_is_refused_and_the_folder_left_alone(tmp_path, change, named):
    fit(checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"different race.*{named}"):
        fit(checkpoint=tmp_path, **change)
    assert contents(tmp_path) == before


def test_other_noise_is_a_different_race(tmp_path):
    jaxrace.race(jaxrace.problems.bowl(noise=1), optax.sgd(0.01), steps=2, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"different race.*the problem"):
        jaxrace.race(jaxrace.problems.bowl(noise=2), optax.sgd(0.01), steps=2, checkpoint=tmp_path)


def test_code_that_cannot_be_identified_is_refused(tmp_path):
    def update(grads, _):
        return jax.pure_callback(np.negative, jax.typeof(grads), grads)

    with pytest.raises(ValueError, match="callback"):
        jaxrace.race(SQUARE, optax.stateless(update), steps=1, checkpoint=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "race.nc").write_text("mine")
    with pytest.raises(NotADirectoryError, match="must be a folder"):
        fit(checkpoint=tmp_path / "race.nc")


def test_a_full_disk_is_reported_and_what_was_stored_is_kept(tmp_path, calls, monkeypatch):
    unbroken, total = sweep_race().data, len(calls)
    calls.clear()

    def sync(descriptor):
        if len(calls) > total // 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(files.os, "fsync", sync)
        with pytest.raises(OSError, match=r"checkpoint.*No space left.*will resume"):
            sweep_race(checkpoint=tmp_path)
        wait_for_workers()
    calls.clear()
    xr.testing.assert_identical(sweep_race(checkpoint=tmp_path).data, unbroken)
    assert len(calls) < total


def test_a_result_larger_than_memory_stays_in_the_folder(tmp_path):
    options = {"record": "all", "seeds": 16, "memory": "1MB"}
    expected, spilled = sweep_race(**options), sweep_race(checkpoint=tmp_path, **options)
    for result in (spilled, jaxrace.load(tmp_path), sweep_race(checkpoint=tmp_path, **options)):
        xr.testing.assert_identical(result.data, expected.data)
        assert result.leaderboard().equals(expected.leaderboard())
        assert not result.data["loss"].values.flags.owndata
    assert (
        sum(path.stat().st_size for path in tmp_path.glob("*.npy")) > expected.data["loss"].nbytes
    )


def test_a_flipped_bit_in_a_finished_folder_is_refused_and_a_race_mends_it(tmp_path):
    options = {"record": "all", "seeds": 16, "memory": "1MB", "checkpoint": tmp_path}
    expected, rng = sweep_race(**options).data.copy(deep=True), np.random.default_rng(0)
    for path in sorted([*tmp_path.glob("*.npy"), *tmp_path.glob("*.labels")]):
        whole = path.read_bytes()
        for place in [0, 20, *rng.integers(len(whole), size=8), -1]:
            damaged = bytearray(whole)
            damaged[place] ^= 1 << rng.integers(8)
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                jaxrace.load(tmp_path)
        path.write_bytes(whole)
    next(tmp_path.glob("*.0.npy")).write_bytes(b"")
    sweep_race(**options)
    xr.testing.assert_identical(jaxrace.load(tmp_path).data, expected)


def test_ctrl_c_leaves_the_finished_runs_as_a_result(calls, cpu):
    whole, total = sweep_race(seeds=64, rates=60, keep="none"), len(calls)
    part = stop_after(calls, int(0.8 * total), seeds=64, rates=60, keep="none").result
    assert 0 < part.data["diverged_at"].size < whole.data["diverged_at"].size
    xr.testing.assert_equal(
        part.data, whole.data.sel(config=part.data["config"], seed=part.data["seed"])
    )
    run = {"config": part.data["config"].values[3], "seed": part.data["seed"].values[-1]}
    np.testing.assert_array_equal(part.final_params(**run), whole.final_params(**run))
    assert len(part.leaderboard()) >= 1


LONG = "steps=200_000, seeds=16, rates=500"


def test_kill_9_and_then_two_processes_at_once(tmp_path, cpu):
    with processes.start(
        f"store_often(); sweep_race({LONG}, checkpoint='folder')", tmp_path
    ) as killed:
        while not list(tmp_path.glob("folder/*.npz")) and killed.poll() is None:
            time.sleep(0.01)
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    assert jaxrace.load(tmp_path / "folder").data["unfinished"].any()
    code = f"store_often(); sweep_race({LONG}, checkpoint='folder').save('{{}}.nc')"
    for process in [processes.start(code.format(name), tmp_path) for name in "ab"]:
        processes.finish(process)
    unbroken = eval(f"sweep_race({LONG})").data
    for name in "ab":
        xr.testing.assert_identical(jaxrace.load(tmp_path / f"{name}.nc").data, unbroken)


def test_a_real_ctrl_c_stops_an_endless_race_and_leaves_the_process_usable(tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sweep_race(steps=2e9, progress=lambda share: share and print("running", flush=True))
        except KeyboardInterrupt:
            print(sweep_race(steps=10).data.sizes["config"])
    """
    process = processes.start(code, tmp_path)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert processes.finish(process).split()[-1] == "74"
