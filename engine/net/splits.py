"""Checks how layers are connected, and gives each top with several readers a Split layer.

A Split costs nothing here. It exists because its names show in logs, snapshots and scripts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...protos import caffe_pb2 as pb
from ...spelling import did_you_mean
from .layer_selection import Declaration


@dataclass(frozen=True)
class _Port:
    """A layer's bottom or top, by number."""

    layer: int
    index: int


def insert_splits(layers: Sequence[Declaration]) -> list[Declaration]:
    """Return the layers with Splits inserted. This renames bottoms in the given specs."""
    readers = _readers(layers)
    result = []
    for number, layer in enumerate(layers):
        result.append(layer)
        weights = layer.spec.loss_weight
        for index, top in enumerate(layer.spec.top):
            ports = readers[_Port(number, index)]
            weight = weights[index] if index < len(weights) else 0
            count = len(ports) + 1 if weight else len(ports)
            if count < 2:
                continue
            name = f"{top}_{layer.spec.name}_{index}_split"
            tops = [f"{name}_{branch}" for branch in range(count)]
            split = pb.LayerParameter(name=name, type="Split", bottom=[top], top=tops)
            split.phase = layer.spec.phase
            if weight:  # the loss counts as the first reader
                split.loss_weight.extend([weight] + [0] * len(ports))
                weights[index] = 0
            for port, branch in zip(ports, tops[count - len(ports) :], strict=True):
                layers[port.layer].spec.bottom[port.index] = branch
            result.append(Declaration(split, layer.place))
    return result


def _readers(layers: Sequence[Declaration]) -> defaultdict[_Port, list[_Port]]:
    writers: dict[str, _Port] = {}
    readers: defaultdict[_Port, list[_Port]] = defaultdict(list)
    for number, layer in enumerate(layers):
        bottoms = layer.spec.bottom
        for index, bottom in enumerate(bottoms):
            if bottom not in writers:
                is_late = any(bottom in later.spec.top for later in layers[number + 1 :])
                hint = " Layers run in file order." if is_late else did_you_mean(bottom, writers)
                message = f'no earlier layer of this phase has the top "{bottom}".{hint}'
                raise layer.error(message, "bottom", index)
            readers[writers[bottom]].append(_Port(number, index))
        for index, top in enumerate(layer.spec.top):
            if top in writers and bottoms[index : index + 1] != [top]:
                first = layers[writers[top].layer].spec.name
                message = f'layer "{first}" already has the top "{top}". Rename one of them.'
                raise layer.error(message, "top", index)
            writers[top] = _Port(number, index)
    return readers
