"""A file in memory that holds only the pages that have been touched."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_PAGE = 4096


class SparseFile(io.RawIOBase):
    def __init__(self) -> None:
        self._pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))
        self._position = self.size = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, buffer: Any) -> int:
        for stored, given in self._pair_with_pages(buffer):
            stored[:] = given
        self.size = max(self.size, self._position)
        return memoryview(buffer).nbytes

    def readinto(self, buffer: Any) -> int:
        """Fill all of `buffer`, with zeros where nothing has been written."""
        for stored, given in self._pair_with_pages(buffer):
            given[:] = stored
        return memoryview(buffer).nbytes

    def parts(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield the contents from `start` to `stop`, as a view of each page."""
        while start < stop:
            number, offset = divmod(start, _PAGE)
            part = memoryview(self._pages[number])[offset : offset + stop - start]
            start += len(part)
            yield part

    def _pair_with_pages(self, buffer: Any) -> Iterator[tuple[memoryview, memoryview]]:
        rest = memoryview(buffer).cast("B")
        for part in self.parts(self._position, self._position + len(rest)):
            yield part, rest[: len(part)]
            rest = rest[len(part) :]
            self._position += len(part)
