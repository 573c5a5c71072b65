"""A NumPy array that stands for tensors, and stays live while they change.

A tensor may lie on a GPU, or channels-last, or be one of several that a name refers to in turn.
Nothing is copied until Python asks for the array. From then on it is kept in step for as long as
NumPy holds a view of it, and once after, since it may have been written just before.
"""

import weakref
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.backend import Backend
from ...backends.ir.expr import Shape
from ...backends.ir.tensor import Tensor

Array = NDArray[np.float32]


class SyncedMemory:
    def __init__(self) -> None:
        self._store: Array = np.zeros(0, np.float32)
        self._window: Callable[[], Array | None] = lambda: None  # what all views are based on
        self._copies: list[Tensor] = []  # the tensors that hold the contents
        self._behind: Backend | None = None  # set while the store lacks them
        self._is_exposed = False  # Python may have changed the store
        self._adopted: tuple[Any, int] | None = None  # the memory and offset that the store is

    @property
    def _is_held(self) -> bool:
        return self._window() is not None

    def adopt(self, backend: Backend, tensor: Tensor) -> None:
        """Starts as a row-major `tensor`: as its very memory, if that is the host's."""
        self.written(backend, tensor)
        memory = backend.memory(tensor.buffer)
        if isinstance(memory, np.ndarray):
            self._store = memory[tensor.offset : tensor.offset + tensor.size]
            self._adopted, self._behind = (memory, tensor.offset), None

    def array(self, shape: Shape) -> Array:
        self._catch_up()
        part = self._part(shape)
        window = self._window()
        if window is None:
            # NumPy bases a view on the last array before a base of another type.
            window = np.frombuffer(self._store.data, np.float32)
            self._window = weakref.ref(window)
        self._is_exposed = True
        return window[: part.size].reshape(shape)

    def send(self, backend: Backend, tensor: Tensor) -> None:
        """Call this before `tensor` is read, so that it holds the contents."""
        if self._is_exposed:
            self._copies, self._is_exposed = [], self._is_held
        if tensor in self._copies:
            return
        self._catch_up()
        if self._store.size and not self._is_store(tensor):
            backend.write(tensor, self._part(tensor.shape))
        self._copies = [*self._copies[-3:], tensor]

    def written(self, backend: Backend, tensor: Tensor) -> None:
        """Call this after `tensor` has been given new contents."""
        self._copies, self._is_exposed = [tensor], self._is_held
        self._behind = None if self._is_store(tensor) else backend
        if self._is_exposed:
            self._catch_up()

    def copied(self, tensor: Tensor) -> None:
        """Call this after `tensor` has been given the contents that were just sent."""
        if tensor not in self._copies:
            self._copies.append(tensor)

    def _catch_up(self) -> None:
        if self._behind is not None:
            tensor = self._copies[0]
            self._behind.read(tensor, self._part(tensor.shape))
            self._behind = None

    def _part(self, shape: Shape) -> Array:
        """The store only grows. Views of one that it has outgrown stay valid, but are not live."""
        size, old = prod(shape), self._store
        if size > old.size:
            self._store = np.zeros(size, np.float32)
            self._store[: old.size] = old
            self._window, self._adopted = (lambda: None), None
        return self._store[:size].reshape(shape)

    def _is_store(self, tensor: Tensor) -> bool:
        adopted = self._adopted
        return bool(adopted and adopted[0] is tensor.buffer.memory and adopted[1] == tensor.offset)
