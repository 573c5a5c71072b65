"""Puts each buffer, table and scratch of the cpu back end between pages that must not be touched.

A buffer can lie flush against only one of them, so `side` is "start" or "end". A kernel that steps
over that edge kills the process.
"""

import ctypes
import mmap
from dataclasses import replace
from functools import cache, partial

import numpy as np

from cupresso.backends.cpu import CpuBackend
from cupresso.backends.cpu.runtime import linking, thread_pool
from cupresso.backends.plan import Plan

_PAGE = mmap.PAGESIZE


@cache
def _mprotect():
    """Load it at first use, so that Windows can still import this module."""
    function = ctypes.CDLL(None).mprotect
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def guarded(size, side):
    inside = -(-size // _PAGE) * _PAGE
    block = np.frombuffer(mmap.mmap(-1, inside + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, _PAGE + inside):
        assert _mprotect()(block.ctypes.data + start, _PAGE, 0) == 0
    start = _PAGE + (inside - size) * (side == "end")
    return block[start : start + size]


def install(side, set_attribute):
    def bind_apart(plan, held, placement, results, bind=Plan._bind):
        binding, backend = bind(plan, held, placement, results), plan.backend
        if not isinstance(backend, CpuBackend):
            return binding
        memory = dict(binding.memory)
        for buffer in placement.offsets:
            memory[buffer] = guarded(backend.size_of(buffer), side).view(backend.dtype(buffer))
            buffer.memory = None if binding.sizes else memory[buffer]
        return replace(binding, offsets={}, memory=memory)

    def guarded_table(table, table_array=linking.table_array):
        array = table_array(table)
        copy = guarded(array.nbytes, side).view(array.dtype)
        copy[:] = array.ravel()
        return copy

    def link_singly(backend, ops, binding, link=CpuBackend.link):
        """On one thread, so that each launch can have just the scratch that it has asked for."""
        backend.threads = 1
        runs = [link(backend, [op], binding) for op in ops]
        return lambda: [run() for run in runs]

    def run_with_exact_scratch(pool, address, count, scratch):
        state, memory = thread_pool._State(1), guarded(4 * scratch, side)
        state.words[[thread_pool._SCRATCH, thread_pool._SCRATCH_SIZE]] = memory.ctypes.data, scratch
        pool._main_loop(state.address, count, address)

    set_attribute(Plan, "_bind", bind_apart)
    set_attribute(CpuBackend, "allocate", staticmethod(partial(guarded, side=side)))
    set_attribute(linking, "table_array", guarded_table)
    set_attribute(CpuBackend, "link", link_singly)
    set_attribute(thread_pool.ThreadPool, "run_alone", run_with_exact_scratch)
