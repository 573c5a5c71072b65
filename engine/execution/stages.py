"""What a caller asks of a net, and the stages that the executor runs for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from ...backends.ir.program import Program
from ...backends.ir.tensor import Buffer, Tensor
from ...layers.core.host import HostLayer
from ...layers.data.dummy_data import DummyData
from ...layers.data.source import Source
from ..net.graph import Node, Value
from ..net.net import Net

Values = frozenset[Value]
Then = Callable[[Program, Tensor], None]
"""Records what follows a pass, such as the update. It gets the loss."""


@dataclass(frozen=True, eq=False)
class Request:
    """Layers go by their numbers in `Net.nodes`. Its stages are cached by its identity, so keep it.

    What no later layer of the request reads is always kept, as are the net's outputs.

    Attributes:
        layers: Those that run forward.
        backward: Those that then run backward.
        keep: More values that must be readable afterwards.
        keep_gradients: Values whose gradients must be readable afterwards.
        given_gradients: Values whose diff stands in for their loss weight.
        given: If set, only what leads from these values and the inputs to `keep` runs or is kept.
        constants: Weights that seldom change. BatchNorm folds into them, and they are packed once.
        accumulates: Gradients are added to the parameters' diffs, and do not replace them.
        pauses: No stage goes straight on from its forward pass to its backward pass.
        defers_backward: The backward pass is only prepared, and a later call runs it.
        cuts: Layers that must start a stage.
        split: Each layer's passes are segments of their own, so that they can be timed.
        tunes: The back end may time its kernels to choose among them.
    """

    layers: range
    backward: range = range(0)
    keep: Values = frozenset()
    keep_gradients: Values = frozenset()
    given_gradients: Values = frozenset()
    given: Values | None = None
    constants: frozenset[Buffer] | None = None
    accumulates: bool = False
    pauses: bool = False
    defers_backward: bool = False
    cuts: Collection[int] = frozenset()
    then: Then | None = None
    split: bool = False
    tunes: bool = False


@dataclass(frozen=True)
class HostStage:
    """One layer that runs in NumPy."""

    node: Node
    runs_backward: bool
    is_first: bool = False

    @property
    def nodes(self) -> tuple[Node]:
        return (self.node,)


@dataclass(frozen=True)
class Backward:
    """The backward pass of a fused stage. The sets of values name gradients."""

    nodes: tuple[Node, ...]  # from the top down
    given: tuple[Value, ...]  # read from the diffs
    stored: tuple[Value, ...]  # for other stages
    observed: tuple[Value, ...]  # for the caller alone
    overwrites: bool  # the diffs of all parameters, with zeros where it has no gradient

    @cached_property
    def kept(self) -> Values:
        return frozenset((*self.stored, *self.observed))


@dataclass(frozen=True)
class FusedStage:
    """Layers that are recorded as one program. Requests that agree on a stage share its plans."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...] = ()
    stored: tuple[Value, ...] = ()  # for other stages, or as the result
    observed: tuple[Value, ...] = ()  # for the caller alone, which changes no other bit
    weighted_by_diff: Values = frozenset()
    backward: Backward | None = None
    pauses: bool = False  # between its forward and its backward pass
    is_first: bool = False  # it starts the sum of the losses
    is_last: bool = False  # it counts the pass and records `then`
    ends_at_pause: bool = False  # and not after its backward pass
    then: Then | None = None
    constants: frozenset[Buffer] | None = field(default=None, repr=False)
    split: bool = False
    tunes: bool = False

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, entry.name) for entry in fields(self)))

    @cached_property
    def kept(self) -> Values:
        return frozenset((*self.stored, *self.observed))

    @cached_property
    def tops(self) -> list[Value]:
        """Those that it computes."""
        return [top for node in self.nodes if not node.is_fed for top in node.tops]

    @cached_property
    def batch_sources(self) -> list[Source]:
        """The data layers that read batches of their own."""
        return [x.layer for x in self.nodes if isinstance(x.layer, Source) and not x.is_fed]

    @cached_property
    def generators(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.layer, DummyData)]


Stage = HostStage | FusedStage


