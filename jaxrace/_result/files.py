"""Result files: netCDF-4 and then a checksum, written whole or not at all."""

import contextlib
import io
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result.landscape import Landscape
from jaxrace._result.names import Cost
from jaxrace._result.schema import FORMAT_ATTRIBUTE, FORMAT_VERSION, storable_attrs

PathLike = str | os.PathLike[str]

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LANDSCAPES = "jaxrace_landscapes"
_COSTS = "jaxrace_costs"
_STUDY = "jaxrace_study"
_LANDSCAPE_DIMS = {"x": "x", "y": "y", "loss": ("y", "x"), "minima": ("minimum", "coordinate")}
# HDF5 handles strings one at a time, so longer text variables are stored as codes into a list.
_MOST_STRINGS = 10_000
# A file ends with this mark and the CRC-32 of all before it. HDF5 ignores what follows
# its own data, and may crash or hang on damage, so the bytes are checked before it sees them.
_MARK = b"\njaxrace result crc32 "
_CHECKSUM_BYTES = 8
_CHUNK_BYTES = 1 << 20

Costs = Mapping[tuple[int, int], Cost]  # by the positions of a problem and a configuration


class Contents(NamedTuple):
    """What a file holds."""

    kind: str  # "race", "tuning", "comparison" or "suite"
    parts: list[xr.Dataset]
    names: list[str]  # of a suite's problems
    landscapes: dict[int, Landscape]


def save(path: PathLike, data: xr.Dataset, landscapes: Mapping[int, Landscape]) -> None:
    """Write a result, with the landscapes of its problems by position."""
    _write(path, _with_landscapes(data, landscapes))


def _with_landscapes(
    root: xr.Dataset, landscapes: Mapping[int, Landscape]
) -> dict[str | None, xr.Dataset]:
    groups: dict[str | None, xr.Dataset] = {
        None: _encoded(root, **{_LANDSCAPES: json.dumps(list(landscapes))})
    }
    for problem, landscape in landscapes.items():
        arrays = {
            name: (_LANDSCAPE_DIMS[name], np.asarray(array))
            for name, array in landscape._asdict().items()
        }
        groups[_group(problem)] = xr.Dataset(arrays)
    return groups


def with_costs(data: xr.Dataset, costs: Costs) -> xr.Dataset:
    """In a file, measured costs are an attribute."""
    rows = [[*key, *cost] for key, cost in costs.items()]
    return data.assign_attrs({_COSTS: json.dumps(rows)}) if rows else data


def take_costs(data: xr.Dataset) -> Costs:
    """Undo `with_costs`, in place."""
    return {(row[0], row[1]): Cost(*row[2:]) for row in json.loads(data.attrs.pop(_COSTS, "[]"))}


