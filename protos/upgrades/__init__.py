"""Bring old nets and solvers into today's form, so that nothing else has to know the old ones.

Each step changes the message in place, and records the moved fields in the SourceLocation.
"""

import logging
from collections.abc import Iterator

from ...errors import CupressoError, about_layer
from .. import caffe_pb2 as pb
from ..place import SourceLocation
from .inputs import upgrade_inputs
from .v0 import upgrade_v0
from .v1 import upgrade_v1

log = logging.getLogger(__name__)

_SOLVER_TYPES = {
    name.upper(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
}


def upgrade_net(net: pb.NetParameter, place: SourceLocation) -> None:
    if net.layers and net.layer:
        raise CupressoError(
            f'{place.child("layers")}: the net has old "layers" blocks as well as "layer" blocks, '
            f"such as at {place.child('layer')}. Use one kind; upgrade_net_proto_text converts "
            "a net that has only the old."
        )
    if any(layer.HasField("layer") for layer in net.layers):
        upgrade_v0(net, place)
    if net.layers:
        upgrade_v1(net, place)
    upgrade_inputs(net, place)
    _freeze_batch_statistics(net, place)


def upgrade_solver(solver: pb.SolverParameter, place: SourceLocation) -> None:
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            message = "give either type or solver_type, not both."
            raise CupressoError(f"{place.child('solver_type')}: {message}")
        solver.type = _SOLVER_TYPES[solver.SolverType.Name(solver.solver_type)]
        solver.ClearField("solver_type")
        place.record_moves({(("type", 0),): (("solver_type", 0),)})
    for net, net_place in inline_nets(solver, place):
        upgrade_net(net, net_place)


def inline_nets(
    solver: pb.SolverParameter, place: SourceLocation
) -> Iterator[tuple[pb.NetParameter, SourceLocation]]:
    """Yield the nets that are written out in the solver's own file."""
    for field in ("net_param", "train_net_param"):
        if solver.HasField(field):
            yield getattr(solver, field), place.child(field)
    for index, net in enumerate(solver.test_net_param):
        yield net, place.child("test_net_param", index)


def _freeze_batch_statistics(net: pb.NetParameter, place: SourceLocation) -> None:
    """Freeze the three `param` blocks that BatchNorm once needed to protect its statistics."""
    for index, layer in enumerate(net.layer):
        if layer.type != "BatchNorm" or len(layer.param) != 3:
            continue
        if any(param.HasField("lr_mult") and param.lr_mult for param in layer.param):
            where = place.child("layer", index).child("param")
            fact = "lr_mult has no effect, since the statistics are not learnt."
            log.warning("%s", about_layer(where, layer.name, fact))
        for param in layer.param:
            param.lr_mult = param.decay_mult = 0
