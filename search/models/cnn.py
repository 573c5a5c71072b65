from collections.abc import Sequence
from typing import Any, ClassVar

from ..candidate.net_builder import LECUN, NetBuilder
from ..task import Task
from .family import Family, Hyperparameters, Span


class CNN(Family):
    """Convolutions of three steps, then one or two hidden dense layers over the whole series."""

    model_name = "CNN"
    spans: ClassVar = {
        "layers": Span("cnn_{}_layers", (1, 10), (1, 4)),
        "filters": Span("cnn_{}_filters", (10, 100), (16, 48)),
        "fc_layers": Span("cnn_{}_fc_layers", (1, 1), (1, 2)),
        "fc_nodes": Span("cnn_{}_fc_nodes", (10, 2000), (32, 128)),
    }

    def draw(self, draw: Any) -> Hyperparameters:
        filters = [draw("filters", n) for n in range(draw("layers"))]
        first, *further = (draw("fc_nodes", n) for n in range(draw("fc_layers")))
        drawn = {"filters": filters, "fc_hidden_nodes": first}
        return drawn | ({"further_fc_hidden_nodes": further} if further else {})

    def add_layers(
        self,
        net: NetBuilder,
        x: str,
        filters: Sequence[int],
        fc_hidden_nodes: int,
        *,
        further_fc_hidden_nodes: Sequence[int] = (),
    ) -> str:
        for count in filters:
            x = net.rectify(net.normalise(net.convolve(x, count, 3, is_penalised=True)))
        for units in (fc_hidden_nodes, *further_fc_hidden_nodes):
            x = net.add("ReLU", net.dense(x, units, LECUN))
        x = net.dense(x, net.outputs, LECUN, is_penalised=False)
        return net.normalise(x, masks=[]) if net.task is Task.classification else x