def read(path: PathLike) -> Contents:
    """Read into memory what `save` or `save_study` wrote."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        _check(path, file)
        with _damage_reported(path):
            data = _decoded(file)
            problems = json.loads(data.attrs.pop(_LANDSCAPES, "[]"))
            groups = {problem: _read(file, _group(problem)) for problem in problems}
            landscapes = {
                problem: Landscape(*(group[name].values for name in Landscape._fields))
                for problem, group in groups.items()
            }
            if _STUDY in data.attrs:
                study = json.loads(data.attrs[_STUDY])
                parts = [_decoded(file, str(number)) for number in range(study["parts"])]
                return Contents(study["kind"], parts, study["names"], landscapes)
    has_labels = {"diverged_at", "entry"} <= set(data.variables) and "entries" in data.attrs
    if not (has_labels and len(data.data_vars) > 1):
        raise ValueError(f"{path} is damaged: parts that every jaxrace result has are missing.")
    return Contents("race", [data], [], landscapes)


def load(path: PathLike) -> tuple[xr.Dataset, dict[int, Landscape]]:
    """The Dataset and the landscapes in a file that `save` wrote."""
    contents = read(path)
    return contents.parts[0], contents.landscapes


def save_study(
    path: PathLike,
    kind: str,
    parts: Sequence[xr.Dataset],
    names: Sequence[str] = (),
    landscapes: Mapping[int, Landscape] | None = None,
) -> None:
    """Write the Datasets of a tuning, a comparison or a suite, each as a numbered group."""
    contents = json.dumps({"kind": kind, "parts": len(parts), "names": list(names)})
    root = _with_landscapes(xr.Dataset(attrs={_STUDY: contents}), landscapes or {})
    _write(path, {**root, **{str(i): _encoded(part) for i, part in enumerate(parts)}})


def destination(path: PathLike, example: str = "race.nc") -> Path:
    """The file that `path` stands for. Raises OSError if none can be written there."""
    # Resolving writes through a symbolic link, where renaming would replace the link.
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / example}.")
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    return path


def write_atomically(path: PathLike, contents: bytes) -> None:
    """Put a new file in the place of `path` once all of it is on disk."""
    path = destination(path)
    # tempfile's files are private to their owner; `open` follows the umask.
    temporary = path.with_name(f".jaxrace-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror or error}; left unchanged", str(path)
        ) from error
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def checksum(file: BinaryIO, size: int | None = None) -> str:
    """The CRC-32 of a file, or of its first `size` bytes, read a little at a time."""
    size = file.seek(0, os.SEEK_END) if size is None else size
    file.seek(0)
    crc = 0
    for start in range(0, size, _CHUNK_BYTES):
        crc = zlib.crc32(file.read(min(_CHUNK_BYTES, size - start)), crc)
    return f"{crc:08x}"


def _write(path: PathLike, groups: Mapping[str | None, xr.Dataset]) -> None:
    import h5netcdf

    # HDF5 crashes the process if a write fails under it, as on a full disk, so it writes to memory.
    # Older releases of xarray would write netCDF-3 there if `to_netcdf` were asked.
    image = io.BytesIO()
    with h5netcdf.File(image, "w") as file:
        for group, data in groups.items():
            data.dump_to_store(xr.backends.H5NetCDFStore(file, group, mode="w"))
    image.seek(0, os.SEEK_END)
    image.write(_MARK)
    image.write(checksum(image).encode())
    write_atomically(path, image.getvalue())


def _migrated(attrs: Mapping[Any, object]) -> dict[str, Any]:
    """The one migration: format 2 added only optional parts, so format 1 needs a new number."""
    kept = {name: value for name, value in attrs.items() if name != "coordinates"}
    return storable_attrs({**kept, FORMAT_ATTRIBUTE: FORMAT_VERSION})


def _encoded(data: xr.Dataset, **attrs: str) -> xr.Dataset:
    return _convert(data, _escape, _pack).assign_attrs(_migrated({**data.attrs, **attrs}))


def _decoded(file: BinaryIO, group: str | None = None) -> xr.Dataset:
    stored = _read(file, group)
    return _convert(stored, unquote, _unpack).assign_attrs(_migrated(stored.attrs))


def _sync_folder(folder: Path) -> None:
    # Makes the rename durable. Windows and some network file systems cannot.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _group(problem: int) -> str:
    return f"{_LANDSCAPES}/{problem}"


def _escape(name: str) -> str:
    # HDF5 reads "/" and "." as paths, and netCDF lists coordinates between spaces.
    return quote(name, safe="").replace(".", "%2E")


def _convert(
    data: xr.Dataset, rename: Callable[[str], str], recode: Callable[[xr.Variable], xr.Variable]
) -> xr.Dataset:
    def convert(variables: Mapping[Any, xr.Variable]) -> dict[str, xr.Variable]:
        converted = {}
        for name, variable in variables.items():
            dims = [rename(str(dim)) for dim in variable.dims]
            renamed = xr.Variable(dims, variable.values, variable.attrs, fastpath=True)
            converted[rename(name)] = recode(renamed)
        return converted

    return xr.Dataset(convert(data.data_vars.variables), convert(data.coords.variables))


def _pack(variable: xr.Variable) -> xr.Variable:
    if variable.dtype != object:
        return variable
    if variable.size <= _MOST_STRINGS:  # Older xarray cannot write objects under pandas 3.
        return xr.Variable(variable.dims, variable.values.astype(str), variable.attrs)
    codes, labels = pd.factorize(variable.values)
    return xr.Variable(variable.dims, codes.astype(np.int32), {"labels": json.dumps(list(labels))})


def _unpack(variable: xr.Variable) -> xr.Variable:
    if "labels" in variable.attrs:
        text = np.array(json.loads(variable.attrs["labels"]), object)[variable.values]
    elif variable.dtype.kind in "UT":
        text = variable.values.astype(object)
    else:
        return variable
    return xr.Variable(variable.dims, text, fastpath=True)


def _read(file: BinaryIO, group: str | None = None) -> xr.Dataset:
    file.seek(0)
    return xr.load_dataset(file, engine="h5netcdf", group=group, decode_timedelta=False)


def _check(path: Path, file: BinaryIO) -> None:
    import h5py

    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_MARK) - _CHECKSUM_BYTES))
    is_marked, stored = file.read(len(_MARK)) == _MARK, file.read()
    if is_marked and checksum(file, file.tell() - len(stored)).encode() != stored:
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    file.seek(0)
    if not _HDF5_SIGNATURE.startswith(file.read(len(_HDF5_SIGNATURE))):
        raise _foreign(path)
    # The file may be a damaged one that lost its mark, so read no more than this number yet.
    with _damage_reported(path), h5py.File(file, "r") as opened:
        version = np.squeeze(opened.attrs.get(FORMAT_ATTRIBUTE))[()]
    _check_version(path, version)
    if version != 1 and not is_marked:
        raise ValueError(
            f"{path} is truncated or damaged, or another program rewrote it: it does not end with "
            "its checksum. xarray.open_dataset may still read it, unchecked."
        )


@contextlib.contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, LookupError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is truncated or damaged, and cannot be read: {error}") from error


def _foreign(path: Path) -> ValueError:
    return ValueError(f"{path} is not a jaxrace result: it was not written by `Result.save`.")


def _check_version(path: Path, version: object) -> None:
    if not isinstance(version, int | np.integer):
        raise _foreign(path)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} was written by a newer jaxrace, in format {version}; this release reads "
            f"formats up to {FORMAT_VERSION}. Upgrade jaxrace to open it."
        )
