"""The thread pool, which runs a whole list of launches without coming back to Python.

Each thread starts on its own share of a launch's tasks, so that it meets the images that it had in
the previous layer, and then takes what the others have left. The caller works too, and waits for
tasks rather than threads, so a helper that is asleep or has lost its core holds nothing up.

The helpers serve one caller at a time, in the order of arrival. The other callers do not wait: each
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

# The shared state, in 64-bit words. What threads contend for has 128 bytes to itself.
_THREADS, _YIELD, _SCRATCH, _SCRATCH_SIZE, _JOB = range(5)
_LINE = 16
_EPOCH, _ACTIVE, _STOP, _JOBS_RUN = range(_LINE, _LINE + 4)
_DONE, _LEFT = 2 * _LINE, 3 * _LINE
JOB_WORDS = 3  # code, block of arguments, number of tasks

# About 2 ms: long enough to bridge the Python between two steps.
_IDLE_ROUNDS = 2000

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class Lead(Kernel):
    """Runs `task` jobs, listed at `scratch`, in order, until it is told to stop."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        state, jobs = code.block, Pointer(code, code.scratch.name, "i64")
        jobs_run = Variable(code.integer(0))
        with (
            _subnormals_flushed(code, machine),
            code.loop(0, code.task) as number,
            code.when(_observe(state + _STOP).equals(0)),
        ):
            job = jobs + number * JOB_WORDS
            tasks, threads = job[2], state[_THREADS]
            with code.when(tasks.equals(1)):
                _call(state, job, 0, 0)
            with code.when(tasks > 1):
                state[_JOB] = job
                _publish(state + _DONE, 0)
                with code.loop(0, threads) as thread:
                    share = _share_end(tasks, thread, threads) - tasks * thread // threads
                    _publish(state + _LEFT + thread * _LINE, share)
                _publish(state + _EPOCH, _observe(state + _EPOCH) + 1)
                _work(state, code.integer(0))
                with code.repeat() as again:
                    again.value = ~_briefly_await(state, _DONE, tasks, True, machine)
            jobs_run.value = number + 1
        state[_JOBS_RUN] = jobs_run.value
        _publish(state + _ACTIVE, 0)


@dataclass(frozen=True)
class Help(Kernel):
    """Works as thread number `task`, and returns once there has been nothing to do for a while."""

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        state = code.block
        seen, idle = Variable(code.integer(-1)), Variable(code.integer(0))
        with _subnormals_flushed(code, machine), code.repeat() as again:
            with code.when(_briefly_await(state, _EPOCH, seen.value, False, machine)):
                seen.value = _observe(state + _EPOCH)
                _work(state, code.task)
                idle.value = code.integer(0)
            idle.value = (idle.value + 1) * (1 - _observe(state + _ACTIVE))
            again.value = idle.value < _IDLE_ROUNDS


def _work(state: Pointer, thread: Int) -> None:
    code, threads = state.code, state[_THREADS]
    finished = Variable(code.integer(0))
    with code.loop(thread, thread + threads) as turn, code.repeat() as again:
        owner = turn % threads
        counter = state + _LEFT + owner * _LINE
        left = _observe(counter)
        again.value = left > 0
        with code.when(left > 0), code.when(_exchange(counter, left, left - 1)):
            # The job cannot change while a claimed task is unreported, so only now is it read.
            job = state[_JOB].as_pointer("i64")
            _call(state, job, _share_end(job[2], owner, threads) - left, thread)
            finished.value += 1
    with code.when(finished.value > 0):
        code.assign(f"atomicrmw add {(state + _DONE).typed}, {finished.value.typed} release")


def _share_end(tasks: Int, thread: Int, threads: Int) -> Int:
    return tasks * (thread + 1) // threads


def _call(state: Pointer, job: Pointer, task: Index, thread: Index) -> None:
    scratch = state[_SCRATCH].as_pointer() + state[_SCRATCH_SIZE] * thread
    state.code.call(job[0].as_pointer(), job[1].as_pointer(), task, scratch)


def _briefly_await(state: Pointer, word: int, value: Int, equal: bool, machine: Machine) -> Bit:
    """Whether a word came to equal `value`, or to differ from it. If not, offers up the core."""
    code = state.code
    tries, arrived = Variable(code.integer(0)), Variable(Bit(code, "false"))
    with code.repeat() as again:
        same = _observe(state + word).equals(value)
        arrived.value = same if equal else ~same
        tries.value += 1
        again.value = ~arrived.value & (tries.value < 64)
        if machine.is_x86:
            code.module.declare("void @llvm.x86.sse2.pause()")
            code.emit("call void @llvm.x86.sse2.pause()")
    with code.when(~arrived.value):
        code.assign(f"call i32 {state[_YIELD].as_pointer()}()")
    return arrived.value


