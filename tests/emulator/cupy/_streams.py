"""Streams that put off all work until the host waits for it, so that a missing wait shows."""

from collections import deque

from ._machine import (
    Fault,
    current,
    current_stream,
    expect_device,
    machine,
    need_driver_memory,
    set_device,
)
from ._scheduler import Run


class Device:
    def __init__(self, device=None):
        self._number = current.device if device is None else device

    def use(self):
        set_device(self._number)
        return self

    def __enter__(self):
        earlier = current.device
        self.use()
        current.earlier_devices.append(earlier)
        return self

    def __exit__(self, *_):
        earlier = current.earlier_devices.pop()
        if earlier not in machine.opened:
            raise Fault(f"going back to device {earlier} opens it, though nobody asked for it")
        set_device(earlier)


class Event:
    def __init__(self, _stream):
        self._stream = _stream
        self._time = None

    @property
    def done(self):
        return self._time is not None

    def synchronize(self):
        self._stream._run_until(lambda: self.done)

    def _finish(self):
        self._time = self._stream._clock


def get_elapsed_time(start_event, end_event):
    """Return milliseconds of the device's time, which has nothing to do with the host's."""
    if not (start_event.done and end_event.done):
        raise Fault("the time of an event that has not happened")
    return end_event._time - start_event._time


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
        set_device(current.device)
        self._device = current.device
        self._clock = 0.0
        self._queue = deque()
        self._captured = None

    def __enter__(self):
        expect_device(self._device, "a stream")
        current.streams.append(self)
        return self

    def __exit__(self, *_):
        current.streams.pop()

    @property
    def done(self):
        return not self._queue

    def begin_capture(self):
        if self._captured is not None:
            raise Fault("capture under capture")
        self._captured = []

    def end_capture(self):
        if self._captured is None:
            raise Fault("end of a capture that never began")
        runs, self._captured = self._captured, None
        need_driver_memory()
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
            work = self._queue.popleft()
            work()
            if isinstance(work, Run):
                self._clock += machine.milliseconds(work)
