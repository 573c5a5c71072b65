"""Builds a net's layers in order, and learns their shapes by recording a forward pass."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod

from ...backends.ir.program import Program
from ...backends.ir.speed import without_collections
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...formats.models.blobs import from_proto
from ...layers.common.python import Registered
from ...layers.core.context import Context
from ...layers.core.host import HostLayer
from ...layers.core.layer import Layer
from ...layers.core.python_blob import NamedBlob
from ...layers.core.registry import layer_types
from ...layers.data.source import Source
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ...protos.foreign import user_classes
from ...protos.unknown_names import REGISTER_HINT
from ...spelling import did_you_mean
from ..log import get_logger
from .graph import Node, Value
from .layer_selection import Declaration
from .parameters import SharedParameters, load_blob

log = get_logger(__name__)

AUTOMATIC = "(automatic)"
"""The name of a loss's top when the prototxt gives it none."""

Classes = Mapping[str, type[Layer]]
"""Layer classes by type, which one net uses in place of the registry's."""


@without_collections()
def assemble(declarations: Sequence[Declaration], context: Context, classes: Classes) -> list[Node]:
    """Build the layers. This compiles nothing, and allocates only blobs that are given inline."""
    ops, shared = Program(), SharedParameters()
    latest: dict[str, tuple[Value, Tensor]] = {}
    overwritten = _overwritten(declarations)
    nodes, memory = list[Node](), 0
    for declaration in declarations:
        spec = declaration.spec
        log.info("Creating Layer %s", spec.name)
        kind = classes.get(spec.type) or layer_class(spec.type)
        layer = kind(spec, declaration.place, context)
        _check_declaration(layer)
        _log_connections(layer)
        bottoms = [latest[name][0] for name in spec.bottom]
        names = list(spec.top) or ([AUTOMATIC] if layer.is_loss else [])
        for name in names:
            context.blobs.setdefault(name, NamedBlob())
        results = _set_up(layer, [latest[name][1] for name in spec.bottom], ops, shared)

        log.info("Setting up %s", spec.name)
        weights = list(spec.loss_weight) or [float(layer.is_loss)] + [0.0] * len(names)
        tops = []
        for name, result, weight in zip(names, results, weights[: len(names)], strict=True):
            tops.append(Value(name, layer.checked_shape(result.shape), weight, len(nodes)))
            latest[name] = tops[-1], result
            context.blobs[name].reshape(*result.shape)
            memory += 4 * prod(result.shape)
            log.info(
                "Top shape: %s(%d)", "".join(f"{n} " for n in result.shape), prod(result.shape)
            )
            if weight:
                log.info("    with loss weight %g", weight)
        log.info("Memory required for data: %d", memory)
        for bottom in bottoms:
            bottom.reader = len(nodes)
        for top in tops:
            if layer.shares_bottom and top.name not in overwritten:
                top.shares = bottoms[0].origin
                context.blobs[top.name].data_memory = context.blobs[bottoms[0].name].data_memory
        is_fed = isinstance(layer, Source) and layer.takes_input
        nodes.append(Node(len(nodes), layer, bottoms, tops, is_fed))
    return nodes


def _set_up(
    layer: Layer, bottoms: Sequence[Tensor], ops: Program, shared: SharedParameters
) -> Sequence[Tensor]:
    """Set up a layer and return its tops, of which only the shapes matter."""
    named = layer.context.blobs
    ports = [named[name] for name in layer.spec.bottom], [named[name] for name in layer.spec.top]
    if isinstance(layer, HostLayer):
        layer.prepare(*ports)
        layer.reshape(*ports)
    layer.setup([bottom.shape for bottom in bottoms])
    shared.configure(layer)
    _load_inline_blobs(layer)
    if isinstance(layer, HostLayer):
        return [Tensor.dense(top.plain_shape) for top in ports[1]]
    return layer.record(ops, bottoms or layer.input_tensors).tops


def _overwritten(declarations: Sequence[Declaration]) -> set[str]:
    """Return the blob names that in-place layers write."""
    counts = Counter(top for declaration in declarations for top in declaration.spec.top)
    return {name for name, count in counts.items() if count > 1}


def layer_class(kind: str) -> type[Layer]:
    return Registered if kind in user_classes else layer_types()[kind]


def check_types(
    declarations: Sequence[Declaration], net: pb.NetParameter, more_types: Iterable[str] = ()
) -> None:
    """If a type of these layers is unknown, the error lists those of the net's other phases too."""
    given = {*user_classes, *more_types}
    rest = (layer for layer in declarations if layer.spec.type not in given)
    if not (unknown := [layer for layer in rest if layer.spec.type not in layer_types()]):
        return
    known = {*layer_types(), *given}
    in_any_phase = [spec.type for spec in net.layer if spec.type and spec.type not in known]
    first, *others = dict.fromkeys([unknown[0].spec.type, *in_any_phase])
    hint = did_you_mean(first, sorted(known))
    message = f'unknown layer type "{first}".{hint}'
    if others:
        message += f" Also unknown: {', '.join(others)}."
    if others or not hint or unknown[0].spec.unknown_fields:
        message += REGISTER_HINT
    raise unknown[0].error(message if first else "it has no type.", "type")


def _check_declaration(layer: Layer) -> None:
    spec = layer.spec
    bottoms, tops = len(spec.bottom), len(spec.top) or int(layer.is_loss)
    for count, allowed, what in (
        (bottoms, layer.bottom_count, "bottom"),
        (tops, layer.top_count, "top"),
    ):
        if count not in allowed:
            raise layer.error(f"{spec.type} takes {allowed} {what}(s), but has {count}.")
    if len(spec.loss_weight) not in (0, tops):
        raise layer.error(f"give loss_weight for all {tops} tops, or for none.", "loss_weight")
    if len(spec.propagate_down) not in (0, bottoms):
        message = f"give propagate_down for all {bottoms} bottoms, or for none."
        raise layer.error(message, "propagate_down")
    for name in given_fields(spec):
        if (
            name.endswith("_param")
            and name not in layer.settings
            and not isinstance(layer, Registered)
        ):
            layer.warn(f"{name} has no effect on a {spec.type} layer.", name)
    if spec.loss_param.class_weight and spec.type != "SoftmaxWithLoss":
        raise layer.error("only SoftmaxWithLoss takes class_weight.", "loss_param")


def _log_connections(layer: Layer) -> None:
    bottoms = layer.spec.bottom
    for bottom in bottoms:
        log.info("%s <- %s", layer.name, bottom)
    for index, top in enumerate(layer.spec.top):
        is_in_place = bottoms[index : index + 1] == [top]
        log.info("%s -> %s%s", layer.name, top, " (in-place)" if is_in_place else "")


def _load_inline_blobs(layer: Layer) -> None:
    given = layer.spec.blobs
    if len(given) not in (0, len(layer.blobs)):
        raise layer.error(f"it has {len(layer.blobs)} parameters, but {len(given)} blobs.", "blobs")
    for index, proto in enumerate(given):
        try:
            stored = from_proto(proto)
        except CupressoError as error:
            raise layer.error(str(error), "blobs") from error
        load_blob(layer, index, stored, "the prototxt")
    del given[:]
