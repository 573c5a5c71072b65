"""The state that layers share: their session, and the context of their net."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...backends.backend import Backend
from ...backends.ir.precision import Precision
from ...backends.ir.tensor import DType, Tensor
from .error_flag import ErrorFlag
from .fillers import Generator

if TYPE_CHECKING:
    from .python_blob import NamedBlob


class Session:
    """The back end, precision, seed and error flag of a solver and its nets, or of one net."""

    def __init__(
        self,
        backend: Backend,
        seed: int | None = None,
        rank: int = 0,
        precision: Precision = Precision.FLOAT32,
    ) -> None:
        self.backend, self._rank = backend, rank
        self.precision = precision  # as it was asked for, before the first pass
        self.error_flag = ErrorFlag(backend)
        self.seed_tensor = Tensor.dense((), DType.INT, persistent=True)
        self.reseed(secrets.randbits(32) if seed is None else seed)
        self.generator = Generator(self.seed)  # for fillers
        self._rng_streams = 0

    def reseed(self, seed: int) -> None:
        self.seed = seed % 2**32
        own = self.seed + self._rank * 0x9E3779B9  # Ranks share their weights, but not their masks.
        self.backend.write(self.seed_tensor, (own + 2**31) % 2**32 - 2**31)

    def move_to(self, backend: Backend) -> None:
        """Switch to another back end. Each buffer moves when it is next used."""
        self.backend = self.error_flag.backend = backend

    def new_rng_stream(self) -> int:
        """Return a new ID for a stream of random numbers, unique within the session."""
        self._rng_streams += 1
        return self._rng_streams


@dataclass(frozen=True)
class Shard:
    """A rank's part of the data: of every `count` consecutive batches, it takes number `rank`."""

    rank: int = 0
    count: int = 1

    def number(self, taken: int) -> int:
        """Return the global index of this rank's next batch, after it has taken `taken`."""
        return taken * self.count + self.rank


@dataclass(frozen=True)
class Context:
    """One net's shared state. `passes` counts its forward passes, and keys its random numbers."""

    session: Session
    shard: Shard = field(default_factory=Shard)
    passes: Tensor = field(default_factory=lambda: Tensor.dense((), DType.INT, persistent=True))
    blobs: dict[str, NamedBlob] = field(default_factory=dict)  # by the names of the tops
    warnings: set[str] = field(default_factory=set)  # those given so far
    # For each top of a data layer that reads files, its `name_past_record`.
    record_namers: dict[str, Callable[[int, int], str]] = field(default_factory=dict)
