"""NumPy arrays that stand for tensors, and stay live while those change.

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
from ...backends.ir.tensor import Buffer, Tensor

Array = NDArray[np.float32]


class _HostArray:
    """Host memory that knows whether NumPy still holds a view of it."""

    def __init__(self) -> None:
        self._store: Array = np.zeros(0, np.float32)
        self._window: Callable[[], Array | None] = lambda: None  # what all views are based on
        self.is_exposed = False  # Python may have changed the store

    @property
    def is_held(self) -> bool:
        return self._window() is not None

    def _view(self, shape: Shape) -> Array:
        window = self._window()
        if window is None:
            # NumPy bases a view on the last array before a base of another type.
            window = np.frombuffer(self._store.data, np.float32)
            self._window = weakref.ref(window)
        self.is_exposed = True
        return window[: prod(shape)].reshape(shape)


class SyncedMemory(_HostArray):
    """The data or the diff of a blob between layers. The executor says when it reads or writes it.

    A name can refer to several tensors in turn, as in-place layers overwrite it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Buffer, int] = {}  # those that hold the contents, and how many elements
        self._behind: tuple[Backend, Tensor] | None = None  # set while the store lacks them

    def array(self, shape: Shape) -> Array:
        self._catch_up()
        self._part(shape)
        return self._view(shape)

    def copy(self, shape: Shape) -> Array:
        self._catch_up()
        return self._part(shape).copy()

    def send(self, backend: Backend, tensor: Tensor) -> None:
        """Call this before `tensor` is read, so that it holds the contents."""
        if self.is_exposed:
            self._copies, self.is_exposed = {}, self.is_held
        if self._copies.get(tensor.buffer) == tensor.size:
            return
        self._catch_up()
        if self._store.size:
            backend.write(tensor, self._part(tensor.shape))
        self._copies[tensor.buffer] = tensor.size

    def written(self, backend: Backend, tensor: Tensor) -> None:
        """Call this after `tensor` has been given new contents."""
        self._copies, self._behind = {tensor.buffer: tensor.size}, (backend, tensor)
        self.is_exposed = self._window() is not None
        if self.is_exposed:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._behind is not None:
            backend, tensor = self._behind
            backend.read(tensor, self._part(tensor.shape))
            self._behind = None

    def _part(self, shape: Shape) -> Array:
        """Return a view of the store, growing it if needed. Older views then stop being live."""
        size, old = prod(shape), self._store
        if size > old.size:
            self._store = np.zeros(size, np.float32)
            self._store[: old.size] = old
            self._window = lambda: None
        return self._store[:size].reshape(shape)


class ParameterMemory(_HostArray):
    """The data or the diff of a parameter. On a CPU the array is the tensor's very memory.

    While a script may write to it, it is a guest of the tensor's buffer, and so hears of each use.
    """

    def __init__(self, backend: Backend, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor
        memory = backend.memory(tensor.buffer)
        self._adopted: Any = memory if isinstance(memory, np.ndarray) else None
        if self._adopted is None:
            self._store = np.zeros(tensor.size, np.float32)
        else:
            self._store = memory[tensor.offset : tensor.offset + tensor.size]
        self._version = -1  # of the buffer, when the store last had its contents

    def array(self, shape: Shape) -> Array:
        if not self.is_exposed:
            buffer = self._tensor.buffer
            buffer.before_use()
            self.after_change()
            if self._is_adopted:
                buffer.will_change(self._tensor.bounds)
            buffer.add_guest(self)
        return self._view(shape)

    def move(self, tensor: Tensor) -> None:
        """Stand for `tensor`, which has the same contents, from now on."""
        self._tensor.buffer.remove_guest(self)
        self._tensor, self._version = tensor, -1
        if self.is_exposed:
            tensor.buffer.add_guest(self)

    def before_use(self) -> None:
        tensor, self.is_exposed = self._tensor, self.is_held
        if not self.is_exposed:
            tensor.buffer.remove_guest(self)
        if self._is_adopted:
            tensor.buffer.will_change(tensor.bounds)
        else:
            tensor.buffer.home.write(tensor, self._store.reshape(tensor.shape))

    def after_change(self) -> None:
        tensor = self._tensor
        if not self._is_adopted and self._version != tensor.buffer.version:
            with tensor.buffer.without_guests():
                tensor.buffer.home.read(tensor, self._store.reshape(tensor.shape))
            self._version = tensor.buffer.version

    @property
    def _is_adopted(self) -> bool:
        return self._adopted is self._tensor.buffer.memory
