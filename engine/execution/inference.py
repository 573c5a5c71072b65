"""Runs a trained net for the values that a caller wants, and for nothing else.

Weights are constants here: BatchNorm and Scale fold into convolutions, and packing happens once.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...backends.plan import Plan, Workspace
from ...layers.core.host import HostLayer
from ...layers.core.layer import Affine
from ...layers.data.input import Input
from ...layers.data.source import Source
from ...layers.vision.convolution import Convolution
from ..net.graph import Node, Value
from ..net.net import Net

Array = NDArray[Any]
# Plans for other input sizes are kept up to this number, and these bytes of packed weights.
_MAX_PLANS, _MAX_BYTES = 64, 256 << 20


@dataclass(frozen=True, eq=False)
class _Stage:
    """One layer on the host, or layers that run as one plan."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


@dataclass(frozen=True)
class _Planned:
    plan: Plan
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    may_fault: bool


class Inference:
    """Takes the net over: its parameters must not change any more."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.inputs = [top for x in net.nodes if isinstance(x.layer, Input) for top in x.tops]
        self._workspace = Workspace(net.backend)
        self._routes: dict[Hashable, list[_Stage]] = {}
        self._plans: OrderedDict[Hashable, _Planned] = OrderedDict()
        for layer in net.layers:
            is_measuring = layer.spec.type == "BatchNorm" and layer.affine(Program()) is None
            for blob in () if is_measuring or isinstance(layer, HostLayer) else layer.blobs:
                blob.data.buffer.is_constant = True

    def needs(self, wanted: tuple[Value, ...]) -> list[Value]:
        """The inputs that those values depend on."""
        read = {value for stage in self._route(wanted, ()) for value in stage.inputs}.union(wanted)
        return [value for value in self.inputs if value in read]

    def run(self, given: Mapping[Value, Array], wanted: tuple[Value, ...]) -> list[Array]:
        """`given` holds the needed `inputs`, or later values, in any shapes that the net takes."""
        arrays = dict(given)
        for stage in self._route(wanted, tuple(given)):
            inputs = [arrays[value] for value in stage.inputs]
            if isinstance(stage.nodes[0].layer, HostLayer):
                results = self._run_on_host(stage.nodes[0], arrays)
            else:
                results = self._run_plan(stage, inputs)
            arrays.update(zip(stage.outputs, results, strict=True))
        return [arrays[value] for value in wanted]

    def _route(self, wanted: tuple[Value, ...], given: tuple[Value, ...]) -> list[_Stage]:
        if (wanted, given) not in self._routes:
            needed, stages = set(wanted), list[_Stage]()
            nodes = [node for node in self.net.nodes if not isinstance(node.layer, Input)]
            for _, group in groupby(
                reversed(nodes), lambda x: isinstance(x.layer, HostLayer) and x
            ):
                later, chosen = set(needed), list[Node]()
                for node in group:
                    if needed.intersection(node.tops).difference(given):
                        chosen.insert(0, node)
                        needed.update(node.bottoms)
                if chosen:
                    tops = [top for node in chosen for top in node.tops]
                    bottoms = dict.fromkeys(
                        x for node in chosen for x in node.bottoms if x not in tops
                    )
                    is_host = isinstance(chosen[0].layer, HostLayer)
                    stages.insert(
                        0, _Stage(chosen, [*bottoms], [x for x in tops if is_host or x in later])
                    )
            self._routes[wanted, given] = stages
        return self._routes[wanted, given]

    def _run_on_host(self, node: Node, arrays: Mapping[Value, Array]) -> list[Array]:
        assert isinstance(node.layer, HostLayer)
        bottoms, tops = (
            [self.net.context.blobs[x.name] for x in xs] for xs in (node.bottoms, node.tops)
        )
        for value, blob in zip(node.bottoms, bottoms, strict=True):
            blob.reshape(*arrays[value].shape)
            blob.data[...] = arrays[value]
        node.layer.reshape(bottoms, tops)
        node.layer.compute(bottoms, tops)
        return [np.array(top.data) for top in tops]

    def _run_plan(self, stage: _Stage, inputs: Sequence[Array]) -> list[Array]:
        key, backend = (stage, *[array.shape for array in inputs]), self.net.backend
        if (planned := self._plans.get(key)) is None:
            planned = self._plans[key] = self._record(stage, [array.shape for array in inputs])
            self._forget_old_plans()
        self._plans.move_to_end(key)
        for tensor, array in zip(planned.inputs, inputs, strict=True):
            backend.write(tensor, array)
        planned.plan.run()
        if planned.may_fault:
            self.net.context.run.faults.check()
        return [backend.read(tensor) for tensor in planned.outputs]

    def _forget_old_plans(self) -> None:
        sizes = [planned.plan.constant_bytes for planned in self._plans.values()]
        stages = max(map(len, self._routes.values()))
        while len(sizes) > stages and (
            len(sizes) > _MAX_PLANS or sum(sizes[:-stages]) > _MAX_BYTES
        ):
            self._plans.popitem(last=False)
            del sizes[0]

    def _record(self, stage: _Stage, shapes: Sequence[Shape]) -> _Planned:
        ops, inputs = Program(), [Tensor.dense(shape, persistent=True) for shape in shapes]
        tensors, readers = dict(zip(stage.inputs, inputs, strict=True)), defaultdict(list)
        for node in stage.nodes:
            for bottom in node.bottoms:
                readers[bottom].append(node)
        for node in stage.nodes:
            if node.tops[0] in tensors:  # folded
                continue
            layer, tops, bottoms = node.layer, node.tops, [tensors[x] for x in node.bottoms]
            if isinstance(layer, Source):
                layer.load()
                bottoms = layer.input_tensors
            layer.resize_state([bottom.shape for bottom in bottoms])
            if isinstance(layer, Convolution) and layer.can_fold:
                affine, tops = _followers(ops, tops[0], readers, stage.outputs)
                if affine:
                    tensors.update(dict.fromkeys(tops, layer.forward_folded(ops, bottoms, affine)))
                    continue
            tensors.update(zip(tops, layer.record(ops, bottoms).tops, strict=True))
        outputs = [ops.keep(ops.dense(tensors[value])) for value in stage.outputs]
        may_fault = any(tensor.buffer.persistent for op in ops.ops for tensor in op.writes)
        return _Planned(Plan(ops, self._workspace, hoists=True), inputs, outputs, may_fault)


def _followers(
    ops: Program, top: Value, readers: Mapping[Value, Sequence[Node]], outputs: Sequence[Value]
) -> tuple[Affine | None, list[Value]]:
    """What the layers that can fold into the writer of `top` do together, and all their tops."""
    total, tops = None, [top]
    while tops[-1] not in outputs and len(nodes := readers[tops[-1]]) == 1:
        if (affine := nodes[0].layer.affine(ops)) is None:
            break
        total = total.then(affine) if total else affine
        tops += nodes[0].tops
    return total, tops
