"""A net's own fields `input`, `input_shape` and `input_dim`, which an Input layer has replaced."""

import logging

from ...errors import CupressoError
from .. import caffe_pb2 as pb
from ..place import Moves, SourceLocation

log = logging.getLogger(__name__)


def upgrade_inputs(net: pb.NetParameter, place: SourceLocation) -> None:
    if shapes := _shapes(net, place):
        layer = pb.LayerParameter(name="input", type="Input", top=net.input)
        layer.input_param.shape.extend(shapes)
        place.record_moves(_moves(net))
        net.layer.insert(0, layer)
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)


def _shapes(net: pb.NetParameter, place: SourceLocation) -> list[pb.BlobShape]:
    count = len(net.input)
    if not net.input_shape and not net.input_dim:
        if count:  # Old weight files name their inputs in this way.
            message = (
                "%s: an input with no input_shape or input_dim has no effect outside caffe.dnn."
            )
            log.warning(message, place.child("input"))
        return []
    field, each = ("input_shape", 1) if net.input_shape else ("input_dim", 4)
    given = len(getattr(net, field))
    rule = f"each input takes {each} of {field}, and there are {given} for {count} input(s)"
    if given < each * count:
        hint = " For another number of axes, use input_shape { dim: ... }." if each == 4 else ""
        raise CupressoError(f"{place.child(field)}: {rule}.{hint}")
    if given > each * count:
        log.warning("%s: %s. The rest have no effect.", place.child(field, each * count), rule)
    if not net.input_shape:
        return [pb.BlobShape(dim=net.input_dim[4 * top : 4 * top + 4]) for top in range(count)]
    if net.input_dim:
        log.warning("%s: input_dim has no effect beside input_shape.", place.child("input_dim"))
    return net.input_shape[:count]


def _moves(net: pb.NetParameter) -> Moves:
    moves: Moves = {(("layer", n + 1),): (("layer", n),) for n in range(len(net.layer))}
    new, settings = ("layer", 0), ("input_param", 0)
    moves[new,] = (("input", 0),)
    for index in range(len(net.input)):
        shape = ("input_shape", index) if net.input_shape else ("input_dim", 4 * index)
        moves[new, ("top", index)] = (("input", index),)
        moves[new, settings, ("shape", index)] = (shape,)
        moves.setdefault((new, settings), (shape,))
    return moves
