"""The "whitening" filler, which a solver computes from the patches that a convolution reads."""

from collections.abc import Callable, Collection
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ...backends.ir.geometry import Window
from ...layers.core.blob import Blob
from ...layers.core.layer import Layer
from ...layers.vision.convolution import Convolution
from ..execution.inference import Inference
from ..log import get_logger, quiet
from ..net.net import Net
from ..net.weights import share_weights

log = get_logger(__name__)

_EXAMPLES, _MAX_BATCHES = 2000, 100
_MAX_VALUES = 1 << 20  # of the patches of one batch
# Directions with less than this share of the mean variance are noise, and are not amplified more.
_FLOOR = 5e-4


def whiten(net: Net, loaded: Collection[Blob], build_twin: Callable[[], Net]) -> None:
    """Compute the weights that ask for it, unless they were loaded.

    The batches come from a twin of the net, so that its own data layers stay at their start.
    """
    for number, layer in enumerate(net.layers):
        for blob in layer.blobs:
            if blob.filler and blob.filler.spec.type == "whitening" and blob.owner not in loaded:
                _check(layer, blob)
                log.info("Whitening the input of %s", layer.name)
                with quiet():
                    twin = build_twin()
                share_weights(twin, net)
                twin.fill()
                with threadpool_limits(1):  # The number of threads must change no bit.
                    filters = _filters(layer, _second_moments(twin, number))
                net.backend.write(blob.data, filters.reshape(blob.shape))


def _check(layer: Layer, blob: Blob) -> None:
    is_plain = type(layer) is Convolution and layer.can_fold
    if not is_plain or layer.spec.convolution_param.group != 1 or blob is not layer.blobs[0]:
        raise layer.error("the whitening filler is for the weights of a Convolution of one group.")


def _second_moments(net: Net, number: int) -> NDArray[np.float64]:
    node, inference = net.nodes[number], Inference(net)
    assert isinstance(node.layer, Convolution)
    size, generator = node.layer.blobs[0].data[0].size, np.random.default_rng(0)
    total, patches, examples = np.zeros((size, size)), 0, 0
    for _ in range(_MAX_BATCHES):
        (x,) = inference.run({}, (node.bottoms[0],))
        rows = _patches(x, node.layer.window_for(x.shape), _MAX_VALUES // size + 1, generator)
        total, patches, examples = total + rows.T @ rows, patches + len(rows), examples + len(x)
        if examples >= _EXAMPLES:
            break
    return total / patches


def _patches(
    x: NDArray[np.float32], window: Window, most: int, generator: np.random.Generator
) -> NDArray[np.float64]:
    """Return up to `most` of the convolution's patches, chosen at random, a row for each."""
    ends = [
        max(reach - pad - size, 0)
        for reach, pad, size in zip(window.reach, window.pad, window.input, strict=True)
    ]
    x = np.pad(
        x.reshape(*x.shape[:2], *window.input),
        [(0, 0), (0, 0), *zip(window.pad, ends, strict=True)],
    )
    shape, spatial = (len(x), *window.output), np.array(x.strides[2:])
    strides = (x.strides[0], *(spatial * window.stride), x.strides[1], *(spatial * window.dilation))
    patches = as_strided(x, (*shape, x.shape[1], *window.kernel), strides)
    chosen = generator.choice(prod(shape), min(most, prod(shape)), replace=False)
    return patches[np.unravel_index(chosen, shape)].reshape(len(chosen), -1).astype(np.float64)


def _filters(layer: Layer, moments: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the scaled eigenvectors, largest first, and then their negatives."""
    if not 0 < np.trace(moments) < np.inf:
        raise layer.error("the whitening filler needs a data layer, with finite values not all 0.")
    variances, vectors = np.linalg.eigh(moments)
    filters = (vectors / np.sqrt(np.abs(variances) + _FLOOR * variances.mean())).T[::-1]
    return np.concatenate([filters, -filters])[: layer.blobs[0].shape[0]]
