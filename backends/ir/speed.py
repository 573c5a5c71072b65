"""What keeps the planning of a net with thousands of layers quick."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """As in functools, whose version takes a lock in Python 3.11 and is three times slower."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function, self._name = function, function.__name__
            self.__doc__ = function.__doc__

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self._name] = self._function(instance)
            return value


__all__ = ["cached_property", "without_collections"]

_MANY = 100_000  # new objects


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the cycle collector. Planning makes millions of objects that last, and no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
            # This makes them old at once, where the collector would visit each of them twice.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
