"""Builds the engine's net for a description, and finds OpenCV's layers in it."""

from collections.abc import Mapping, Sequence

from cupresso.backends.backend import Backend
from cupresso.backends.ir.expr import Shape
from cupresso.engine.net.graph import Node, Value
from cupresso.layers.common.python import Registered
from cupresso.layers.core.layer import Layer
from cupresso.layers.forks.opencv.broadcasts import BatchedReshape
from cupresso.layers.forks.opencv.settings import refuse_lacking_settings
from cupresso.protos.foreign import user_classes

from .arguments import Array
from .custom import adapted
from .description import Description, Pin
from .weights import Weights


class Graph:
    """The layers are set up for inputs of the given shapes, but have no weights until `load`."""

    def __init__(
        self,
        description: Description,
        weights: Weights,
        custom: Mapping[str, type],
        shapes: Mapping[str, Shape],
        backend: Backend,
    ) -> None:
        self.description, self._weights = description, weights
        deployment, specs = description.deployment, description.deployment.layers
        self._custom = [position for position, spec in enumerate(specs) if spec.type in custom]
        waiting = iter(self._custom)  # The layers are made in this order.

        def next_blobs() -> list[Array]:
            return as_matrices(weights.arrays(next(waiting)))

        classes: dict[str, type[Layer]] = {}
        if "Reshape" not in user_classes:
            classes["Reshape"] = BatchedReshape
        classes |= {kind: adapted(theirs, next_blobs) for kind, theirs in custom.items()}
        self._stored = weights.stored_layers(set(self._custom))
        self.net = deployment.assemble(shapes, self._stored, backend, classes)
        nodes = iter(self.net.nodes)
        self.nodes = [
            next(x for x in nodes if (x.layer.name, x.layer.spec.type) == (spec.name, spec.type))
            for spec in specs
        ]
        inputs = (node for node in self.net.nodes if node.layer.spec.type == "Input")
        self.inputs = [top for node in inputs for top in node.tops]
        for node in self.nodes:
            if not isinstance(node.layer, Registered):
                refuse_lacking_settings(node.layer)

    def load(self) -> None:
        stored, self._stored = self._stored, []
        self.description.deployment.load(self.net, (stored, self._weights.origin))
        self._weights.attach([node.layer for node in self.nodes])

    def node(self, number: int) -> Node | None:
        position = self.description.entries[number].position
        return None if position is None else self.nodes[position]

    def outputs(self, number: int) -> list[Value]:
        """A layer with no top, such as Silence, passes its inputs on, as in OpenCV."""
        entry, node = self.description.entries[number], self.node(number)
        if number == 0:
            return self.inputs
        if node and node.tops:
            return node.tops[entry.ports]
        return [self.value(pin) for pin in entry.inputs]

    def value(self, pin: Pin) -> Value:
        return self.outputs(pin.layer)[pin.output]

    def padded_rows(self, value: Value, images: int) -> int:
        """Return how many rows OpenCV gives an output whose size depends on the data, or else 0."""
        layer = self.net.layers[value.writer]
        if isinstance(layer, Registered):
            return 0
        if layer.spec.type == "DetectionOutput":
            return max(layer.spec.detection_output_param.keep_top_k * images, 1)
        return layer.spec.proposal_param.post_nms_topn if layer.spec.type == "Proposal" else 0


def as_matrices(arrays: Sequence[Array]) -> list[Array]:
    """OpenCV 4 has no array of fewer than two axes, and so makes a column of each."""
    return [array.reshape(-1, 1) if array.ndim < 2 else array for array in arrays]
