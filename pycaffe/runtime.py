"""Caffe's process-wide settings: the device, the precision, the seed and the log."""

import logging
import threading
import time
import weakref
from dataclasses import dataclass
from functools import cache

from cupresso.backends.backend import Backend
from cupresso.backends.ir.precision import Precision
from cupresso.engine.execution.devices import open_backend
from cupresso.engine.log import set_min_level
from cupresso.engine.net.net import Net
from cupresso.layers.core.registry import layer_types
from cupresso.protos.foreign import user_classes

logger = logging.getLogger("cupresso.pycaffe")


@dataclass
class _Settings:
    uses_gpu: bool = False
    device: int = 0
    precision: Precision = Precision.FLOAT32
    seed: int | None = None  # for the next net


_shared = _Settings()
_own = threading.local()  # a thread's own mode and device; until it sets them, the latest set
_nets: weakref.WeakSet[Net] = weakref.WeakSet()


def set_mode_cpu() -> None:
    """Run nets on the CPU from their next pass on. This is the default."""
    _shared.uses_gpu = _own.uses_gpu = False


def set_mode_gpu() -> None:
    """Run nets on the GPU from their next pass on. With no usable GPU, log why and use the CPU."""
    _shared.uses_gpu = _own.uses_gpu = True


def set_device(device: int) -> None:
    """Choose the GPU that `set_mode_gpu` uses. `device` is its number, from 0."""
    _shared.device = _own.device = device


def set_precision(precision: str) -> None:
    """Choose the precision of the nets and solvers that are made from now on.

    A solver whose prototxt sets `precision` keeps that. Blobs are float32 arrays either way.

    Args:
        precision: "float32", or "bf16" to multiply in bfloat16 on hardware that can.

    Raises:
        CupressoError: The name is neither of those.
    """
    _shared.precision = Precision.named(precision, "set_precision")


def current_precision() -> Precision:
    return _shared.precision


def set_random_seed(seed: int) -> None:
    """Use `seed` for the fillers of future nets, and for the dropout of existing ones too."""
    seed = int(seed)  # NumPy's 32-bit integers would overflow below.
    _shared.seed = seed % 2**32
    for net in list(_nets):
        net.context.session.reseed(seed)
        net.backend.write(net.context.passes, 0)


def current_backend() -> Backend:
    if getattr(_own, "uses_gpu", _shared.uses_gpu):
        return _backend(getattr(_own, "device", _shared.device))
    return _backend(None)


def next_seed() -> int | None:
    """Return a seed for a new net or solver. The first gets `set_random_seed`'s own."""
    seed = _shared.seed
    if seed is not None:
        _shared.seed = (seed + 1) % 2**32
    return seed


def follow_seed(net: Net) -> None:
    _nets.add(net)


@cache
def _backend(gpu: int | None) -> Backend:
    backend = open_backend(gpu, asked_by="The mode")
    # Nets that stay on the CPU must find the back end that they have.
    return backend if gpu is None or backend.has_device_memory else _backend(None)


def layer_type_list() -> list[str]:
    """Return the names of all layer types, both built in and registered."""
    return sorted({*layer_types(), *user_classes})


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Set how much is logged.

    Args:
        level: 0 logs everything, 1 hides information, and 2 hides warnings too.
        stderr: It has no effect, since the log always goes to stderr.
    """
    set_min_level(level)


def log(message: str) -> None:
    """Write `message` to the log, as information."""
    logger.info("%s", message)


class Timer:
    """Measures the milliseconds between `start` and `stop`, including work on the device."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Start the timer, unless it is running."""
        if self._started is None:
            current_backend().synchronize()
            self._started = time.perf_counter()

    def stop(self) -> None:
        """Wait for the device, and stop the timer."""
        if self._started is not None:
            current_backend().synchronize()
            self._seconds, self._started = time.perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The elapsed milliseconds. Reading them stops the timer."""
        self.stop()
        return 1000 * self._seconds
