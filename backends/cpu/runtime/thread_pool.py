"""The thread pool, which runs a whole list of launches without coming back to Python.

Each thread starts on its own range of a launch's tasks, so that it gets the same images as in the
previous layer, and then steals from the others. The caller works too, and waits for tasks rather
than threads, so a worker that is asleep or descheduled delays nothing.

The workers serve one caller at a time, in the order of arrival. The other callers do not wait: each
runs its launches alone until its turn comes. No result depends on which thread runs a task.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..codegen.kernel import Arguments, Kernel, round_up
from ..codegen.llvm_ir import Bit, Function, Index, Int, Pointer, Variable
from ..machine import Machine
from .compiler import Compiler
from .memory import aligned_zeros

# The shared state, in 64-bit words. Each contended word has 128 bytes to avoid false sharing.
_THREADS, _YIELD, _SCRATCH, _SCRATCH_SIZE, _JOB = range(5)
_LINE = 16
_EPOCH, _ACTIVE, _STOP, _JOBS_RUN = range(_LINE, _LINE + 4)
_DONE, _LEFT = 2 * _LINE, 3 * _LINE
JOB_WORDS = 3  # code, block of arguments, number of tasks

# About 2 ms: long enough to bridge the Python between two steps.
_IDLE_ROUNDS = 2000

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class MainLoop(Kernel):
    """The caller's loop. It runs the `task` jobs listed at `scratch`, until it is told to stop."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        state, jobs = code.block, Pointer(code, code.scratch.name, "i64")
        jobs_run = Variable(code.integer(0))
        with (
            _subnormals_flushed(code, machine),
            code.loop(0, code.task) as number,
            code.when(_load_acquire(state + _STOP).equals(0)),
        ):
            job = jobs + number * JOB_WORDS
            tasks, threads = job[2], state[_THREADS]
            with code.when(tasks.equals(1)):
                _call(state, job, 0, 0)
            with code.when(tasks > 1):
                state[_JOB] = job
                _store_release(state + _DONE, 0)
                with code.loop(0, threads) as thread:
                    own_tasks = _range_end(tasks, thread, threads) - tasks * thread // threads
                    _store_release(state + _LEFT + thread * _LINE, own_tasks)
                _store_release(state + _EPOCH, _load_acquire(state + _EPOCH) + 1)
                _work(state, code.integer(0))
                with code.repeat() as again:
                    again.value = ~_spin_wait(state, _DONE, tasks, True, machine)
            jobs_run.value = number + 1
        state[_JOBS_RUN] = jobs_run.value
        _store_release(state + _ACTIVE, 0)


