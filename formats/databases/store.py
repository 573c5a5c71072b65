"""What LMDB and LevelDB have in common: records of bytes, in the order of their keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ...errors import CupressoError

Record = tuple[bytes, bytes]
Commit = Callable[[list[Record]], None]


class Index(ABC):
    """Random access to a range of a database's records, numbered from the range's start."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, numbers: Sequence[int]) -> list[bytes]: ...

    @abstractmethod
    def values(self, numbers: Sequence[int]) -> list[bytes]: ...


class Database(ABC):
    """A non-empty database, open for reading. It has no cursor, so any thread may read it."""

    fingerprint: bytes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: bytes | None, count: int) -> tuple[list[bytes], bytes]:
        """Return `count` values from the key `start` on, wrapping around, and the next key."""

    @abstractmethod
    def index(self, start: int, stop: int | None) -> Index:
        """Return an index of the records from number `start` up to `stop` or the end."""

    @abstractmethod
    def close(self) -> None: ...


def record_name(path: str, key: bytes) -> str:
    """Name a record for an error message, escaping the bytes of its key."""
    return f'{path}, key "{repr(key[:200])[2:-1]}"'


def empty(path: str) -> CupressoError:
    return CupressoError(f"{path}: the database holds no records. Create it again.")
