"""The processes of a data-parallel training. Each has the whole net, and a batch of its own."""

from typing import TypeVar

from ...backends.backend import Backend
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ..signals import Requests

T = TypeVar("T")


class RankFailed(CupressoError):
    """Another rank could not finish its passes, so there are no gradients to sum."""


class ProcessGroup:
    """A group of one process. In a larger group, all ranks must call each method together."""

    rank = local_rank = 0  # among all ranks, and among those on this machine
    size = 1

    def connect(self, backend: Backend) -> None:
        """Prepare to communicate. Call this before the first all-reduce."""

    def all_reduce(self, backend: Backend, tensor: Tensor) -> None:
        """Sum a whole buffer over all ranks, in place."""

    def broadcast(self, value: T) -> T:
        return value

    def gather(self, value: T) -> list[T]:
        """Return the list of every rank's value, on all ranks."""
        return [value]

    def any_failed(self, has_failed: bool) -> bool:
        """Return whether any rank failed in this iteration. Each asks once, after its passes."""
        return self.sync_signals(Requests(stop=has_failed)).stop

    def sync_signals(self, requests: Requests) -> Requests:
        """Return the requests that any rank has received."""
        return Requests(requests.stop, requests.snapshot)
