"""What LMDB and LevelDB have in common: records of bytes, in the order of their keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ..errors import CupressoError

Record = tuple[bytes, bytes]
Commit = Callable[[list[Record]], None]


class Database(ABC):
    """Open for reading, and not empty. It keeps no position, so any thread may read it."""

    fingerprint: bytes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: bytes | None, count: int) -> tuple[list[bytes], bytes]:
        """`count` values from the key `start` on, wrapping around, and the key after them."""

    @abstractmethod
    def close(self) -> None: ...


def empty(path: str) -> CupressoError:
    return CupressoError(f"{path}: the database holds no records. Create it again.")
