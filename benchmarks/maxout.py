"""`make bench`: Maxout beside a ReLU over the same input, forward and backward."""

import time

from verdicts import report

from cupresso.backends.cpu import CpuBackend
from cupresso.backends.plan import Plan, Workspace
from cupresso.backends.program import Program
from cupresso.backends.tensor import Tensor, channels_last
from cupresso.engine.net import Net
from cupresso.layers.context import Run
from cupresso.layers.layer import BackwardContext
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net

_SHAPES = [(128, 120, 21, 21), (128, 120, 6, 6), (100, 1200)]


def main() -> None:
    for shape in _SHAPES:
        print(f"\nMaxout over {shape}")
        for pieces in (2, 3, 4, 5):
            plans = [
                _plan(shape, x) for x in ('"ReLU"', f'"Maxout" maxout_param {{ pieces: {pieces} }}')
            ]
            laps = [[_seconds(plan) for plan in plans] for _ in range(30)]
            relu, maxout = (sorted(times)[15] for times in zip(*laps, strict=True))
            report(f"speed over ReLU, {pieces} pieces", relu / maxout, "x", 1, relu >= maxout)


def _plan(shape: tuple[int, ...], kind: str) -> Plan:
    text = f'layer {{ type: "Input" top: "x" input_param {{ shape {{ dim: {list(shape)} }} }} }}'
    text += f'layer {{ bottom: "x" top: "y" type: {kind} }}'
    backend, ops, order = CpuBackend(2), Program(), channels_last(len(shape))
    layer = Net(parse_net(text), pb.NetState(phase=pb.TRAIN), Run(backend)).layers[1]
    x = Tensor.dense(shape, order=order, persistent=True)
    forward = layer.record(ops, [x])
    y = ops.keep(*forward.tops)
    dy = Tensor.dense(y.shape, order=order, persistent=True)
    for dx in layer.backward(ops, BackwardContext([x], [y], [dy], forward.saved)):
        assert dx is not None
        ops.keep(dx)
    for tensor in (x, dy):
        backend.write(tensor, 1)
    return Plan(ops, Workspace(backend))


def _seconds(plan: Plan) -> float:
    plan.run()
    start = time.perf_counter()
    plan.run()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
