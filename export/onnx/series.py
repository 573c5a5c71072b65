"""Converters of the layers that pool the responses of fixed kernels over time."""

from ...protos import caffe_pb2 as pb
from .arithmetic import masked
from .graph import Graph, LayerContext, converts

_Statistic = pb.RocketPoolingParameter


@converts("RocketPooling")
def _rocket_pooling(g: Graph, ctx: LayerContext) -> str:
    real, count = _real_steps(g, ctx)
    excess = g.add("Sub", g.add("Unsqueeze", ctx.x, [1]), ctx.weights[0][None, :, :, None])
    above = g.add("Mul", g.real(g.add("Greater", excess, 0.0)), real)
    total = _sum(g, above)
    divisor, proportion = g.add("Max", total, 1.0), g.add("Div", total, count)

    def value(statistic: int) -> str:
        if statistic == _Statistic.PROPORTION:
            return proportion
        if statistic == _Statistic.MEAN_EXCESS:
            return g.add("Div", _sum(g, g.add("Mul", excess, above)), divisor)
        if statistic == _Statistic.MEAN_POSITION:
            positions = g.affine(g.add("CumSum", g.filled(g.sizes(ctx.x, 2), 1), 0), 1, -0.5)
            mean = g.add("Div", _sum(g, g.add("Mul", above, positions)), count)
            return g.add("Div", g.add("Sub", mean, g.affine(total, 0.5, 0)), divisor)
        pairs = _sum(g, g.add("Mul", g.cut(above, 3, 1), g.cut(above, 3, 0, -1)))
        return g.add("Div", proportion, g.add("Max", g.add("Sub", total, pairs), 1.0))

    return g.join(*(g.add("Unsqueeze", value(x), [1]) for x in ctx.layer.statistics), axis=1)


@converts("HydraPooling")
def _hydra_pooling(g: Graph, ctx: LayerContext) -> str:
    param, channels = ctx.spec.hydra_pooling_param, ctx.shapes[0][1]
    real, count = _real_steps(g, ctx)
    x = g.reshape(ctx.x, [0, param.group_size, channels // param.group_size, -1])
    is_largest = g.real(g.add("Equal", x, g.add("ReduceMax", x, axes=[1])))
    is_smallest = g.real(g.add("Equal", x, g.add("ReduceMin", x, axes=[1])))
    wins = g.add("Mul", is_largest, g.add("Relu", x))
    losses = g.add("Mul", is_smallest, g.real(g.add("Less", x, -param.margin)))
    means = [g.add("Div", _sum(g, g.add("Mul", each, real)), count) for each in (wins, losses)]
    return g.reshape(g.join(*means, axis=1), [0, 2, channels])


def _real_steps(g: Graph, ctx: LayerContext) -> tuple[str, str]:
    """Return (N, 1, 1, T) with 1 at the steps that are not padding, and (N, 1, 1), their count."""
    ones = g.filled(g.sizes(g.cut(ctx.x, 1, 0, 1)), 1)
    real = g.add("Unsqueeze", masked(g, ctx, ones) if ctx.bottoms[1:] else ones, [1])
    return real, g.add("Max", _sum(g, real), 1.0)


def _sum(g: Graph, x: str) -> str:
    return g.add("ReduceSum", x, [3], keepdims=0)
