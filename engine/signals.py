"""Turns signals into requests that the solver takes up between iterations."""

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import FrameType


class Effect(Enum):
    STOP = "stop"
    SNAPSHOT = "snapshot"
    NONE = "none"


@dataclass
class Requests:
    stop: bool = False
    snapshot: bool = False


@contextmanager
def listening(requests: Requests, effects: Mapping[signal.Signals, Effect]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        requests.stop |= effects[signal.Signals(number)] is Effect.STOP
        requests.snapshot |= effects[signal.Signals(number)] is Effect.SNAPSHOT

    previous = {number: signal.signal(number, handle) for number in effects}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
