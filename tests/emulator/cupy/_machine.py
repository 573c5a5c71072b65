"""The state of the emulated machine, which tests may set and read."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

ALL_ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
_DRIVER_BYTES = 2**16  # that a graph or a module needs outside the pool


class Fault(AssertionError):
    """A mistake in a kernel or in its host code. No handler of CUDA's own errors catches it."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        names = {2: "cudaErrorMemoryAllocation", 46: "cudaErrorDevicesUnavailable: busy"}
        super().__init__(names[status])
        self.status = status


def _milliseconds(run):
    return 1e-3 + 1e-6 * run.blocks * run.threads


def _architectures():
    chosen = os.environ.get("CUPRESSO_TEST_ARCHITECTURES", "120")
    return ALL_ARCHITECTURES if chosen == "all" else tuple(map(int, chosen.split()))


@dataclass
class Machine:
    checked: bool = os.environ.get("CUPRESSO_TEST_UNCHECKED") != "1"
    architectures: tuple = _architectures()  # those that NVRTC compiles each kernel for
    devices: int = 2
    opened: set = field(default_factory=set)  # the devices on which this process has a context
    busy: set = field(default_factory=set)  # those that another process holds exclusively
    capability: tuple = (8, 0)  # the first with cp.async, TF32 and bf16
    driver_version: int = 13000  # the newest CUDA that it runs
    nvrtc_major: int = 13
    milliseconds: Callable = _milliseconds  # that a launch takes by the clock that events read
    capacity: int = 2**32  # bytes
    allocated: int = 0  # by live arrays
    reserved: int = 0  # by the pool, whether in use or not
    sources: list = field(default_factory=list)  # of each module that was compiled
    kernel_launches: int = 0  # outside graphs
    graph_launches: int = 0
    uploads: int = 0
    allocations: int = 0
    waits: int = 0
    bank_conflicts: int | None = None  # They are counted once a test sets this, if `checked`.

    @property
    def free(self):
        return self.capacity - self.reserved


class _Current(threading.local):
    """As in CUDA, each thread starts on device 0 and the default stream, with no context."""

    def __init__(self):
        self.device = 0
        self.has_context = False
        self.earlier_devices = []
        self.streams = []


machine = Machine()
current = _Current()


def set_device(device):
    """Like cudaSetDevice, this opens a context on the device, which costs hundreds of MB."""
    if not 0 <= device < machine.devices:
        raise Fault(f"there is no device {device}")
    if device in machine.busy:
        raise CUDARuntimeError(46)
    machine.opened.add(device)
    current.device, current.has_context = device, True


def need_driver_memory():
    """The driver knows nothing of the pool, and cannot take back its free blocks."""
    if machine.free < _DRIVER_BYTES:
        raise CUDARuntimeError(2)


def current_stream():
    # The default stream is not ordered with a non-blocking one, so any use of it is a race.
    if not current.streams:
        raise Fault("work on the default stream")
    return current.streams[-1]


def expect_device(device, what):
    if device != current.device:
        raise Fault(f"{what} of device {device} used while device {current.device} is current")


def forbid_under_capture(what):
    if current.streams and current.streams[-1]._captured is not None:
        raise Fault(f"{what} under capture")