def _observe(word: Pointer) -> Int:
    return Int(word.code, word.code.assign(f"load atomic i64, {word.typed} acquire, align 8"))


def _publish(word: Pointer, value: Index) -> None:
    word.code.emit(f"store atomic i64 {value}, {word.typed} release, align 8")


def _exchange(word: Pointer, old: Int, new: Int) -> Bit:
    outcome = word.code.assign(f"cmpxchg {word.typed}, {old.typed}, {new.typed} acq_rel acquire")
    return Bit(word.code, word.code.assign(f"extractvalue {{i64, i1}} {outcome}, 1"))


@contextmanager
def _subnormals_flushed(code: Function, machine: Machine) -> Iterator[None]:
    """Subnormal numbers take a slow path on x86, and decaying weights and histories reach them."""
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
    """What the threads that run one list of launches share, and the scratch of each."""

    def __init__(self, threads: int) -> None:
        self.words = aligned_zeros(8 * (_LEFT + threads * _LINE)).view(np.int64)
        self.words[[_THREADS, _YIELD]] = threads, _yield_address()
        self.address = self.words.ctypes.data
        self._threads = threads

    def reserve(self, scratch: int) -> None:
        if scratch > self.words[_SCRATCH_SIZE]:
            size = round_up(scratch, 1024)
            self._scratch = aligned_zeros(4 * size * self._threads)
            self.words[[_SCRATCH, _SCRATCH_SIZE]] = self._scratch.ctypes.data, size


class ThreadPool:
    """Helpers are Python threads that wait in generated code, without the GIL, and then sleep."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._threads = threads
        self._lead = _Entry(compiler.address(Lead()))
        self._help = _Entry(compiler.address(Help()))
        self._reset()
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def run(self, jobs: NDArray[np.int64], scratch: int) -> None:
        """Runs rows of JOB_WORDS, with `scratch` floats for each thread."""
        with self._in_line() as own:
            if not own.words[_STOP]:
                own.reserve(scratch)
                self._lead(own.address, len(jobs), jobs.ctypes.data)
                jobs = jobs[own.words[_JOBS_RUN] :]
            if len(jobs):
                self._run_with_helpers(jobs, scratch)

    @contextmanager
    def _in_line(self) -> Iterator[_State]:
        """Yields a state for running alone, which says stop once its caller is first in line."""
        with self._line_lock:
            own = self._spare.pop() if self._spare else _State(1)
            own.words[_STOP] = 0
        try:
            with self._line_lock:
                self._line.append(own)
                self._line[0].words[_STOP] = 1
            yield own
        finally:
            with self._line_lock:
                if own in self._line:  # An interrupt may have come first.
                    self._line.remove(own)
                self._spare.append(own)
                if self._line:
                    self._line[0].words[_STOP] = 1

    def _run_with_helpers(self, jobs: NDArray[np.int64], scratch: int) -> None:
        with self._lock:
            self._shared.reserve(scratch)
            while len(self._helpers) < self._threads - 1:
                number = len(self._helpers) + 1
                self._helpers.append(
                    threading.Thread(target=self._serve, args=[number], daemon=True)
                )
                self._helpers[-1].start()
            self._shared.words[_ACTIVE] = 1  # Lead clears it
            if not self._alarm.is_set():
                self._alarm.set()
            self._lead(self._shared.address, len(jobs), jobs.ctypes.data)

    def _reset(self) -> None:
        self._lock, self._line_lock = threading.Lock(), threading.Lock()
        self._line: list[_State] = []
        self._spare: list[_State] = []
        self._helpers: list[threading.Thread] = []
        self._alarm = threading.Event()
        self._closed = False
        self._shared = _State(self._threads)

    def _serve(self, number: int) -> None:
        while not self._closed:
            self._help(self._shared.address, number, None)
            # A run may have begun while this thread waited for the GIL.
            self._alarm.clear()
            if not self._closed and not self._shared.words[_ACTIVE]:
                self._alarm.wait()

    def _close(self) -> None:
        """A helper must have left the generated code before Python unloads it."""
        with self._lock:
            self._closed, self._shared.words[_ACTIVE] = True, 0
            self._alarm.set()
            for helper in self._helpers:
                helper.join()


@cache
def pool_for(compiler: Compiler, threads: int) -> ThreadPool:
    return ThreadPool(compiler, threads)


def _yield_address() -> int:
    if os.name == "nt":
        function = ctypes.CDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
