import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from results.made_up import Source, curve_to, descent, ending_in, swept

import jaxrace
from jaxrace import load
from jaxrace._result import files
from jaxrace._result.names import check_names

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "race.nc"


def reloaded(race, path):
    race.save(path)
    loaded = load(path)
    xr.testing.assert_identical(loaded.data, race.data)
    assert loaded.data.dtypes == race.data.dtypes
    assert loaded.data.coords.dtypes == race.data.coords.dtypes
    assert repr(loaded) == repr(race)
    return loaded


def test_awkward_names_and_attributes(path):
    entries = {
        "a/b": swept(**{"β 1/2": [0.1, 0.2]}),
        'it\'s "Ünï" 🏁\n': swept(mode=("a/b", "", "\0", "\ud800")),
        " ": swept(),
    }
    problems = {"x/y": swept(**{"from here": [[1.0, 2.0]]}), ".": swept()}
    final = np.random.default_rng(0).random((2, 7, 3))
    final[0, 0] = np.inf
    metrics = {"top-1/%2F": curve_to(-final), ".": curve_to(final).astype(np.float16)}
    check_names(entries, problems, metrics)
    attrs = {"none": None, "flag": True, "map": {"a": [1]}, "empty": "", "dtype": jnp.bfloat16}
    attrs |= {"huge": 2**70, "rate": np.float32(0.5), "list": [1], "problem": "<lambda>"}
    race = ending_in(
        entries,
        final,
        problems=problems,
        metrics=metrics,
        better={"top-1/%2F": "higher"},
        steps_to_target=final,
        gradient_evaluations=np.full_like(final, np.nan),
        evaluations_to_target=final,
        overflowed=final > 0.5,
        params=np.full((2, 7, 3, 2, 1), 1 + 2j, np.complex64),
        seeds=np.array([2**62 + 1, 0, 5]),
        attrs=attrs,
    )
    loaded = reloaded(race, path)
    assert loaded.best("a/b", "top-1/%2F", problem=".") == race.best(
        "a/b", "top-1/%2F", problem="."
    )


def test_long_text_coordinates(path):
    entries = {"a": swept(rate=np.arange(6000.0), flag=(True, False)), "b": swept()}
    reloaded(ending_in(entries, np.ones((12001, 1))), path)
    problems = {"p": swept(noise=np.arange(12000.0)), "q": swept()}
    loaded = reloaded(ending_in({"a": swept()}, np.ones((12001, 1, 1)), problems=problems), path)
    assert loaded.leaderboard(problem="p[11999]").loss["a"] == 1


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.5, 0.1]),
        np.array([1, 2]),
        np.array([1, 2**53 + 1]),
        np.array([[1, 2], [3, 4]]),
        (0.5, 2),
        (2, 2.0),
        (0.9, None),
        (False, True),
        (None, "None"),
        (0.0, float("inf")),
        (None, 1j),
        (None, (0.9, [1, None])),
        (None, {"w": True, 3: {"tuple": False}}),
        (None, np.dtype(jnp.bfloat16)),
        (None, np.array([1.5, 2], np.float32)),
    ],
    ids=repr,
)
def test_best_is_the_same_after_loading(values, path):
    entries = {"other": swept(x=[7.0]), "a": swept({"constant": values[1]}, x=values)}
    race = ending_in(entries, [[0], [2], [1]])
    assert repr(reloaded(race, path).best("a")) == repr(race.best("a"))
    np.testing.assert_equal(race.best("a"), {"x": values[1], "constant": values[1]})


def test_code_is_not_stored_and_cannot_be_used_by_mistake(path):
    race = ending_in({"a": swept({"mask": lambda p: p}, rate=[0.1])}, [[1]])
    best = reloaded(race, path).best()
    assert best["rate"] == 0.1
    for use in (bool, float, np.asarray, lambda mask: mask(0)):
        with pytest.raises(TypeError, match="<lambda> was not stored"):
            use(best["mask"])


def test_kept_parameters_come_back_as_a_tree(path):
    leaves = [
        (("layers", 0, "w"), (2, 2), "bfloat16"),
        (("layers", 1, "w"), (1,), "float32"),
        (("z",), (), "complex64"),
    ]
    vector = np.array([[[1, 2, 3, 4, 5, 6j]]], np.complex64)
    race = ending_in({"a": swept()}, [[1]], final_params=vector, leaves=leaves)
    tree = reloaded(race, path).final_params()
    np.testing.assert_equal(tree, {"layers": [{"w": [[1, 2], [3, 4]]}, {"w": [5]}], "z": 6j})
    assert [layer["w"].dtype.name for layer in tree["layers"]] == ["bfloat16", "float32"]


