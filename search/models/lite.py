from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..candidate.net_builder import FROZEN, NetBuilder, same_length
from .family import Family, Span
from .inception_time import halvings


class LITE(Family):
    """One module with fixed detectors of rises, falls and peaks, then two separable convolutions.

    It follows Ismail-Fawaz et al., and has about ten thousand weights.
    """

    model_name = "LITE"
    spans: ClassVar = {
        "filters_number": Span("lite_{}_filters_number", (16, 64), (16, 40)),
        "max_kernel_size": Span("lite_{}_max_kernel_size", (20, 64), (16, 48)),
    }

    def add_layers(
        self, net: NetBuilder, x: str, filters_number: int = 32, max_kernel_size: int = 40
    ) -> str:
        kernels, detectors = halvings(max_kernel_size), _detectors(max(max_kernel_size, 2))
        branches = [net.convolve(x, filters_number, kernel) for kernel in kernels]
        if net.channels > 1:
            summing = {"num_output": 1, "weight_filler": {"value": 1}, **same_length(1)}
            x = net.add("Convolution", x, param=[FROZEN], convolution_param=summing)
        settings = {"num_output": len(detectors), **same_length(detectors.shape[1])}
        x = net.fixed("Convolution", x, [detectors[:, None]], convolution_param=settings)
        x = net.rectify(net.normalise(net.add("Concat", *branches, net.add("ReLU", x))))
        channels = 3 * filters_number + len(detectors)
        for kernel, dilation in ((kernels[1], 2), (kernels[2], 4)):
            x = net.convolve(x, channels, kernel, group=channels, dilation=[dilation])
            x = net.rectify(net.normalise(net.convolve(x, filters_number, 1)))
            channels = filters_number
        return net.dense(net.average(x), net.outputs)


def _detectors(longest: int) -> NDArray[np.float64]:
    """Return filters of length `longest`, each with its pattern in the middle."""
    sizes = [2**power for power in range(1, longest.bit_length())]
    patterns = [sign * np.resize([-1.0, 1.0], size) for size in sizes for sign in (1, -1)]
    for size in (size for size in sizes if 3 * size <= longest):
        slope = np.linspace(0, 1, size // 2 + 1)[1:] ** 2
        hill = np.concatenate([slope, slope[::-1]])
        patterns.append(np.concatenate([-hill, 2 * hill, -hill]))
    gaps = [longest - len(pattern) for pattern in patterns]
    return np.array([np.pad(x, (n // 2, n - n // 2)) for x, n in zip(patterns, gaps, strict=True)])
