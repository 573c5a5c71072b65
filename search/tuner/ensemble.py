"""Chooses the candidates to train on all the data, and merges them into one net."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...protos import caffe_pb2 as pb
from ..candidate.net_builder import NetBuilder
from ..candidate.weights import Weights
from ..model import Model
from .results import Result

_MAX_PER_FAMILY = 2


def choose(results: Sequence[Result], count: int, margin: float) -> list[Result]:
    """Return the best result, and those whose score is too close to tell from the best.

    Different families make different errors, so they are preferred to more of one family. If too
    few results are close, they are repeated, and are then trained with different seeds.
    """
    ranked = sorted((x for x in results if x["status"] == "complete"), key=lambda x: x["score"])
    close = [x for x in ranked if x["score"] <= 1.5 * ranked[0]["score"] + margin]
    seen, keys = Counter[str](), []
    for place, result in enumerate(close):
        keys.append((seen[result["modeltype"]] // _MAX_PER_FAMILY, place))
        seen[result["modeltype"]] += 1
    ordered = [close[place] for _, place in sorted(keys)]
    return (ordered * count)[:count]


def merged(members: Sequence[Model]) -> Model:
    """Return one net that runs the members side by side and averages their outputs."""
    first = members[0].saved
    if len(members) == 1:
        return members[0]
    design, weights = first.design, []
    net = NetBuilder(design.layout, design.coding.outputs, design.coding.task)
    for number, member in enumerate(members):
        prefix = f"member{number}_"
        net.layers += [_renamed(layer, prefix, design.inputs) for layer in member.design.layers]
        weights += [replace(layer, name=prefix + layer.name) for layer in member.saved.weights]
    outputs = [f"member{number}_output" for number in range(len(members))]
    mean = {"eltwise_param": {"coeff": [1 / len(members)] * len(members)}}
    if design.coding.labels:
        x = net.add("Eltwise", *outputs, name="mean", **mean)
        net.add(
            "Softmax", net.add("Log", x, name="scores", log_param={"shift": 1e-30}), name="output"
        )
    else:
        net.add("Eltwise", *outputs, name="output", **mean)
    design = replace(design, layers=net.layers)
    model = Model.of(replace(first, design=design, weights=Weights(weights)))
    model.gpu, model.seed = members[0].gpu, members[0].seed
    return model


def _renamed(layer: pb.LayerParameter, prefix: str, inputs: Sequence[str]) -> pb.LayerParameter:
    copy = pb.LayerParameter()
    copy.CopyFrom(layer)
    copy.name = prefix + layer.name
    for blobs in (copy.bottom, copy.top):
        blobs[:] = [name if name in inputs else prefix + name for name in blobs]
    for param in copy.param:
        if param.name:
            param.name = prefix + param.name
    return copy
