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
    """This is a team of one. In a larger one, all ranks must call each method at the same point."""

    rank = local_rank = 0  # among all, and among those on this machine
    size = 1

    def connect(self, backend: Backend) -> None:
        """Before the first sum."""

    def all_reduce(self, backend: Backend, tensor: Tensor) -> None:
        """Adds up a whole buffer, in place."""

    def broadcast(self, value: T) -> T:
        return value

    def gather(self, value: T) -> list[T]:
        """By rank. All ranks get the list."""
        return [value]

    def any_failed(self, has_failed: bool) -> bool:
        """Whether any rank has failed in this iteration's passes. Each asks once, after its own."""
        return self.sync_signals(Requests(stop=has_failed)).stop

    def sync_signals(self, requests: Requests) -> Requests:
        """What any rank has been asked to do."""
        return Requests(requests.stop, requests.snapshot)
