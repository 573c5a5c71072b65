"""Properties that Caffe 1.0 lacks, and whose names its scripts are therefore free to use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class assignable_property(Generic[T]):
    """Computed at each read, until a script assigns a value of its own to the same name."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return self._getter(instance)
