"""A net: its graph, and how a forward and a backward pass are recorded."""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...backends.backend import Backend
from ...backends.ir.expr import Constant, Expr, total
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...formats.models.blobs import StoredBlob, from_proto, to_proto
from ...layers.core.blob import Blob
from ...layers.core.context import Context, Session, Shard
from ...layers.core.host import HostLayer
from ...layers.core.layer import BackwardContext, Layer
from ...layers.data.source import Source
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from .builder import AUTOMATIC, assemble, check_types, warn_of_precision
from .graph import Node, Value, mark_backward
from .layer_selection import select_layers
from .splits import insert_splits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    """A recorded forward pass."""

    tensors: dict[Value, Tensor]
    loss: Tensor
    saved: dict[Node, Any]


class Net:
    """Building one draws no weights: load what there is, and then call `fill` for the rest."""

    def __init__(
        self,
        source: Parsed[pb.NetParameter],
        state: pb.NetState,
        run: Session,
        share: Shard | None = None,
    ) -> None:
        self.name, self.place = source.message.name, source.place
        self.context = Context(run, share or Shard())
        if source.message.debug_info:
            log.warning("%s: debug_info has no effect.", self.place.child("debug_info"))
        warn_of_precision(
            source.message, lambda fact, x: log.warning("%s: %s", self.place.child(x), fact)
        )
        declarations = select_layers(source, state)
        check_types(declarations)
        declarations = insert_splits(declarations)
        if not declarations:
            phase = pb.Phase.Name(state.phase)
            raise CupressoError(f"{self.place}: the net has no layers in phase {phase}.")
        self.nodes = assemble(declarations, self.context)
        mark_backward(self.nodes, source.message.force_backward)
        self.layers: list[Layer] = [node.layer for node in self.nodes]
        self.sources = [layer for layer in self.layers if isinstance(layer, Source)]
        self.force_backward = source.message.force_backward

        read = {bottom for node in self.nodes for bottom in node.bottoms}
        unread = [top for node in self.nodes for top in node.tops if top not in read]
        self.outputs = sorted((v for v in unread if v.name != AUTOMATIC), key=lambda v: v.name)
        self._log_summary()

    @property
    def backend(self) -> Backend:
        return self.context.run.backend

    @property
    def has_host_layers(self) -> bool:
        """If so it cannot be recorded as a whole, and runs as a LiveNet."""
        return any(isinstance(layer, HostLayer) for layer in self.layers)

    @property
    def parameters(self) -> list[Blob]:
        """In the order of a solver's history. One that is shared counts once."""
        return list(dict.fromkeys(blob.owner for layer in self.layers for blob in layer.blobs))

    def check_room(self, copies: int = 1) -> None:
        """Before memory is used, for `copies` of the weights. A plan works out the rest."""
        size = 4 * copies * sum(blob.size for blob in self.parameters)
        size += sum(
            self.backend.size_of(x.data.buffer) for each in self.sources for x in each.inputs
        )
        self.backend.check_room(size, f"{self.place}: the net")

    def fill(self) -> None:
        self.check_room()
        for layer in self.layers:
            layer.fill()

    def load_batch(self) -> Hashable:
        """Has each source take its next batch. Returns the key of the plans that can read it."""
        for source in self.sources:
            source.load()
        return tuple(blob.data for source in self.sources for blob in source.inputs)

    def progress(self) -> pb.NetProgress:
        passes = int(self.backend.read(self.context.passes))
        sources = [source.progress() for source in self.sources]
        states = [to_proto(StoredBlob(self.backend.read(blob.data))) for blob in self._states]
        return pb.NetProgress(passes=passes, sources=sources, states=states)

    def seek(self, progress: pb.NetProgress) -> None:
        self.backend.write(self.context.passes, progress.passes)
        for blob, stored in zip(self._states, map(from_proto, progress.states), strict=False):
            if stored.fits(blob.shape):  # else the batch size has changed
                self.backend.write(blob.data, stored.data)
        saved = list(progress.sources)
        for source in self.sources:
            # Names need not be unique, so each saved position serves the first layer that has it.
            match = next((entry for entry in saved if entry.layer == source.name), None)
            if match is not None:
                saved.remove(match)
                source.seek(match)

    def record_forward(self, ops: Program) -> Trace:
        tensors: dict[Value, Tensor] = {}
        losses: list[Expr] = []
        saved: dict[Node, Any] = {}
        for number, node in enumerate(self.nodes):
            ops.mark(f"forward {number}")
            bottoms = [tensors[bottom] for bottom in node.bottoms] or node.layer.input_tensors
            node.layer.resize_state([bottom.shape for bottom in bottoms])
            forward = node.layer.record(ops, bottoms)
            saved[node] = forward.saved
            for top, tensor in zip(node.tops, forward.tops, strict=True):
                tensors[top] = tensor
                if top.loss_weight:
                    losses.append((ops.sum(tensor) if tensor.shape else tensor) * top.loss_weight)
        ops.assign(self.context.passes, self.context.passes + 1)
        return Trace(tensors, ops.map(total(losses)), saved)

    def record_backward(
        self, ops: Program, trace: Trace, accumulate: bool, given: Mapping[Value, Expr] = {}
    ) -> dict[Value, Expr]:
        """Leaves the gradient of the loss in the parameters' diffs, or adds it to what is there.

        `given` holds gradients of outputs, beside their loss weights. Returns those of the values.
        """
        gradients = dict(given)
        stale = set() if accumulate else set(self.parameters)
        for number, node in reversed(list(enumerate(self.nodes))):
            if not node.runs_backward:
                continue
            ops.mark(f"backward {number}")
            results = node.layer.backward(ops, _backward_context(ops, node, trace, gradients))
            for bottom, is_wanted, result in zip(
                node.bottoms, node.propagates, results, strict=False
            ):
                if is_wanted and result is not None:
                    gradients[bottom] = result
            for blob, result in zip(node.layer.blobs, results[len(node.bottoms) :], strict=False):
                if result is not None and (blob.lr_mult or self.force_backward):
                    ops.assign(blob.diff, result if blob.owner in stale else blob.diff + result)
                    stale.discard(blob.owner)
        for blob in self.parameters:
            if blob in stale:
                ops.assign(blob.diff, 0)
        return gradients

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


def _backward_context(
    ops: Program, node: Node, trace: Trace, gradients: dict[Value, Expr]
) -> BackwardContext[Any]:
    tops = [trace.tensors[top] for top in node.tops]
    dys = []
    for top, tensor in zip(node.tops, tops, strict=True):
        weight = Constant(float(top.loss_weight), tensor.shape)
        gradient = gradients.get(top, weight)
        dys.append(ops.map(gradient + weight if top.loss_weight and top in gradients else gradient))
    bottoms = [trace.tensors[bottom] for bottom in node.bottoms]
    return BackwardContext(bottoms, tops, dys, trace.saved[node])
