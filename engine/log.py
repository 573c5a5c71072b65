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
from types import SimpleNamespace
from typing import Any, Protocol

from ..errors import CupressoError

_LOGGER = logging.getLogger("cupresso")

# glog's levels 0 to 2. Its level 3 hides errors, but Caffe's are fatal and so still show there.
_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR)

_bars: list[Any] = []
_is_quiet = ContextVar("is_quiet", default=False)


class Progress(Protocol):
    def update(self, n: int, /) -> object: ...


class _GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        letter = "IWE"[bisect_right(_LEVELS[1:], record.levelno)]
        when = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        microseconds = int(record.created % 1 * 1e6)
        # Parsers pick values by field position, so the prefix must be exactly four fields.
        source = f"{record.filename.replace(' ', '_')}:{record.lineno}"
        prefix = f"{letter}{when}.{microseconds:06d} {threading.get_native_id():5d} {source}]"
        return f"{prefix} {super().format(record)}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        # A closed pipe, as after `| head`, is no reason to lose a training run.
        with contextlib.suppress(OSError):
            if _bars:
                _bars[-1].write(line, file=sys.stderr)
            else:
                sys.stderr.write(line + "\n")
            sys.stderr.flush()


def log_to_stderr() -> None:
    """Print the log on stderr, from GLOG_minloglevel up. Calling it again changes nothing."""
    if any(isinstance(handler, _StderrHandler) for handler in _LOGGER.handlers):
        return
    _add(_StderrHandler())
    level = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112
    set_min_level(int(level) if level.isdecimal() else 0)


def log_to_folder(folder: str, program: str) -> None:
    """Copy the log to a file named as glog names it, and link `<program>.INFO` to that file."""
    user = os.environ.get("USERNAME" if os.name == "nt" else "USER", "invalid-user")
    stamp = time.strftime("%Y%m%d-%H%M%S")
    path = Path(folder, f"{program}.{platform.node()}.{user}.log.INFO.{stamp}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _add(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
    except OSError as error:
        raise CupressoError(f"{folder}: cannot write a log there: {error.strerror}.") from error
    with contextlib.suppress(OSError):  # Not every file system has symbolic links.
        link = path.with_name(f"{program}.INFO")
        link.unlink(missing_ok=True)
        link.symlink_to(path.name)


def set_min_level(level: int) -> None:
    """Set glog's level: 0 shows everything, 1 warnings and errors, and 2 or more only errors."""
    _LOGGER.setLevel(_LEVELS[min(max(level, 0), len(_LEVELS) - 1)])


def silence() -> None:
    """Permanently disable all logging except errors."""
    logging.disable(logging.WARNING)


@contextlib.contextmanager
def progress_bar(total: int, initial: int = 0, unit: str = "it") -> Iterator[Progress]:
    """Show a progress bar with the time left, but only if stderr is a terminal."""
    if not sys.stderr.isatty() or logging.root.manager.disable:
        yield SimpleNamespace(update=lambda n: None)
        return
    from tqdm import tqdm

    with tqdm(
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        dynamic_ncols=True,
    ) as bar:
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


def get_logger(name: str) -> logging.Logger:
    """Return a logger that obeys `quiet`."""
    logger = logging.getLogger(name)
    logger.addFilter(lambda record: record.levelno >= logging.WARNING or not _is_quiet.get())
    return logger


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


def _add(handler: logging.Handler) -> None:
    handler.addFilter(_WarnOfFilesOnce())
    handler.setFormatter(_GlogFormatter())
    _LOGGER.addHandler(handler)
