"""Open HDF5 files safely. h5py is imported at first use, since it is slow to load."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...files import StrPath
from ..atomic import atomic_path
from ..sparse_file import SparseFile
from .blobs import MAX_COUNT
from .file_type import damaged

if TYPE_CHECKING:
    import h5py

# h5py reports a damaged or oddly arranged file as any of these.
DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError, OverflowError)
# gzip reaches about 1000. A file can also declare any amount of data that it does not hold.
_MAX_COMPRESSION = 2000
# Each map holds a file descriptor, so only the largest arrays get one.
_MIN_MAPPED = 32 << 20
# We prefer no lock, but libhdf5 reopens an already open file only with the same options.
_WAYS_TO_OPEN: tuple[dict[str, bool], ...] = (
    {"locking": False},
    {},
    {"locking": True},
    {"swmr": True},
)


@contextlib.contextmanager
def opened(path: StrPath, mode: str) -> Iterator[h5py.File]:
    """Open an existing file, which the user's script may also have open at any time."""
    import h5py
    from h5py._objects import phil

    # Holding h5py's lock makes the script wait for this read, where it would otherwise fail.
    with phil:
        for options in _WAYS_TO_OPEN:
            try:
                file = h5py.File(path, mode, **options)
                break
            except OSError as error:
                is_open = "flag values" in str(error) or "SWMR" in str(error)
                if not is_open or options is _WAYS_TO_OPEN[-1]:
                    raise
        with file:
            yield file


StreamedArray = tuple[tuple[int, ...], Iterable[NDArray[np.float32]]]
"""A shape, and the values in contiguous, little-endian chunks."""


@contextlib.contextmanager
def reading(path: StrPath, expected: str, whole: bool = True) -> Iterator[h5py.File]:
    """Open a file for reading, refusing links to other files. Errors are reported as damage.

    If `whole` is set, each dataset must be small enough for a blob.
    """
    try:
        with opened(path, "r") as file:
            _refuse_outside_data(path, file, whole)
            yield file
    except CupressoError:
        raise
    except DAMAGE as error:
        raise damaged(path, expected) from error


@contextlib.contextmanager
def writing(path: StrPath, arrays: Mapping[str, StreamedArray] = {}) -> Iterator[h5py.File]:
    """Create a file atomically at the end of the block, adding `arrays` to it by name."""
    import h5py

    # libhdf5 cannot recover from a full disk, nor write to a pipe, so it works in memory. For
    # `arrays` it only sets room aside, and they go from their source straight to the disk.
    image, reserved = SparseFile(), {}
    with h5py.File(image, "w") as file:
        yield file
        for name, (shape, chunks) in arrays.items():
            if not shape:  # h5py sets no room aside for a scalar.
                file[name] = next(iter(chunks)).reshape(())
                continue
            settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            dataset = file.create_dataset(name, shape, "<f4", dcpl=settings, fill_time="never")
            if dataset.size:
                reserved[dataset.id.get_offset()] = chunks
    with atomic_path(path) as temporary, temporary.open("wb") as output:
        position = 0
        for offset in sorted(reserved):
            output.writelines(image.parts(position, offset))
            position = offset + sum(output.write(chunk.data) for chunk in reserved[offset])
        output.writelines(image.parts(position, image.size))


def links(group: h5py.Group) -> list[str]:
    """Return the paths of everything below `group`, without following any links."""
    found: list[str] = []
    group.visit_links(found.append)
    return found


def is_group(item: object) -> bool:
    import h5py

    return isinstance(item, h5py.Group)


def read_floats(dataset: h5py.Dataset) -> NDArray[np.float32]:
    if dataset.dtype.kind not in "fiu" or dataset.shape is None:
        raise TypeError(f"{dataset.name} is not an array of numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(dataset[()], np.float32)


def map_floats(dataset: h5py.Dataset) -> NDArray[np.float32]:
    """Like `read_floats`, but a large plain array is a view of the file, which must not change."""
    if dataset.dtype == np.float32 and dataset.nbytes >= _MIN_MAPPED:
        offset = dataset.id.get_offset()  # None unless it is stored in one piece
        if offset is not None and dataset.id.get_storage_size() == dataset.nbytes:
            with contextlib.suppress(OSError):  # Some file systems cannot map.
                return np.memmap(dataset.file.filename, np.float32, "r", offset, dataset.shape)
    return read_floats(dataset)


def write_string(group: h5py.Group, name: str, text: bytes) -> None:
    """Store a fixed-length C string. Caffe aborts on h5py's usual variable-length ones."""
    import h5py

    string_type = h5py.h5t.C_S1.copy()
    string_type.set_size(len(text) + 1)
    group.create_dataset(name, (), h5py.Datatype(string_type))[()] = np.bytes_(text)


def _refuse_outside_data(path: StrPath, file: h5py.File, whole: bool) -> None:
    import h5py

    def refusal(name: str) -> CupressoError:
        return CupressoError(
            f"{path}: /{name} refers to another file, which is not allowed. "
            "Save the arrays in the file itself."
        )

    names, room = links(file), _MAX_COMPRESSION * os.path.getsize(path)
    # All links come first: opening an object may follow a soft link to an external one.
    for name in names:
        if isinstance(file.get(name, getlink=True), h5py.ExternalLink):
            raise refusal(name)
    for name in names:
        if isinstance(item := file[name], h5py.Dataset):
            if item.external or item.is_virtual:
                raise refusal(name)
            room -= (item.size or 0) * item.dtype.itemsize
            if whole and ((item.size or 0) > MAX_COUNT or room < 0):
                raise CupressoError(f"{path}: /{name} has the impossible shape {item.shape}.")
