"""Stores a model's weights while no net holds them."""

import contextlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from ...formats.models.weights import StoredLayer

_MAX_IN_MEMORY = 1 << 20  # bytes


class Weights:
    """Keeps large weights in a temporary file, so that many trained models take little memory."""

    def __init__(self, layers: Iterable[StoredLayer]) -> None:
        self._layers = [StoredLayer(layer.name, layer.blobs) for layer in layers if layer.blobs]
        self._path: str | None = None
        size = sum(blob.data.nbytes for layer in self._layers for blob in layer.blobs.values())
        if size > _MAX_IN_MEMORY:
            descriptor, self._path = tempfile.mkstemp(prefix="cupresso-weights-")
            weakref.finalize(self, _remove, self._path, os.getpid())
            with open(descriptor, "wb") as file:
                pickle.dump(self._layers, file, protocol=5)  # which copies no array
            self._layers = []

    def __iter__(self) -> Iterator[StoredLayer]:
        if self._path is None:
            return iter(self._layers)
        with open(self._path, "rb") as file:
            layers: list[StoredLayer] = pickle.load(file)
        return iter(layers)

    def __reduce__(self) -> tuple[type["Weights"], tuple[list[StoredLayer]]]:
        """Pickle the values themselves, since a copy must outlive this object's file."""
        return Weights, (list(self),)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        with contextlib.suppress(OSError):
            os.remove(path)
