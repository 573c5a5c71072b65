"""The weights of a net's layers, which a script may read or replace before or after it is built."""

from collections.abc import Sequence
from math import prod

from cupresso.backends.ir.expr import Shape
from cupresso.engine.net.parameters import load_blob
from cupresso.formats.models.blobs import StoredBlob, from_proto
from cupresso.formats.models.weights import StoredLayer
from cupresso.layers.core.layer import Layer
from cupresso.protos import caffe_pb2 as pb

from .arguments import Array


class Weights:
    """Layers go by their positions in `specs`. Once they are built, they hold the only copy."""

    def __init__(
        self, specs: Sequence[pb.LayerParameter], stored: Sequence[StoredLayer], origin: str
    ) -> None:
        self.origin, self._names = origin, [spec.name for spec in specs]
        namesakes: dict[str, list[StoredLayer]] = {}
        for layer in stored:
            namesakes.setdefault(layer.name, []).append(layer)
        self._blobs: list[dict[int, StoredBlob] | None] = []
        for spec in specs:
            # Layers of one name are matched in order, and the last stored one serves the rest.
            found = namesakes.get(spec.name)
            blobs = (found.pop(0) if len(found) > 1 else found[0]).blobs if found else None
            inline = dict(enumerate(map(from_proto, spec.blobs)))
            self._blobs.append(blobs or inline or blobs)
        names = set(self._names)
        self._strangers = [layer for layer in stored if layer.name not in names]
        self._built: dict[int, tuple[Layer, dict[int, Shape]]] = {}

    def arrays(self, position: int) -> list[Array]:
        """Return copies, in the shapes in which they were given."""
        return [blob.data.copy() for blob in (self._stored(position) or {}).values()]

    def shapes(self, position: int) -> list[Shape]:
        if position in self._built:
            return list(self._built[position][1].values())
        return [blob.shape for blob in (self._blobs[position] or {}).values()]

    def replace(self, position: int, arrays: Sequence[Array]) -> bool:
        """Return whether a layer that is built could take them. If not, all are detached."""
        sizes = [array.squeeze().shape for array in arrays]
        layer = self._built[position][0] if position in self._built else None
        if layer and sizes == [tuple(n for n in x.shape if n != 1) for x in layer.blobs]:
            for index, array in enumerate(arrays):
                blob = StoredBlob(array.reshape(layer.blobs[index].shape))
                load_blob(layer, index, blob, "the script")
            self._built[position] = layer, {n: array.shape for n, array in enumerate(arrays)}
            return True
        self.detach()
        self._blobs[position] = dict(enumerate(map(StoredBlob, arrays)))
        return False

    def stored_layers(self, left_out: set[int]) -> list[StoredLayer]:
        """Return what a weight file would hold, without the layers at some positions."""
        return self._strangers + [
            StoredLayer(name, blobs)
            for position, name in enumerate(self._names)
            if position not in left_out and (blobs := self._stored(position)) is not None
        ]

    def attach(self, layers: Sequence[Layer]) -> None:
        """Leave the weights to these layers, which have loaded them."""
        self._strangers = []
        for position, layer in enumerate(layers):
            given = self._blobs[position] or {}
            if layer.blobs:
                shapes = {n: blob.shape for n, blob in enumerate(layer.blobs)}
                shapes |= {n: x.shape for n, x in given.items() if x.data.size == prod(shapes[n])}
                self._built[position], self._blobs[position] = (layer, shapes), None

    def detach(self) -> None:
        """Take the weights back from the layers."""
        for position in list(self._built):
            self._blobs[position] = self._stored(position)
            del self._built[position]

    def _stored(self, position: int) -> dict[int, StoredBlob] | None:
        if position not in self._built:
            return self._blobs[position]
        layer, shapes = self._built[position]
        return {
            n: StoredBlob(layer.backend.read(layer.blobs[n].data).reshape(shape))
            for n, shape in shapes.items()
        }
