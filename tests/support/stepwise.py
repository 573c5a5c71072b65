"""Compares two trainings step by step, each step from the same weights.

Left to run freely, they part at the first ReLU or max-pooling that rounding decides the other way.
"""

import numpy as np

from cupresso.engine.execution.executor import Executor
from cupresso.engine.execution.stages import Request

from support.programs import relative_error


def named_blobs(net):
    return {f"{x.name} {n}": blob for x in net.layers for n, blob in enumerate(x.blobs)}


def set_weights(net, arrays):
    for name, blob in named_blobs(net).items():
        net.backend.write(blob.data, arrays[name])


def losses_and_gradients(net, weights):
    """Two lists, with an entry for each set of `weights` on the net's next batch."""
    executor = Executor(net)
    request = Request(executor.layers, executor.layers)
    losses, gradients = [], []
    for arrays in weights:
        set_weights(net, arrays)
        executor.run(request)
        losses.append(executor.loss())
        gradients.append({name: net.backend.read(x.diff) for name, x in named_blobs(net).items()})
    return losses, gradients


def assert_same_steps(net, weights, losses, gradients):
    """The few steps at which rounding decides a ReLU or a maximum may have a larger error."""
    our_losses, our_gradients = losses_and_gradients(net, weights)
    loss_errors = [relative_error(*pair) for pair in zip(our_losses, losses, strict=True)]
    errors = [
        np.max([relative_error(ours[name], theirs[name]) for name in theirs])
        for ours, theirs in zip(our_gradients, gradients, strict=True)
    ]
    print(f"Losses {np.max(loss_errors):.1e}; the worst blob's gradient", end=" ")
    print(f"{np.median(errors):.1e} at the median step and {np.max(errors):.1e} at worst")
    assert np.max(loss_errors) <= 1e-5
    assert np.median(errors) <= 1e-4
    assert np.max(errors) <= 1e-2
