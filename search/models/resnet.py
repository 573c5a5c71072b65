from typing import ClassVar

from ..candidate.net_builder import NetBuilder
from .family import Family, Span

_GROWTH = 1.41


class ResNet(Family):
    """Residual blocks of three convolutions each (Wang, Yan and Oates)."""

    model_name = "ResNet"
    spans: ClassVar = {
        "network_depth": Span("resnet_{}_network_depth", (2, 5), (1, 3)),
        "min_filters_number": Span("resnet_{}_filters_number", (32, 128), (16, 32)),
        "max_kernel_size": Span("resnet_{}_max_kernel_size", (8, 32), (5, 16)),
    }

    def add_layers(
        self,
        net: NetBuilder,
        x: str,
        min_filters_number: int,
        max_kernel_size: int,
        network_depth: int = 3,
    ) -> str:
        for block in range(network_depth):
            filters = int(min_filters_number * _GROWTH**block)
            kernel = max(3, int(max_kernel_size / _GROWTH**block))
            skip = net.normalise(net.convolve(x, filters, 1))
            for _ in range(2):
                x = net.rectify(net.normalise(net.convolve(x, filters, kernel)))
            x = net.rectify(
                net.add("Eltwise", net.normalise(net.convolve(x, filters, kernel)), skip)
            )
        return net.dense(net.average(x), net.outputs)
