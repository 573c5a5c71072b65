"""Find the records in LMDB's data.mdb, which is a B+ tree of pages.

py-lmdb opens a database only once in a process. If we read through it, a script could not open
the database of its own net, as it can with Caffe. A damaged file raises ValueError or IndexError.
"""

import mmap
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.int64]

# For the formats of LMDB 0.9 and 1.0: the size of a page's header, and the bytes that follow it.
_SIGNATURES = {16: struct.pack("<II", 0xBEEFC0DE, 1), 24: struct.pack("<II", 0xBEEFC0DE, 3)}
# The fields of Meta, with padding for those that a reader does not need.
_META = struct.Struct("<24xI44x4xHH16xQQQQQ")
_BRANCH_PAGE, _LEAF_PAGE = 1, 2
_IN_OVERFLOW_PAGES, _HAS_DUPLICATES = 1, 4
_REVERSED_OR_INTEGER_KEYS = 2 | 8
_NODE_HEADER = 8


@dataclass(frozen=True)
class Meta:
    """The fields of a meta page. LMDB alternates between its two meta pages at each commit."""

    page_size: int
    flags: int
    depth: int
    overflow_pages: int
    records: int
    root: int
    last_page: int
    transaction: int


class Tree:
    """LMDB's B+ tree, read in blocks. A block is all the leaves below one branch page."""

    def __init__(self, content: mmap.mmap) -> None:
        self.content = content
        headers = [size for size, text in _SIGNATURES.items() if content[size : size + 8] == text]
        if not headers:
            raise ValueError("data.mdb does not begin as a 64-bit LMDB file does")
        self._header = headers[0]
        self._page_size = self._meta_at(0).page_size
        self.meta = max(map(self._meta_at, (0, self._page_size)), key=lambda x: x.transaction)
        self._bytes = np.frombuffer(content, np.uint8)
        self._words = np.frombuffer(content, "<u2", len(content) // 2)

    def meta_pages(self) -> bytes:
        """Return the part of the file that every commit changes."""
        size, second = self._header + _META.size, self._page_size
        return self.content[:size] + self.content[second : second + size]

    def blocks(self) -> list[int]:
        """Return the top page of each block, in key order."""
        pages = np.array([self.meta.root], np.uint64).astype(np.int64)
        for _ in range(min(self.meta.depth, 32) - 2):
            pages = self._children(pages)
        return list(map(int, pages))

    def spans(self, block: int) -> Offsets:
        """Return (key start, key stop, value start, value stop) for each record of a block."""
        pages = np.array([block], np.int64)
        nodes = self._nodes(self._children(pages) if self.meta.depth > 1 else pages, _LEAF_PAGE)
        low, high, flags, key_sizes = self._words_at(nodes, 4)
        if (flags & _HAS_DUPLICATES).any():
            raise ValueError("a key has several values, which is not supported")
        keys = nodes + _NODE_HEADER
        values = keys + key_sizes
        if self._header == 24:  # LMDB 1.0 pads a key to an even length.
            values += key_sizes % 2
        is_large = flags & _IN_OVERFLOW_PAGES != 0
        first_pages = self._bytes[values[is_large, None] + np.arange(8)].view("<i8")[:, 0]
        values[is_large] = first_pages * self._page_size + self._header
        spans = np.stack([keys, keys + key_sizes, values, values + (low | high << 16)], axis=1)
        if spans.min() < 0 or spans.max() > len(self.content):
            raise ValueError("a record lies outside data.mdb")
        return spans

    def keys(self, spans: Offsets) -> list[bytes]:
        content = self.content
        return [content[start:stop] for start, stop in spans[:, :2].tolist()]

    def values(self, spans: Offsets) -> list[bytes]:
        content, bounds = self.content, zip(*spans[:, 2:].T.tolist(), strict=True)
        return [content[start:stop] for start, stop in bounds]

    def page_in(self, spans: Offsets) -> None:
        """Page the values into memory. Unlike `values`, this releases the GIL."""
        starts, stops = spans[:, 2:3], spans[:, 3:]
        steps = np.arange(0, (stops - starts).max(initial=0) + mmap.PAGESIZE, mmap.PAGESIZE)
        self._bytes.take(np.minimum(starts + steps, stops - 1))

    def sort_key(self, key: bytes) -> bytes:
        return key[::-1] if self.meta.flags & _REVERSED_OR_INTEGER_KEYS else key

    def _meta_at(self, offset: int) -> Meta:
        if offset + self._header + _META.size > len(self.content):
            raise ValueError("data.mdb ends within its first pages")
        return Meta(*_META.unpack_from(self.content, offset + self._header))

    def _children(self, pages: Offsets) -> Offsets:
        low, middle, high = self._words_at(self._nodes(pages, _BRANCH_PAGE), 3)
        children: Offsets = low | middle << 16 | high << 32
        if len(set(children.tolist())) < len(children):
            raise ValueError("a page is damaged")
        return children

    def _nodes(self, pages: Offsets, kind: int) -> Offsets:
        """Return the offsets of the entries of these pages, in order."""
        starts = pages * self._page_size
        tables = starts + self._header
        flags, table_ends = self._words_at(tables - 6, 2)
        origins = tables if self._header == 24 else starts
        counts = (origins + table_ends - tables) // 2
        if ((flags & 0xF != kind) | (counts < 1) | (2 * counts > self._page_size)).any():
            raise ValueError("a page is damaged")
        slots = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        (offsets,) = self._words_at(np.repeat(tables, counts) + 2 * slots, 1)
        nodes: Offsets = np.repeat(origins, counts) + offsets
        return nodes

    def _words_at(self, offsets: Offsets, count: int) -> Offsets:
        """Return `count` consecutive 16-bit words at each offset, as (count, offsets)."""
        places = offsets // 2 + np.arange(count)[:, None]
        words: Offsets = self._words.take(places).astype(np.int64)
        return words