def test_landscapes_are_saved_with_paths_of_a_few_problems(path):
    def race(count, **kept):
        problems = {"": swept(noise=np.arange(float(count)))}
        final = np.ones((count, 1, 1))
        return ending_in({"a": swept()}, final, problems=problems, source=Source(), **kept)

    reloaded(race(2, params=np.ones((2, 1, 1, 2, 2))), path).save(path)
    np.testing.assert_equal(files.load(path)[1], {i: Source().landscape(i) for i in range(2)})
    for other, saved in [(race(2), []), (race(100, params=np.ones((100, 1, 1, 2, 2))), [0])]:
        other.save(path)
        assert list(files.load(path)[1]) == saved
        assert other._source.landscapes_sampled == len(saved)


def test_runs_are_saved_even_if_the_landscape_cannot_be_sampled(path):
    class Broken(Source):
        def landscape(self, problem, frame):
            raise ArithmeticError("outside the domain")

    with pytest.warns(UserWarning, match="without contours.*outside the domain"):
        reloaded(descent([0.01], source=Broken()), path)


def test_xarray_alone_reads_the_file_but_cannot_vouch_for_one(path):
    race = descent([0.01, 0.02])
    race.save(path)
    xr.testing.assert_equal(xr.load_dataset(path, engine="h5netcdf"), race.data)
    race.data.drop_vars("entry").to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="another program rewrote it"):
        load(path)


def test_format_1_still_opens():
    # Written by descent([[0.01, 0.04], 0.02], names=["tuned", "plain"], seeds=2, steps=3).save.
    loaded = load(Path(__file__).with_name("format_1") / "made_up.nc")
    fresh = descent([[0.01, 0.04], 0.02], names=["tuned", "plain"], seeds=2, steps=3)
    np.testing.assert_allclose(loaded.table(), fresh.table(), rtol=1e-3)
    assert loaded.best("tuned") == {"rate": 0.04}
    assert loaded.final_params("plain").shape == (2,)
    np.testing.assert_allclose(loaded._landscape(0).loss, Source().landscape(0).loss)


@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(share, path):
    descent([0.01]).save(path)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(ValueError, match=r"race\.nc is truncated"):
        load(path)


@pytest.mark.parametrize("name", ["made_up.nc", "tuning.nc", "comparison.nc", "suite.nc"])
def test_any_flipped_bit_is_refused(name, path):
    jaxrace.load(Path(__file__).with_name("format_1") / name).save(path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in [*range(64), *rng.integers(len(whole), size=400), *range(-100, 0)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            jaxrace.load(path)


def test_a_file_whose_end_was_wiped_is_refused(path):
    descent([0.01]).save(path)
    whole = path.read_bytes()
    for kept in [*range(8, len(whole) - 30, 499), len(whole) - 30, len(whole) - 1]:
        for rest in (b"", bytes(len(whole) - kept)):
            path.write_bytes(whole[:kept] + rest)
            with pytest.raises(ValueError, match="damaged"):
                load(path)


def test_foreign_files_are_refused(path):
    def hdf5():
        with h5py.File(path, "w") as file:
            file["loss"] = np.ones(3)

    def netcdf():
        xr.Dataset({"loss": ("step", [1.0])}).to_netcdf(path, engine="h5netcdf")

    for write in (lambda: path.write_text("loss\n1.0\n"), hdf5, netcdf):
        write()
        with pytest.raises(ValueError, match="not a jaxrace result"):
            load(path)


def test_a_newer_file_is_refused(path):
    descent([0.01]).save(path)
    with h5py.File(path, "a") as file:
        file.attrs["jaxrace_format"] = 3
    with pytest.raises(ValueError, match=r"newer jaxrace, in format 3.*Upgrade"):
        load(path)


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.nc")
    with pytest.raises(FileNotFoundError, match="no folder"):
        descent([0.01]).save(tmp_path / "absent" / "race.nc")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        descent([0.01]).save(tmp_path)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No sweep"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(error, path, monkeypatch):
    def fail(descriptor):
        raise error

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        descent([0.01]).save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@posix
def test_running_out_of_room_part_way_is_an_ordinary_error(path):
    descent([0.01], seeds=50).save(path)
    before = path.read_bytes()
    script = f"""
import resource
from jaxrace import load
race = load({str(path)!r})
for room in range(0, {len(before)} - 1000, 4000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    try:
        race.save({str(path)!r})
    except OSError as error:
        assert error.errno == {errno.EFBIG} and "race.nc" in str(error), error
    else:
        raise SystemExit(f"saved in {{room}} bytes")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@posix
def test_permissions_links_and_the_home_folder(path, monkeypatch):
    race, ordinary, link = descent([0.01]), path.with_name("plain"), path.with_name("link.nc")
    monkeypatch.setenv("HOME", str(path.parent))
    race.save("~/race.nc")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode

    path.chmod(0o640)
    link.symlink_to(path)
    descent([0.02]).save(link)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert load("~/race.nc").data.entry.item() == "0.02"


def test_a_loaded_result_does_not_need_its_file(path):
    race = descent([0.01])
    race.save(path)
    loaded = load(path)
    assert not h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)
    path.write_bytes(b"")
    xr.testing.assert_identical(loaded.data, race.data)
