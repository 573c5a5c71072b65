"""What LMDB and LevelDB have in common: records of bytes, in the order of their keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ..errors import CupressoError
from .key_index import KeyIndex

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
    def index(self, start: int, stop: int | None) -> KeyIndex:
        """The keys of the records from number `start` up to `stop`, as far as there are any."""

    @abstractmethod
    def fetch(self, keys: Sequence[bytes]) -> list[bytes]:
        """The value of each key from an `index`."""

    @abstractmethod
    def close(self) -> None: ...


def all_found(values: list[bytes | None], path: str) -> list[bytes]:
    found = [value for value in values if value is not None]
    if len(found) < len(values):
        raise CupressoError(
            f"{path}: a record is missing. The database is damaged, or has changed."
        )
    return found


def empty(path: str) -> CupressoError:
    return CupressoError(f"{path}: the database holds no records. Create it again.")
