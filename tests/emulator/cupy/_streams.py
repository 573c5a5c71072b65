"""Streams that put off all work until the host waits for it, so that a missing wait shows."""

from collections import deque

from ._machine import Fault, current, current_stream, expect_device, machine


class Device:
    def __init__(self, device=None):
        self._number = current.devices[-1] if device is None else device

    def __enter__(self):
        if not 0 <= self._number < machine.devices:
            raise Fault(f"there is no device {self._number}")
        current.devices.append(self._number)
        return self

    def __exit__(self, *_):
        current.devices.pop()


class Event:
    def __init__(self, _stream):
        self._stream = _stream
        self._done = False

    @property
    def done(self):
        return self._done

    def synchronize(self):
        self._stream._run_until(lambda: self._done)

    def _finish(self):
        self._done = True


class Graph:
    """Like a real one, it has frozen its arguments and keeps no memory alive."""

    def __init__(self, _device, _runs):
        self._device = _device
        self._runs = _runs

    def launch(self, stream=None):
        stream = current_stream() if stream is None else stream
        expect_device(self._device, "a graph")
        if stream._captured is not None:
            raise Fault("graph launch under capture")
        machine.graph_launches += 1
        for run in self._runs:
            if any(allocation() is None for allocation in run.allocations):
                raise Fault(f"{run.name}: a graph uses freed memory")
            stream._enqueue(run)


class Stream:
    def __init__(self, non_blocking=False):
        self._device = current.devices[-1]
        self._queue = deque()
        self._captured = None

    def __enter__(self):
        expect_device(self._device, "a stream")
        current.streams.append(self)
        return self

    def __exit__(self, *_):
        current.streams.pop()

    def begin_capture(self):
        if self._captured is not None:
            raise Fault("capture under capture")
        self._captured = []

    def end_capture(self):
        if self._captured is None:
            raise Fault("end of a capture that never began")
        runs, self._captured = self._captured, None
        return Graph(self._device, runs)

    def record(self):
        event = Event(self)
        self._enqueue(event._finish)
        return event

    def synchronize(self):
        self._run_until(lambda: not self._queue)

    def _enqueue(self, work):
        expect_device(self._device, "a stream")
        (self._queue if self._captured is None else self._captured).append(work)

    def _run_until(self, finished):
        if self._captured is not None:
            raise Fault("synchronisation under capture")
        machine.waits += 1
        while not finished():
            self._queue.popleft()()
