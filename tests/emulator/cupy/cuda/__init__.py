from .._arrays import MemoryPointer, alloc_pinned_memory
from .._streams import Device, Event, Graph, Stream, get_elapsed_time
from . import driver, nvrtc, runtime

__all__ = [
    "Device",
    "Event",
    "Graph",
    "MemoryPointer",
    "Stream",
    "alloc_pinned_memory",
    "driver",
    "get_elapsed_time",
    "nvrtc",
    "runtime",
]
