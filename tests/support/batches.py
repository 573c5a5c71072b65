"""Reads batches from a net of data layers."""

import multiprocessing

import numpy as np

from cupresso.backends.plan import Workspace
from cupresso.engine.execution.replay import Replayer


def take(net, count):
    """Each output, in alphabetical order, with `count` batches joined."""
    replayer = Replayer(net, Workspace(net.backend))
    batches = [[net.backend.read(t) for t in replayer.run().output_tensors] for _ in range(count)]
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def take_in_child(net, count):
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