def compile_request(net: Net, request: Request) -> list[Stage]:
    """Return the stages in forward order. The backward pass takes them in reverse."""
    nodes = _needed_nodes(net, request)
    groups: list[list[Node]] = []
    for node in nodes:
        if not groups or node.number in request.cuts or _is_host(node) or _is_host(groups[-1][0]):
            groups.append([])
        groups[-1].append(node)

    stages: list[Stage] = []
    running, overwrites = {node.number for node in nodes}, not request.accumulates
    for group in reversed(groups):
        if _is_host(node := group[0]):
            stages.append(HostStage(node, node.runs_backward and node.number in request.backward))
            continue
        stage = fused_stage(net, group, running, request)
        if backward := backward_of(net, group, request, overwrites):
            overwrites = False
            # Only the last stage can go straight on to its backward pass.
            pauses = bool(stages) or request.pauses or request.defers_backward
            stage = replace(stage, backward=backward, pauses=pauses)
        stages.append(stage)
    stages.reverse()
    return _with_ends(stages, request)


def fused_stage(
    net: Net, nodes: Sequence[Node], running: Collection[int], request: Request
) -> FusedStage:
    """Return the forward pass of `nodes`, among the layers that are `running`."""
    inside, given = {node.number for node in nodes}, request.given
    tops = [top for node in nodes for top in node.tops]

    def is_computed(value: Value) -> bool:
        is_outside = net.nodes[value.writer].is_fed or value in (given or ())
        return value.writer in inside and not is_outside

    def leaves(value: Value) -> bool:
        if given is None:
            return value.reader not in inside
        return value in request.keep or (value.reader in running and value.reader not in inside)

    def computed(values: Iterable[Value]) -> tuple[Value, ...]:
        """Of values that share their memory, only the first needs storing."""
        origins = dict.fromkeys(value.origin for value in values if is_computed(value))
        return tuple(filter(is_computed, origins))

    read = [bottom for node in nodes for bottom in node.bottoms]
    for node in nodes:
        if node.is_fed:
            is_whole = given is None or isinstance(node.layer, DummyData)
            read += [top for top in node.tops if is_whole or top in (given or ())]
    stored = computed(filter(leaves, tops))
    observed = computed(top for top in tops if top in request.keep and top.origin not in stored)
    return FusedStage(
        tuple(nodes),
        inputs=tuple(value for value in dict.fromkeys(read) if not is_computed(value)),
        stored=stored,
        observed=observed,
        weighted_by_diff=frozenset(x for x in request.given_gradients if x.loss_weight) & {*tops},
        constants=request.constants,
        split=request.split,
        tunes=request.tunes,
    )


def backward_of(
    net: Net, nodes: Sequence[Node], request: Request, overwrites: bool
) -> Backward | None:
    """Return the backward pass of those of `nodes` that the request runs backward, if any."""
    chosen = [x for x in reversed(nodes) if _needs_gradients(x) and x.number in request.backward]
    inside = {node.number for node in chosen}
    given, stored, observed = list[Value](), list[Value](), list[Value]()
    for node in chosen:
        for top in node.tops:
            comes_from_outside = top.gets_gradient and top.reader not in inside
            if comes_from_outside or (top in request.given_gradients and not top.gets_gradient):
                given.append(top)
        for bottom in (x for x in node.bottoms if x.gets_gradient):
            if bottom.writer not in inside and _needs_gradients(net.nodes[bottom.writer]):
                stored.append(bottom)
            elif bottom in request.keep_gradients:
                observed.append(bottom)
    if not chosen:
        return None
    return Backward(tuple(chosen), tuple(given), tuple(stored), tuple(observed), overwrites)


def _needed_nodes(net: Net, request: Request) -> list[Node]:
    nodes = net.nodes[request.layers.start : request.layers.stop]
    if request.given is None:
        return nodes
    needed, chosen = set(request.keep), []
    for node in reversed(nodes):
        if any(top in needed and top not in request.given for top in node.tops):
            chosen.append(node)
            needed.update(node.bottoms)
    return chosen[::-1]


def _with_ends(stages: list[Stage], request: Request) -> list[Stage]:
    """Mark the stage that runs first, and the one that runs last, which has to be fused."""
    if stages:
        stages[0] = replace(stages[0], is_first=True)
    order = list(range(len(stages)))
    if not request.defers_backward:
        order += [n for n in reversed(order) if has_backward(stages[n])]
    if order and not request.pauses and isinstance(last := stages[order[-1]], FusedStage):
        stages[order[-1]] = replace(
            last, is_last=True, then=request.then, ends_at_pause=request.defers_backward
        )
        return stages
    ending = FusedStage((), is_first=not stages, is_last=True, then=request.then)
    return [*stages, ending]


def has_backward(stage: Stage) -> bool:
    return stage.runs_backward if isinstance(stage, HostStage) else stage.backward is not None


def _needs_gradients(node: Node) -> bool:
    return node.runs_backward and not isinstance(node.layer, Source)


def _is_host(node: Node) -> bool:
    return isinstance(node.layer, HostLayer)
