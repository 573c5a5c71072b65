from .._arrays import MemoryPointer, alloc_pinned_memory
from .._streams import Device, Event, Graph, Stream
from . import runtime

__all__ = ["Device", "Event", "Graph", "MemoryPointer", "Stream", "alloc_pinned_memory", "runtime"]
