"""Reads batches from a net of data layers."""

import multiprocessing

import numpy as np
import pytest

from cupresso.engine.execution.executor import Executor

from support.platforms import IS_WINDOWS


def batches(net, count):
    """For each batch, the outputs in alphabetical order."""
    executor, found = Executor(net), []
    for _ in range(count):
        executor.run(executor.forward_pass)
        found.append([executor.read(output) for output in net.outputs])
    return found


def take(net, count):
    """Each output, in alphabetical order, with `count` batches joined."""
    return [np.concatenate(parts) for parts in zip(*batches(net, count), strict=True)]


def take_in_child(net, count):
    if IS_WINDOWS:
        pytest.skip("needs fork, which Windows lacks")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(take(net, count)), daemon=True)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs or has failed"
        return receiver.recv()
    finally:
        child.kill()
        child.join()
