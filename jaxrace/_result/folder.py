"""A checkpoint's folder. docs/large-sweeps.md describes its files.

Every file is written whole under a name that holds the race's identity, and what two processes
write for one race is the same, so they need no lock.
"""

import contextlib
import hashlib
import io
import json
import math
import mmap
import os
import platform
import re
import secrets
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import psutil
import xarray as xr

from jaxrace._result import files
from jaxrace._result.names import DIVERGED, UNFINISHED, Output
from jaxrace._result.outputs import with_variables
from jaxrace._result.schema import FORMAT_VERSION

FINISHED, RUNNING = "finished-", "running-"  # how the names of pieces begin

_NAME = re.compile(r"jaxrace-([0-9a-f]{16})\.")
_ARRAYS, _OUTPUTS = "jaxrace_arrays", "jaxrace_outputs"
_STAND_INS = ["diverged_at", "final_params"]  # A result's file must have variables.
_ABANDONED_SECONDS = 24 * 3600
_DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)


class Piece(NamedTuple):
    """Some runs, as far as they have come. Every array has a row for each."""

    runs: np.ndarray  # their flat positions in (problem, config, seed)
    steps: np.ndarray  # the race's last step for those that have ended
    outputs: dict[str, np.ndarray]
    states: np.ndarray  # bytes, for those that have not

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> "Piece":
        width = max(piece.states.shape[1] for piece in pieces)
        return cls(
            np.concatenate([piece.runs for piece in pieces]),
            np.concatenate([piece.steps for piece in pieces]),
            {name: np.concatenate([x.outputs[name] for x in pieces]) for name in pieces[0].outputs},
            np.concatenate(
                [np.pad(x.states, [(0, 0), (0, width - x.states.shape[1])]) for x in pieces]
            ),
        )

    def fill(self, arrays: Mapping[str, np.ndarray], steps: np.ndarray) -> np.ndarray:
        """Write the runs that have come further than `steps` says, and give their rows."""
        rows = np.flatnonzero(self.steps > steps.flat[self.runs])
        at = np.unravel_index(self.runs[rows], steps.shape)
        steps[at] = self.steps[rows]
        for name, array in arrays.items():
            array[at] = self.outputs[name][rows]
        return rows


