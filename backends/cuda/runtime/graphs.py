"""Kernel launches, recorded once as a CUDA graph and then replayed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple


class Call(NamedTuple):
    """A kernel launch in the form that CuPy takes. The arguments keep their memory alive."""

    function: Any
    grid: tuple[int]
    block: tuple[int]
    arguments: tuple[Any, ...]


class Work:
    """Launches that run in order. A graph holds raw addresses, so this keeps their memory alive.

    The stream and its device must be current when it is made. Nothing may be compiled or allocated
    under capture, which is why it takes finished calls.

    Attributes:
        joined: Longer graphs that end with these launches, by what comes before them. None stands
            for something that has come only once.
    """

    def __init__(self, calls: Sequence[Call], stream: Any, is_eager: bool = False) -> None:
        self.calls, self.graph = calls, None if is_eager else _capture(calls, stream)
        self.joined: dict[Hashable, Any] = {}

    def launch(self, stream: Any) -> None:
        if self.graph is None:
            with stream:
                _enqueue(self.calls)
        else:
            self.graph.launch(stream=stream)


def _capture(calls: Sequence[Call], stream: Any) -> Any:
    stream.begin_capture()
    try:
        _enqueue(calls)
    finally:
        # End the capture even after an error, or the stream would record all later work.
        graph = stream.end_capture()
    return graph


def _enqueue(calls: Sequence[Call]) -> None:
    for call in calls:
        call.function(call.grid, call.block, call.arguments)
