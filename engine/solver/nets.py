"""Which nets a solver file names, and in which state each is built."""

import os
from collections.abc import Iterator

from ...errors import CupressoError
from ...layers.core.context import Session, Shard
from ...layers.core.registry import layer_types
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ...protos.prototxt import Parsed, read_net
from ..log import get_logger
from ..net.net import Net

log = get_logger(__name__)

_TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")


NetSource = tuple[Parsed[pb.NetParameter], pb.NetState]


def build_train_net(
    solver: Parsed[pb.SolverParameter], session: Session, shard: Shard | None = None
) -> Net:
    return Net(*train_source(solver), session, shard)


def build_test_nets(solver: Parsed[pb.SolverParameter], session: Session) -> list[Net]:
    return [Net(*source, session) for source in test_sources(solver)]


def train_source(solver: Parsed[pb.SolverParameter]) -> NetSource:
    given = [name for name in _TRAIN_FIELDS if name in given_fields(solver.message)]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise CupressoError(
            f"{solver.place}: expected one of {', '.join(_TRAIN_FIELDS)}, but found {found}."
        )
    source = _net_source(solver, given[0], None, "training net")
    return source, _state(pb.TRAIN, source, solver.message.train_state)


def test_sources(solver: Parsed[pb.SolverParameter]) -> Iterator[NetSource]:
    """Yield a net for each test_iter: inline nets, then files, then copies of the train net."""
    spec, place = solver.message, solver.place
    origins: list[tuple[str, int | None]] = [
        (field, index)
        for field in ("test_net_param", "test_net")
        for index in range(len(getattr(spec, field)))
    ]
    for field in given_fields(spec).keys() & {"net", "net_param"}:
        origins += [(field, None)] * (len(spec.test_iter) - len(origins))
    if len(origins) != len(spec.test_iter):
        raise CupressoError(
            f"{place.child('test_iter')}: give one test_iter for each test net. There are "
            f"{len(origins)} test nets and {len(spec.test_iter)} of test_iter."
        )
    if len(spec.test_state) not in (0, len(origins)):
        message = f"give test_state for all {len(origins)} test nets, or for none."
        raise CupressoError(f"{place.child('test_state')}: {message}")
    if origins and spec.test_interval <= 0:
        message = "test_iter needs a test_interval of at least 1."
        raise CupressoError(f"{place.child('test_iter')}: {message}")
    if spec.test_interval and not origins:
        log.warning("%s: without test_iter, nothing is tested.", place.child("test_interval"))

    for number, (field, index) in enumerate(origins):
        source = _net_source(solver, field, index, f"test net (#{number})")
        extra = spec.test_state[number] if spec.test_state else pb.NetState()
        yield source, _state(pb.TEST, source, extra)


def _net_source(
    solver: Parsed[pb.SolverParameter], field: str, index: int | None, role: str
) -> Parsed[pb.NetParameter]:
    value = getattr(solver.message, field)
    value = value if index is None else value[index]
    place = solver.place.child(field, index or 0)
    if isinstance(value, pb.NetParameter):
        log.info("Creating %s specified in %s.", role, field)
        return Parsed(value, place)
    log.info("Creating %s from %s file: %s", role, field, value)
    try:
        return read_net(value, layer_types())
    except CupressoError as error:
        if os.path.isfile(value):
            raise
        raise CupressoError(f"{place}: {error}") from error


def _state(
    phase: "pb.Phase.ValueType", net: Parsed[pb.NetParameter], extra: pb.NetState
) -> pb.NetState:
    state = pb.NetState(phase=phase)
    state.MergeFrom(net.message.state)
    state.MergeFrom(extra)
    return state
