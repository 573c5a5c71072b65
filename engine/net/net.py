"""A net: its layers, how they are connected, and how far it has come in its data."""

from ...backends.backend import Backend
from ...errors import CupressoError
from ...formats.models.blobs import StoredBlob, from_proto, to_proto
from ...layers.core.blob import Blob
from ...layers.core.context import Context, Session, Shard
from ...layers.core.host import HostLayer
from ...layers.core.layer import Layer
from ...layers.data.source import Source
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..log import get_logger
from .builder import AUTOMATIC, Classes, assemble, check_types
from .graph import mark_backward
from .layer_selection import select_layers
from .splits import insert_splits

log = get_logger(__name__)


class Net:
    """A new net has no weights. Load those that exist, and then call `fill` for the rest."""

    def __init__(
        self,
        source: Parsed[pb.NetParameter],
        state: pb.NetState,
        session: Session,
        shard: Shard | None = None,
        classes: Classes | None = None,
    ) -> None:
        self.name, self.place = source.message.name, source.place
        self.context = Context(session, shard or Shard())
        self.debug_info = source.message.debug_info
        declarations = select_layers(source, state)
        check_types(declarations, source.message, classes or {})
        declarations = insert_splits(declarations)
        if not declarations:
            phase = pb.Phase.Name(state.phase)
            raise CupressoError(f"{self.place}: the net has no layers in phase {phase}.")
        self.nodes = assemble(declarations, self.context, classes or {})
        mark_backward(self.nodes, source.message.force_backward)
        self.layers: list[Layer] = [node.layer for node in self.nodes]
        self.sources = [layer for layer in self.layers if isinstance(layer, Source)]
        self._host_layers = [layer for layer in self.layers if isinstance(layer, HostLayer)]
        self.has_host_layers = bool(self._host_layers)
        self.has_loss = any(top.loss_weight for node in self.nodes for top in node.tops)
        self.force_backward = source.message.force_backward

        read = {bottom for node in self.nodes for bottom in node.bottoms}
        unread = [top for node in self.nodes for top in node.tops if top not in read]
        self.outputs = sorted((v for v in unread if v.name != AUTOMATIC), key=lambda v: v.name)
        self._log_summary()

    @property
    def backend(self) -> Backend:
        return self.context.session.backend

    @property
    def host_parameters(self) -> list[Blob]:
        """Return the parameters of the layers that run on the host."""
        return [blob.owner for layer in self._host_layers for blob in layer.blobs]

    @property
    def parameters(self) -> list[Blob]:
        """Return the parameters in the order of a solver's history. A shared one counts once."""
        return list(dict.fromkeys(blob.owner for layer in self.layers for blob in layer.blobs))

    def check_room(self, copies: int = 1) -> None:
        """Raise an error unless the inputs and `copies` of the weights fit in memory."""
        size = 4 * copies * sum(blob.size for blob in self.parameters)
        size += sum(
            self.backend.size_of(x.data.buffer) for each in self.sources for x in each.inputs
        )
        self.backend.check_room(size, f"{self.place}: the net")

    def fill(self) -> None:
        self.check_room()
        for layer in self.layers:
            layer.fill()

    def progress(self) -> pb.NetProgress:
        passes = int(self.backend.read(self.context.passes))
        sources = [source.progress() for source in self.sources]
        states = [to_proto(StoredBlob(self.backend.read(blob.data))) for blob in self._states]
        return pb.NetProgress(passes=passes, sources=sources, states=states)

    def seek(self, progress: pb.NetProgress) -> None:
        self.backend.write(self.context.passes, progress.passes)
        for blob, stored in zip(self._states, map(from_proto, progress.states), strict=False):
            if stored.fits(blob.shape):  # Otherwise the batch size has changed.
                self.backend.write(blob.data, stored.data)
        saved = list(progress.sources)
        for source in self.sources:
            # Names need not be unique, so each saved position serves the first layer that has it.
            match = next((entry for entry in saved if entry.layer == source.name), None)
            if match is not None:
                saved.remove(match)
                source.seek(match)

    @property
    def _states(self) -> list[Blob]:
        return [blob for layer in self.layers for blob in layer.state]

    def _log_summary(self) -> None:
        for node in reversed(self.nodes):
            verb = "needs" if node.runs_backward else "does not need"
            log.info("%s %s backward computation.", node.layer.name, verb)
        for output in self.outputs:
            log.info("This network produces output %s", output.name)
        log.info("Network initialization done.")
