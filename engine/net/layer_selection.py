"""Which layers of a prototxt a net has, given its phase, level and stages."""

from dataclasses import dataclass

from ...errors import CupressoError, about_layer
from ...protos import caffe_pb2 as pb
from ...protos.place import SourceLocation
from ...protos.prototxt import Parsed


@dataclass(frozen=True)
class Declaration:
    """A layer as the prototxt declares it. `spec` is the net's own copy."""

    spec: pb.LayerParameter
    place: SourceLocation
    number: int = -1  # in the file

    def error(self, message: str, field: str = "", index: int = 0) -> CupressoError:
        place = self.place.child(field, index) if field else self.place
        return CupressoError(about_layer(place, self.spec.name, message))


def select_layers(net: Parsed[pb.NetParameter], state: pb.NetState) -> list[Declaration]:
    chosen = []
    for index, given in enumerate(net.message.layer):
        layer = Declaration(pb.LayerParameter(), net.place.child("layer", index), index)
        layer.spec.CopyFrom(given)
        if given.include and given.exclude:
            raise layer.error("give either include rules or exclude rules, not both.", "exclude")
        meets_a_rule = any(_meets(state, rule) for rule in given.include or given.exclude)
        if meets_a_rule == bool(given.include):
            if not given.HasField("phase"):
                layer.spec.phase = state.phase
            chosen.append(layer)
    return chosen


def _meets(state: pb.NetState, rule: pb.NetStateRule) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and all(stage in state.stage for stage in rule.stage)
        and not any(stage in state.stage for stage in rule.not_stage)
    )
