from typing import ClassVar

from ..candidate.net_builder import NetBuilder
from .family import Family, Span

_BOTTLENECK = 32


class InceptionTime(Family):
    """Modules of three long kernels side by side, with a skip around every three (Fawaz et al.)."""

    model_name = "InceptionTime"
    spans: ClassVar = {
        "network_depth": Span("IT_{}_network_depth", (3, 6), (2, 6)),
        "filters_number": Span("IT_{}_filters_number", (32, 96), (8, 24)),
        "max_kernel_size": Span("IT_{}_max_kernel_size", (10, 100), (10, 40)),
    }

    def add_layers(
        self,
        net: NetBuilder,
        x: str,
        filters_number: int,
        network_depth: int = 6,
        use_residual: bool = True,
        use_bottleneck: bool = True,
        max_kernel_size: int = 20,
    ) -> str:
        start, filters = x, filters_number
        for module in range(network_depth):
            narrow = x
            if use_bottleneck and (module or net.channels > 1):
                narrow = net.convolve(x, min(_BOTTLENECK, filters), 1)
            branches = [net.convolve(narrow, filters, k) for k in halvings(max_kernel_size)]
            peaks = net.add("Pooling", x, pooling_param={"kernel_size": 3, "pad": 1})
            x = net.add("Concat", *branches, net.convolve(peaks, filters, 1))
            x = net.rectify(net.normalise(x))
            if use_residual and module % 3 == 2:
                skip = net.normalise(net.convolve(start, 4 * filters, 1))
                x = start = net.rectify(net.add("Eltwise", x, skip))
        return net.dense(net.average(x), net.outputs)


def halvings(kernel: int) -> list[int]:
    return [max(kernel >> times, 1) for times in range(3)]