class Folder:
    """The files of one race.

    Args:
        identity: Hashes or values of all that makes the race what it is, by the name that a
            refusal gives each.
    """

    def __init__(self, path: files.PathLike, identity: Mapping[str, str]) -> None:
        self.path, self._identity = Path(path).expanduser().absolute(), dict(identity)
        self._id = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:16]
        self._described: dict[Any, Any] = {}
        self._spilled: list[tuple[Path, mmap.mmap]] = []
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"checkpoint must be a folder, but {self.path} is a file.")
        self._refuse_others()

    def stored_settings(self) -> Any:
        """What was given to `claim`, or None if this race has not been here or that is damaged."""
        return _manifest(self.path, self._id).get("settings")

    def claim(self, settings: Any) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        is_new = not self._file("json").exists()
        if self.stored_settings() is None:
            contents = {"format": FORMAT_VERSION, "identity": self._identity, "settings": settings}
            text = json.dumps({**contents, "check": _check(contents)}, indent=1)
            self._write("json", text.encode())
        try:
            self._refuse_others()  # Another race may have claimed the folder at the same moment.
        except ValueError:
            if is_new:
                self._file("json").unlink(missing_ok=True)
            raise
        for path in [*self.path.glob(".jaxrace-*.tmp"), *self._files("*.part")]:
            with contextlib.suppress(OSError):
                is_ours = f".{_host()}-" in path.name
                if is_ours or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()

    def describe(self, labels: xr.Dataset, outputs: Sequence[Output]) -> None:
        """Store what `load` needs beside the pieces."""
        declared = json.dumps([(x.name, x.shape, x.dtype.str, x.dims, x.better) for x in outputs])
        if (labels := labels.assign_attrs({_OUTPUTS: declared})).attrs != self._described:
            with self._reporting_failure():
                _save_labels(self._file("coordinates"), labels)
        self._described = labels.attrs

    def write(self, name: str, piece: Piece) -> None:
        contents, arrays = io.BytesIO(), piece._asdict()
        arrays |= {_member(key): values for key, values in arrays.pop("outputs").items()}
        np.savez(contents, name=self._file(name).name, **arrays)
        self._write(f"{name}.npz", contents.getvalue())

    def pieces(self, outputs: Sequence[str]) -> Iterator[tuple[str, Piece]]:
        """By name, those that pass their checksums."""
        for name in self.names():
            if (piece := _read(self._file(f"{name}.npz"), outputs)) is not None:
                yield name, piece

    def names(self) -> list[str]:
        return sorted(path.name.split(".", 1)[1][:-4] for path in self._files("*.npz"))

    def remove(self, name: str) -> None:
        self._file(f"{name}.npz").unlink(missing_ok=True)

    def spill(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array of zeros that lives in the folder, for a result too large for memory.

        Its last axis varies slowest, so a leaderboard reads only the last step's part of the file.
        """
        path = self._file(f"{_host()}-{secrets.token_hex(4)}.part")
        with self._reporting_failure(path), path.open("x+b") as file:
            header = {"descr": np.dtype(dtype).str, "fortran_order": True, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            offset = file.tell()
            size = offset + int(np.prod(shape)) * np.dtype(dtype).itemsize
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # A full disk would otherwise kill the process.
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = mmap.mmap(file.fileno(), size)
        self._spilled.append((path, mapped))
        return np.ndarray(shape, dtype, mapped, offset, order="F")

    def release_memory(self) -> None:
        """Let go of the spilled arrays' pages. The file keeps what was written to them."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for _, mapped in self._spilled:
                mapped.madvise(mmap.MADV_DONTNEED)

    def publish(self, data: xr.Dataset, names: list[str]) -> None:
        """Make the spilled arrays, which are these variables in order, open with `load`."""
        arrays: list[Any] = []
        try:
            for name, (path, mapped) in zip(names, self._spilled, strict=True):
                if name not in data:  # A variable with nothing to say is left out of a result.
                    path.unlink()
                    continue
                mapped.flush()
                with path.open("rb") as file:
                    checksum = files.checksum(file)
                path.replace(self._file(f"{len(arrays)}.npy"))
                arrays.append((name, data[name].dims, data[name].attrs, checksum))
        except FileNotFoundError:  # A later process has taken over, and will publish its own.
            return
        self.release_memory()
        labels = data.drop_vars(names, errors="ignore").assign_attrs({_ARRAYS: json.dumps(arrays)})
        _save_labels(self._file("labels"), labels)

    def _write(self, suffix: str, contents: bytes) -> None:
        with self._reporting_failure():
            files.write_atomically(self._file(suffix), contents)

    @contextlib.contextmanager
    def _reporting_failure(self, litter: Path | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if litter is not None:
                litter.unlink(missing_ok=True)
            raise OSError(
                error.errno,
                f"Cannot write to the checkpoint in {self.path}: {os.strerror(error.errno or 0)}. "
                "What it stored is safe: make room, and the same call will resume",
            ) from error

    def _refuse_others(self) -> None:
        _refuse_format_1(self.path)
        others = _races(self.path) - {self._id}
        if not others:
            return
        manifest = _manifest(self.path, min(others))
        theirs = manifest.get("identity", self._identity)
        differing = [part for part, value in self._identity.items() if theirs.get(part) != value]
        reason = f" (it differs in {' and '.join(differing)})" if differing else ""
        if manifest.get("format", 0) > FORMAT_VERSION:
            reason = " (a newer jaxrace wrote it)"
        raise ValueError(
            f"{self.path} holds the checkpoint of a different race{reason}. It was left alone: "
            "choose another folder, or delete that one."
        )

    def _file(self, suffix: str) -> Path:
        return self.path / f"jaxrace-{self._id}.{suffix}"

    def _files(self, pattern: str) -> Iterator[Path]:
        return self.path.glob(f"jaxrace-{self._id}.{pattern}")


def load(folder: files.PathLike) -> xr.Dataset:
    """What a folder holds so far."""
    folder = Path(folder).expanduser()
    if (labels := _labels(folder)) is not None:
        return _published(folder, labels)
    _refuse_format_1(folder)
    if (coordinates := next(folder.glob("jaxrace-*.coordinates"), None)) is None:
        raise IsADirectoryError(
            f"{folder} is a folder with no checkpoint of a race. Name a saved file; or, for a "
            "study's folder, call tune or compare again with the same arguments."
        )
    return _gathered(coordinates)


def _gathered(coordinates: Path) -> xr.Dataset:
    """The runs of a folder's pieces, with those that have not ended marked."""
    labels = files.load(coordinates)[0].drop_vars(_STAND_INS)
    declared = json.loads(labels.attrs.pop(_OUTPUTS))
    outputs = [
        Output(name, tuple(shape), np.dtype(dtype), *rest) for name, shape, dtype, *rest in declared
    ]
    runs = tuple(labels.sizes.get(dim, 1) for dim in ("problem", "config", "seed"))
    size = math.prod(runs) * sum(math.prod(x.shape) * x.dtype.itemsize for x in outputs)
    if size > psutil.virtual_memory().available:
        raise MemoryError(
            f"{coordinates.parent} holds an unfinished result of {size / 1e9:,.1f} GB, which does "
            "not fit in the free memory. It opens from disk once the race has finished."
        )
    arrays, steps = (
        {x.name: np.zeros(runs + x.shape, x.dtype) for x in outputs},
        np.zeros(runs, np.int32),
    )
    seen: set[Path] = set()
    # A live race removes a running piece once it has written a finished one, so look twice.
    for _ in range(2):
        for path in sorted(set(coordinates.parent.glob(f"{coordinates.stem}.*.npz")) - seen):
            if (piece := _read(path, list(arrays))) is not None:
                piece.fill(arrays, steps)
            seen.add(path)

    record = labels["step"].values
    arrays[UNFINISHED.name] = is_running = steps < record[-1]
    is_ahead = (record > steps[..., None]) | (steps[..., None] == 0)
    for output in (each for each in outputs if each.dtype.kind in "fc"):
        arrays[output.name][is_ahead if "step" in output.dims else is_running] = np.nan
    arrays[DIVERGED.name][is_running] = -1
    return with_variables(labels, [*outputs, UNFINISHED], arrays)


def _read(path: Path, outputs: Sequence[str]) -> Piece | None:
    """None if the file has gone, or fails its checksums."""
    with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            members = {x.removesuffix(".npy"): archive.read(x) for x in archive.namelist()}
        arrays = {k: np.load(io.BytesIO(x), allow_pickle=False) for k, x in members.items()}
        if arrays["name"] == path.stem:
            own = {name: arrays[_member(name)] for name in outputs}
            return Piece(arrays["runs"], arrays["steps"], own, arrays["states"])
    return None


def _member(output: str) -> str:
    return f"output-{quote(output, safe='')}"


def _save_labels(path: Path, labels: xr.Dataset) -> None:
    files.save(path, labels.assign(dict.fromkeys(_STAND_INS, 0)), {})


def _published(folder: Path, labels: Path) -> xr.Dataset:
    """A result too large for memory: checked, and then read only as it is used."""
    data, _ = files.load(labels)
    variables = {}
    # Format 1 lists no checksum.
    for number, (name, dims, attrs, *checksum) in enumerate(json.loads(data.attrs.pop(_ARRAYS))):
        path = labels.with_suffix(f".{number}.npy")
        try:
            with path.open("rb") as file:
                if checksum and checksum != [files.checksum(file)]:
                    raise ValueError(f"{path.name} does not match its checksum.")
            array = np.load(path, "r", allow_pickle=False)
        except _DAMAGE as error:
            raise ValueError(f"{folder} is damaged: call race again to mend it. {error}") from error
        variables[name] = xr.Variable(
            dims, np.asarray(array if "problem" in dims else array[0]), attrs
        )
    return data.drop_vars(list(data.data_vars)).assign(variables)


def _labels(folder: Path) -> Path | None:
    return next(folder.glob("jaxrace-*.labels"), None)


def _races(folder: Path) -> set[str]:
    names = os.listdir(folder) if folder.is_dir() else []
    return {found[1] for name in names if (found := _NAME.match(name))}


def _manifest(folder: Path, race: str) -> dict[str, Any]:
    with contextlib.suppress(*_DAMAGE, AttributeError, TypeError):
        contents = json.loads((folder / f"jaxrace-{race}.json").read_bytes())
        if contents.pop("check") == _check(contents):
            return contents
    return {}


def _refuse_format_1(folder: Path) -> None:
    if not any(_manifest(folder, race).get("format") == 1 for race in _races(folder)):
        return
    if _labels(folder):
        raise ValueError(
            f"{folder} holds a finished result of jaxrace 0.1.0. It was left alone: open it with "
            "jaxrace.load, or choose another folder to race again."
        )
    raise ValueError(
        f"{folder} holds a checkpoint of jaxrace 0.1.0, which this release cannot resume. It was "
        "left alone: finish it with jaxrace 0.1.0 and save the result, or start again in another "
        "folder."
    )


def _check(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def _host() -> str:
    return hashlib.sha256(platform.node().encode()).hexdigest()[:8]
