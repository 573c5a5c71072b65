"""Puts each buffer, table and scratch of the cpu back end between pages that must not be touched.

A buffer can lie flush against only one of them, so `side` is "start" or "end". A kernel that steps
over that edge kills the process.
"""

import ctypes
import mmap
from functools import partial

import numpy as np

from cupresso.backends.cpu import CpuBackend
from cupresso.backends.cpu.codegen.kernel import Launch
from cupresso.backends.cpu.runtime import thread_pool
from cupresso.backends.plan import Plan

_PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(size, side):
    inside = -(-size // _PAGE) * _PAGE
    block = np.frombuffer(mmap.mmap(-1, inside + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, _PAGE + inside):
        assert _protect(block.ctypes.data + start, _PAGE, 0) == 0
    start = _PAGE + (inside - size) * (side == "end")
    return block[start : start + size]


def install(side, set_attribute):
    bind, jobs = Plan._bind, CpuBackend._jobs

    def bind_apart(plan, ops, placement):
        bind(plan, ops, placement)
        backend = plan._backend
        for buffer in placement.offsets if isinstance(backend, CpuBackend) else ():
            buffer.memory = guarded(backend.size_of(buffer), side).view(backend.dtype(buffer))

    def jobs_with_guarded_tables(backend, op):
        for name, value in op.arguments.items() if isinstance(op, Launch) else ():
            if isinstance(value, np.ndarray) and value.flags.writeable:
                table = guarded(value.nbytes, side).view(value.dtype)
                table[:], table.flags.writeable = value.ravel(), False
                op.arguments[name] = table
        return jobs(backend, op)

    def prepare_singly(backend, ops, prepare=CpuBackend.prepare):
        """On one thread, so that each launch can have just the scratch that it has asked for."""
        backend.threads = 1
        runs = [prepare(backend, [op]) for op in ops]
        return lambda: [run() for run in runs]

    def run_with_exact_scratch(pool, table, scratch, run=thread_pool.ThreadPool.run):
        pool._scratch = guarded(4 * scratch, side)
        pool._state[[thread_pool._SCRATCH, thread_pool._SCRATCH_SIZE]] = (
            pool._scratch.ctypes.data,
            scratch,
        )
        run(pool, table, scratch)
        pool._state[thread_pool._SCRATCH_SIZE] = 0

    set_attribute(Plan, "_bind", bind_apart)
    set_attribute(CpuBackend, "allocate", staticmethod(partial(guarded, side=side)))
    set_attribute(CpuBackend, "_jobs", jobs_with_guarded_tables)
    set_attribute(CpuBackend, "prepare", prepare_singly)
    set_attribute(thread_pool.ThreadPool, "run", run_with_exact_scratch)
