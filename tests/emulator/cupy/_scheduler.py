"""The Python side of scheduler.cpp."""

import ctypes
from functools import cache, cached_property

import numpy as np

from ._compilers import build_scheduler
from ._machine import Fault, machine


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_size_t),
        ("bytes", ctypes.c_size_t),
        ("writable", ctypes.c_int),
        ("shared", ctypes.c_int),
        ("cell_bytes", ctypes.c_int),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("regions", ctypes.POINTER(_Region)),
        ("region_count", ctypes.c_int),
        ("checked", ctypes.c_int),
        ("blocks", ctypes.c_uint),
        ("threads", ctypes.c_uint),
        ("counts_conflicts", ctypes.c_int),
        ("conflicts", ctypes.c_uint64),
    )


class Module:
    """A compiled kernel, loaded."""

    def __init__(self, name, source, path, checked):
        self.name = name
        self.source = source
        self.checked = checked
        library = ctypes.CDLL(path)
        self.entry = ctypes.cast(library.emulator_entry, ctypes.c_void_p)
        bounds = (ctypes.c_size_t * 2)()
        library.emulator_shared_memory(bounds)
        self.shared = bounds[0], bounds[1] - bounds[0]  # the start, and the bytes


class Run:
    """A launch with its arguments frozen. Calling it runs the kernel."""

    def __init__(self, module, blocks, threads):
        self.name = module.name
        self.source = module.source
        self.allocations = []  # weak references, for a graph to check
        self._module = module
        self.blocks = blocks
        self.threads = threads
        self._values = []
        self._arrays = []

    def add_scalar(self, value):
        self._values.append(np.array(value))

    def add_array(self, array, writable):
        self._values.append(np.array(array.ctypes.data, np.uintp))
        self._arrays.append((array, writable))

    def __call__(self):
        message = ctypes.create_string_buffer(256)
        capacity = ctypes.c_size_t(len(message))
        self._launch.counts_conflicts = machine.bank_conflicts is not None
        _library().emulator_launch(ctypes.byref(self._launch), message, capacity)
        if machine.bank_conflicts is not None:
            machine.bank_conflicts += self._launch.conflicts
        if message.value:
            raise Fault(f"{self.name}: {message.value.decode()}")

    @cached_property
    def _launch(self):
        addresses = [value.ctypes.data for value in self._values]
        cell_bytes = 2 if any(array.itemsize == 2 for array, _ in self._arrays) else 4
        regions = [_Region(*self._module.shared, True, True, cell_bytes), *self._regions()]
        return _Launch(
            self._module.entry,
            (ctypes.c_void_p * len(addresses))(*addresses),
            (_Region * len(regions))(*regions),
            len(regions),
            self._module.checked,
            self.blocks,
            self.threads,
        )

    def _regions(self):
        """Arguments that overlap become one region, so that races between them show."""
        regions = []
        for array, writable in sorted(self._arrays, key=lambda entry: entry[0].ctypes.data):
            start = array.ctypes.data
            if regions and start < regions[-1].start + regions[-1].bytes:
                last = regions[-1]
                last.bytes = max(last.bytes, start + array.nbytes - last.start)
                last.writable |= writable
            else:
                regions.append(_Region(start, array.nbytes, writable, False, array.itemsize))
        return regions


@cache
def _library():
    return ctypes.CDLL(build_scheduler())
