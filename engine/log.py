"""The log in glog's format, which Caffe's users parse, and a progress bar that stays below it."""

import contextlib
import logging
import os
import platform
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from ..errors import CupressoError

_LOGGER = logging.getLogger("cupresso")

# glog's levels 0 to 2. Its level 3 hides errors, but Caffe's are fatal and so still show there.
_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR)

_bars: list[Any] = []
_is_quiet = ContextVar("is_quiet", default=False)


class Progress(Protocol):
    def update(self, n: int, /) -> object: ...


class _NoProgress:
    def update(self, n: int, /) -> None:
        pass


class _GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        letter = "IWE"[bisect_right(_LEVELS[1:], record.levelno)] as bar:
        _bars.append(bar)
        try:
            yield bar
        finally:
            _bars.pop()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the engine's info messages, such as those of building a net, in this thread only."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


class _WarnOfFilesOnce(logging.Filter):
    """A solver reads one file for its training net and again for each test net."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("cupresso.protos"):
            return True
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


def get_logger(name: str) -> logging.Logger:
    """Return a logger that obeys `quiet`."""
    logger = logging.getLogger(name)
    logger.addFilter(lambda record: record.levelno >= logging.WARNING or not _is_quiet.get())
    return logger


def _add(handler: logging.Handler) -> None:
    handler.addFilter(_WarnOfFilesOnce())
    handler.setFormatter(_GlogFormatter())
    _LOGGER.addHandler(handler)
