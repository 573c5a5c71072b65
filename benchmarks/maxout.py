"""Maxout beside a ReLU over the same input, forward and backward."""

from collections.abc import Callable, Sequence
from functools import partial

from driver import Driver
from results import Row, Rows, figure, table

from cupresso.backends.cpu import CpuBackend
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor, channels_last
from cupresso.backends.plan import Plan, Workspace
from cupresso.engine.net.net import Net
from cupresso.layers.core.context import Session
from cupresso.layers.core.layer import BackwardContext
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net

CASES = ["128x120x21x21", "128x120x6x6", "100x1200"]
_PIECES = 2, 3, 4, 5


def measure(case: str, driver: Driver) -> Row:
    start = partial(driver.start, "maxout:forward_and_backward", shape=[*map(int, case.split("x"))])
    workers = {"relu": start(kind='"ReLU"')}
    for pieces in _PIECES:
        workers[f"maxout{pieces}"] = start(kind=f'"Maxout" maxout_param {{ pieces: {pieces} }}')
    return {"milliseconds": driver.milliseconds(workers)}


def forward_and_backward(shape: Sequence[int], kind: str) -> Callable[[], None]:
    """No public interface runs a layer alone, in the layout that it has after a convolution."""
    shape = tuple(shape)
    text = f'layer {{ type: "Input" top: "x" input_param {{ shape {{ dim: {list(shape)} }} }} }}'
    text += f'layer {{ bottom: "x" top: "y" type: {kind} }}'
    backend, ops, order = CpuBackend(), Program(), channels_last(len(shape))
    layer = Net(parse_net(text), pb.NetState(phase=pb.TRAIN), Session(backend)).layers[1]
    x = Tensor.dense(shape, order=order, persistent=True)
    forward = layer.record(ops, [x])
    y = ops.keep(*forward.tops)
    dy = Tensor.dense(y.shape, order=order, persistent=True)
    for dx in layer.backward(ops, BackwardContext([x], [y], [dy], forward.saved)):
        assert dx is not None
        ops.keep(dx)
    for tensor in (x, dy):
        backend.write(tensor, 1)
    return Plan(ops, Workspace(backend)).run


def tables(rows: Rows) -> str:
    lines = []
    for case, row in rows.items():
        times = row["milliseconds"]
        ratios = [f"{times['relu'] / times[f'maxout{pieces}']:.2f}" for pieces in _PIECES]
        lines.append([case, figure(times["relu"]), *ratios])
    return table(["Input", "ReLU's ms", *(f"Speed ratio, {n} pieces" for n in _PIECES)], lines)
