"""The state of the emulated machine, which tests may set and read."""

import os
import threading
from dataclasses import dataclass, field

ALL_ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)


class Fault(AssertionError):
    """A mistake in a kernel or in its host code. No handler of CUDA's own errors catches it."""


def _architectures():
    if os.environ.get("CUPRESSO_TEST_ARCHITECTURES") == "all":
        return ALL_ARCHITECTURES
    return ALL_ARCHITECTURES[0], ALL_ARCHITECTURES[-1]


@dataclass
class Machine:
    checked: bool = os.environ.get("CUPRESSO_TEST_UNCHECKED") != "1"
    architectures: tuple = _architectures()  # those that NVRTC compiles each kernel for
    devices: int = 2
    capacity: int = 2**32  # bytes
    allocated: int = 0
    sources: list = field(default_factory=list)  # of each module that was compiled
    kernel_launches: int = 0  # outside graphs
    graph_launches: int = 0
    allocations: int = 0
    waits: int = 0


class _Current(threading.local):
    """As in CUDA, each thread starts on device 0 and the default stream."""

    def __init__(self):
        self.devices = [0]
        self.streams = []


machine = Machine()
current = _Current()


def current_stream():
    # The default stream is not ordered with a non-blocking one, so any use of it is a race.
    if not current.streams:
        raise Fault("work on the default stream")
    return current.streams[-1]


def expect_device(device, what):
    if device != current.devices[-1]:
        raise Fault(f"{what} of device {device} used while device {current.devices[-1]} is current")


def forbid_under_capture(what):
    if current.streams and current.streams[-1]._captured is not None:
        raise Fault(f"{what} under capture")