@dataclass(frozen=True)
class WorkerLoop(Kernel):
    """The loop of worker number `task`. It returns after it has been idle for a while."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        state = code.block
        seen, idle = Variable(code.integer(-1)), Variable(code.integer(0))
        with _subnormals_flushed(code, machine), code.repeat() as again:
            with code.when(_spin_wait(state, _EPOCH, seen.value, False, machine)):
                seen.value = _load_acquire(state + _EPOCH)
                _work(state, code.task)
                idle.value = code.integer(0)
            idle.value = (idle.value + 1) * (1 - _load_acquire(state + _ACTIVE))
            again.value = idle.value < _IDLE_ROUNDS


def _work(state: Pointer, thread: Int) -> None:
    code, threads = state.code, state[_THREADS]
    finished = Variable(code.integer(0))
    with code.loop(thread, thread + threads) as turn, code.repeat() as again:
        owner = turn % threads
        counter = state + _LEFT + owner * _LINE
        left = _load_acquire(counter)
        again.value = left > 0
        with code.when(left > 0), code.when(_compare_exchange(counter, left, left - 1)):
            # The job cannot change while a claimed task is unreported, so only now is it read.
            job = state[_JOB].as_pointer("i64")
            _call(state, job, _range_end(job[2], owner, threads) - left, thread)
            finished.value += 1
    with code.when(finished.value > 0):
        code.assign(f"atomicrmw add {(state + _DONE).typed}, {finished.value.typed} release")


def _range_end(tasks: Int, thread: Int, threads: Int) -> Int:
    return tasks * (thread + 1) // threads


def _call(state: Pointer, job: Pointer, task: Index, thread: Index) -> None:
    scratch = state[_SCRATCH].as_pointer() + state[_SCRATCH_SIZE] * thread
    state.code.call(job[0].as_pointer(), job[1].as_pointer(), task, scratch)


def _spin_wait(state: Pointer, word: int, value: Int, equal: bool, machine: Machine) -> Bit:
    """Spin until a word equals `value`, or differs from it. On failure, yield the core."""
    code = state.code
    tries, arrived = Variable(code.integer(0)), Variable(Bit(code, "false"))
    with code.repeat() as again:
        same = _load_acquire(state + word).equals(value)
        arrived.value = same if equal else ~same
        tries.value += 1
        again.value = ~arrived.value & (tries.value < 64)
        if machine.is_x86:
            code.module.declare("void @llvm.x86.sse2.pause()")
            code.emit("call void @llvm.x86.sse2.pause()")
    with code.when(~arrived.value):
        code.assign(f"call i32 {state[_YIELD].as_pointer()}()")
    return arrived.value


def _load_acquire(word: Pointer) -> Int:
    return Int(word.code, word.code.assign(f"load atomic i64, {word.typed} acquire, align 8"))


def _store_release(word: Pointer, value: Index) -> None:
    word.code.emit(f"store atomic i64 {value}, {word.typed} release, align 8")


def _compare_exchange(word: Pointer, old: Int, new: Int) -> Bit:
    outcome = word.code.assign(f"cmpxchg {word.typed}, {old.typed}, {new.typed} acq_rel acquire")
    return Bit(word.code, word.code.assign(f"extractvalue {{i64, i1}} {outcome}, 1"))


@contextmanager
def _subnormals_flushed(code: Function, machine: Machine) -> Iterator[None]:
    """Flush subnormals to zero. They are slow on x86, and decaying weights reach them."""
    if not machine.is_x86:
        yield
        return
    for name in ("stmxcsr", "ldmxcsr"):
        code.module.declare(f"void @llvm.x86.sse.{name}(ptr)")
    saved, changed = code.stack("i32"), code.stack("i32")
    code.emit(f"call void @llvm.x86.sse.stmxcsr({saved.typed})")
    changed.store(saved.load(1).binary("or", 0x8040))
    code.emit(f"call void @llvm.x86.sse.ldmxcsr({changed.typed})")
    yield
    code.emit(f"call void @llvm.x86.sse.ldmxcsr({saved.typed})")


class _State:
    """The state that the threads of one run share, and the scratch memory of each."""

    def __init__(self, threads: int) -> None:
        self.words = aligned_zeros(8 * (_LEFT + threads * _LINE)).view(np.int64)
        self.words[[_THREADS, _YIELD]] = threads, _yield_address()
        self.address = self.words.ctypes.data
        self.reserved = 0  # floats of scratch for each thread
        self._threads = threads

    def reserve(self, scratch: int) -> None:
        if scratch > self.words[_SCRATCH_SIZE]:
            size = self.reserved = round_up(scratch, 1024)
            self._scratch = aligned_zeros(4 * size * self._threads)
            self.words[[_SCRATCH, _SCRATCH_SIZE]] = self._scratch.ctypes.data, size


class ThreadPool:
    """Workers are Python threads that spin in generated code without the GIL, and then sleep."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._threads = threads
        self._main_loop = _Entry(compiler.address(MainLoop()))
        self._worker_loop = _Entry(compiler.address(WorkerLoop()))
        self._reset()
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def run(self, jobs: NDArray[np.int64], scratch: int) -> None:
        """Run the jobs, which are rows of JOB_WORDS, with `scratch` floats for each thread."""
        with self._queued() as own:
            if not own.words[_STOP]:
                own.reserve(scratch)
                self._main_loop(own.address, len(jobs), jobs.ctypes.data)
                jobs = jobs[own.words[_JOBS_RUN] :]
            if len(jobs):
                self._run_with_workers(jobs, scratch)

    def run_alone(self, address: int, count: int, scratch: int) -> None:
        """Run `count` jobs at `address` on the calling thread, with next to no overhead."""
        try:
            own = self._alone.pop()
        except IndexError:
            own = _State(1)
        if scratch > own.reserved:
            own.reserve(scratch)
        self._main_loop(own.address, count, address)
        self._alone.append(own)

    @contextmanager
    def _queued(self) -> Iterator[_State]:
        """Queue up, and yield a state for running alone. It says stop at the head of the queue."""
        with self._queue_lock:
            own = self._spare.pop() if self._spare else _State(1)
            own.words[_STOP] = 0
        try:
            with self._queue_lock:
                self._queue.append(own)
                self._queue[0].words[_STOP] = 1
            yield own
        finally:
            with self._queue_lock:
                if own in self._queue:  # An interrupt may have come first.
                    self._queue.remove(own)
                self._spare.append(own)
                if self._queue:
                    self._queue[0].words[_STOP] = 1

    def _run_with_workers(self, jobs: NDArray[np.int64], scratch: int) -> None:
        with self._lock:
            self._shared.reserve(scratch)
            while len(self._workers) < self._threads - 1:
                number = len(self._workers) + 1
                self._workers.append(
                    threading.Thread(target=self._serve, args=[number], daemon=True)
                )
                self._workers[-1].start()
            self._shared.words[_ACTIVE] = 1  # MainLoop clears it.
            if not self._wake_up.is_set():
                self._wake_up.set()
            self._main_loop(self._shared.address, len(jobs), jobs.ctypes.data)

    def _reset(self) -> None:
        self._lock, self._queue_lock = threading.Lock(), threading.Lock()
        self._queue: list[_State] = []
        self._spare: list[_State] = []
        self._alone: list[_State] = []
        self._workers: list[threading.Thread] = []
        self._wake_up = threading.Event()
        self._closed = False
        self._shared = _State(self._threads)

    def _serve(self, number: int) -> None:
        while not self._closed:
            self._worker_loop(self._shared.address, number, None)
            # A run may have begun while this thread waited for the GIL.
            self._wake_up.clear()
            if not self._closed and not self._shared.words[_ACTIVE]:
                self._wake_up.wait()

    def _close(self) -> None:
        """Join the workers, which must leave the generated code before Python unloads it."""
        with self._lock:
            self._closed, self._shared.words[_ACTIVE] = True, 0
            self._wake_up.set()
            for worker in self._workers:
                worker.join()


@cache
def pool_for(compiler: Compiler, threads: int) -> ThreadPool:
    return ThreadPool(compiler, threads)


def _yield_address() -> int:
    if os.name == "nt":
        function = ctypes.CDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
