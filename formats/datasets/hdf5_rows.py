"""Reads and writes ranges of rows in HDF5 datasets that share their first axis."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...files import StrPath, unreadable
from ...spelling import did_you_mean
from ..models import hdf5
from ..models.file_type import is_hdf5, wrong_kind
from ..outputs import refuse_foreign_file
from ..stamps import changed, stamp_of

if TYPE_CHECKING:
    import h5py

_EXPECTED = "an HDF5 file"
_ATTEMPTS = 4


@dataclass(frozen=True)
class Layout:
    rows: int
    row_shapes: tuple[tuple[int, ...], ...]
    row_bytes: int  # of all the datasets together
    chunk_rows: int  # rows per compressed chunk; reading one row decompresses all of them


class Table:
    """Some datasets of one file, which is open only during a read, so any process may use it.

    Reading fails once the file has changed. Merely opening it for writing changes its timestamp, so
    datasets of up to `checksum_bytes` get a checksum that shows whether their content changed.
    """

    def __init__(self, path: str, names: Sequence[str], checksum_bytes: int = 0) -> None:
        if not is_hdf5(path, _EXPECTED):
            raise wrong_kind(path, _EXPECTED, "it is a file of another kind")
        self.path, self._names = path, tuple(names)
        self._location = os.path.realpath(path)
        with hdf5.reading(path, _EXPECTED, whole=False) as file:
            self.layout = _describe(path, file, self._names)
            self._flush(file)
            self._stamp = stamp_of(path)
            self.size = self.layout.rows * self.layout.row_bytes
            self._checksum = self._checksum_of(file) if self.size <= checksum_bytes else None

    def read(self, runs: Sequence[range]) -> list[NDArray[Any]]:
        """Return the rows in `runs` from each dataset, in the file's own data type."""
        # A script may open or close the file during a read. The next read compares the checksum.
        for _ in range(1 if self._checksum is None else _ATTEMPTS):
            arrays = self._read_once(runs)
            if stamp_of(self._location) == self._stamp:
                return arrays
        raise self._changed()

    def _read_once(self, runs: Sequence[range]) -> list[NDArray[Any]]:
        if not os.path.exists(self._location):
            raise unreadable(self._location, FileNotFoundError())
        try:
            with hdf5.reading(self._location, _EXPECTED, whole=False) as file:
                self._flush(file)
                if (stamp := stamp_of(self._location)) != self._stamp and self._is_as_it_was(file):
                    self._stamp = stamp
                return [_read_runs(self.path, file[name], runs) for name in self._names]
        except CupressoError as error:
            if stamp_of(self._location) != self._stamp:
                raise self._changed() from error
            raise

    def _flush(self, file: h5py.File) -> None:
        """Flush this process's pending writes, so that they show in the file's stamp."""
        if file.mode != "r":
            for name in self._names:
                file[name].flush()

    def _changed(self) -> CupressoError:
        is_sure = self._checksum is not None
        return changed(self.path if is_sure else f"{self.path} was opened for writing, or")

    def _is_as_it_was(self, file: h5py.File) -> bool:
        return (
            self._checksum is not None
            and _describe(self.path, file, self._names) == self.layout
            and self._checksum_of(file) == self._checksum
        )

    def _checksum_of(self, file: h5py.File) -> int:
        checksum = 0
        for name in self._names:
            rows = _read_runs(self.path, file[name], [range(self.layout.rows)])
            checksum = zlib.crc32(rows.reshape(-1).view(np.uint8).data, checksum)
        return checksum


def start_rows(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Create a file of growable datasets. Only a file of the same kind may be replaced."""

    def is_own(path: StrPath) -> bool:
        with hdf5.reading(path, _EXPECTED, whole=False) as file:
            return set(file) == set(arrays) and all(
                file[name].maxshape[0] is None and file[name].ndim >= 4 for name in arrays
            )

    refuse_foreign_file(path, "an earlier output of this layer", is_own)
    with hdf5.writing(path) as file:
        for name, array in arrays.items():
            row = array.shape[1:]
            chunk = (max(1, (64 << 10) // max(1, array[:1].nbytes)), *(n or 1 for n in row))
            limits = (None, *(size or None for size in row))
            file.create_dataset(name, data=array, chunks=chunk, maxshape=limits)


def append_rows(path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    try:
        with hdf5.opened(path, "r+") as file:
            for name, array in arrays.items():
                if file[name].shape[1:] != array.shape[1:]:
                    raise CupressoError(
                        f"{path}: /{name} has rows of shape {file[name].shape[1:]}, so rows of "
                        f"shape {array.shape[1:]} cannot be added."
                    )
            for name, array in arrays.items():
                end = len(file[name])
                file[name].resize(end + len(array), axis=0)
                file[name][end:] = array
    except CupressoError:
        raise
    except hdf5.DAMAGE as error:
        raise CupressoError(
            f"{path}: cannot be added to ({error}). Has it been moved, or is it open?"
        ) from error


def _describe(path: str, file: h5py.File, names: tuple[str, ...]) -> Layout:
    for name in names:
        if name not in file or hdf5.is_group(file[name]):
            present = [link for link in hdf5.links(file) if not hdf5.is_group(file[link])]
            hint = did_you_mean(name, present) or f" It has: {', '.join(present[:8]) or 'none'}."
            raise CupressoError(f'{path}: there is no dataset "{name}".{hint}')
        if file[name].dtype.kind not in "fiub" or not file[name].shape:
            raise CupressoError(f"{path}: /{name} is not an array of numbers.")
    datasets = [file[name] for name in names]
    if len({len(dataset) for dataset in datasets}) > 1:
        shapes = ", ".join(f"{dataset.name} is {dataset.shape}" for dataset in datasets)
        raise CupressoError(f"{path}: the datasets must have equally many rows, but {shapes}.")
    return Layout(
        len(datasets[0]),
        tuple(dataset.shape[1:] for dataset in datasets),
        sum(_row_bytes(dataset) for dataset in datasets),
        (max(datasets, key=_row_bytes).chunks or (1,))[0],
    )


def _row_bytes(dataset: h5py.Dataset) -> int:
    return int(prod(dataset.shape[1:]) * dataset.dtype.itemsize)


def _read_runs(path: str, dataset: h5py.Dataset, runs: Sequence[range]) -> NDArray[Any]:
    rows = np.empty((sum(map(len, runs)), *dataset.shape[1:]), dataset.dtype)
    if not rows.size:
        return rows
    done = 0
    for run in runs:
        try:
            dataset.read_direct(rows[done : done + len(run)], np.s_[run.start : run.stop])
        except OSError as error:
            place = f"{path}: {dataset.name}, rows {run.start} to {run.stop - 1}"
            raise CupressoError(f"{place}: cannot be read: {error}.") from error
        done += len(run)
    return rows
