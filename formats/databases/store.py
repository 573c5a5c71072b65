"""What LMDB and LevelDB have in common: records of bytes, in the order of their keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ...errors import CupressoError

Record = tuple[bytes, bytes]
Commit = Callable[[list[Record]], None]


class Index(ABC):
    """Reaches a range of a database's records by number, counted from the start of the range."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, numbers: Sequence[int]) -> list[bytes]: ...

    @abstractmethod
    def values(self, numbers: Sequence[int]) -> list[bytes]: ...


class Database(ABC):
    """Open for reading, and not empty. It keeps no position, so any thread may read it."""

    fingerprint: bytes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: bytes | None, count: int) -> tuple[list[bytes], bytes]:
        """`count` values from the key `start` on, wrapping around, and the key after them."""

    @abstractmethod
    def index(self, start: int, stop: int | None) -> Index:
        """The records from number `start` up to `stop`, as far as there are any."""

    @abstractmethod
    def close(self) -> None: ...


def record_name(path: str, key: bytes) -> str:
    """What an error calls a record. A key may hold any bytes, so those are escaped."""
    return f'{path}, key "{repr(key[:200])[2:-1]}"'


def empty(path: str) -> CupressoError:
    return CupressoError(f"{path}: the database holds no records. Create it again.")
