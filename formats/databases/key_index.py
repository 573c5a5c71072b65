"""Finds a database's records by number, through a list of their keys."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence

from .store import Index


class KeyIndex(Index):
    """Stores the keys end to end in one buffer, which saves about 50 bytes a key over a list."""

    def __init__(self, keys: Iterable[bytes], fetch: Callable[[list[bytes]], list[bytes]]) -> None:
        self._fetch = fetch
        self._text = bytearray()
        self._bounds = array("Q", [0])
        remaining = iter(keys)
        while some := list(itertools.islice(remaining, 4096)):
            self._bounds.extend(itertools.accumulate(map(len, some), initial=self._bounds.pop()))
            self._text += b"".join(some)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def keys(self, numbers: Sequence[int]) -> list[bytes]:
        text, bounds = self._text, self._bounds
        return [bytes(text[bounds[number] : bounds[number + 1]]) for number in numbers]

    def values(self, numbers: Sequence[int]) -> list[bytes]:
        return self._fetch(self.keys(numbers))
