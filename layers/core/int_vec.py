"""The type of `blob.shape` in Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSequence
from typing import Any, SupportsIndex, overload


class IntVec(MutableSequence[int], tuple[int, ...]):
    """A tuple that can also be edited, as Caffe's IntVec can. An edit does not reshape the blob.

    Scripts written for Caffe do `shape = blob.shape; shape[0] = 1; top.reshape(*shape)`. Others
    compare a shape with a tuple, format it with `%`, or use it as a key.
    """

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self._sizes = list(tuple.__iter__(self))

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> IntVec: ...

    def __getitem__(self, index: SupportsIndex | slice) -> int | IntVec:
        return IntVec(self._sizes[index]) if isinstance(index, slice) else self._sizes[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._sizes[index] = value

    def __delitem__(self, index: int | slice) -> None:
        del self._sizes[index]

    def insert(self, index: int, value: int) -> None:
        self._sizes.insert(index, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and self._sizes == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(tuple(self._sizes))

    def __add__(self, other: Iterable[Any]) -> IntVec:
        return IntVec([*self, *other]) if isinstance(other, tuple) else NotImplemented

    __iadd__ = __add__

    def __radd__(self, other: Iterable[Any]) -> IntVec:
        return IntVec([*other, *self]) if isinstance(other, tuple) else NotImplemented

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        """Copies and pickles are plain tuples, which load without Cupresso."""
        return tuple, (self._sizes,)

    def __repr__(self) -> str:
        return repr(tuple(self._sizes))
