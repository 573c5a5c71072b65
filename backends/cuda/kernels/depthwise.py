"""Convolutions whose groups are too thin for a GEMM's tile. See depthwise.cuh."""

from dataclasses import dataclass, field

from ...ir.geometry import ConvGeometry, Window, divide_up
from ...ir.ops import WRITTEN, Op, Reduce, Reduction
from ...ir.tensor import Tensor
from ..codegen.formulas import epilogue_lanes
from ..codegen.index_space import divisor
from ..codegen.kernel import ELEMENT_TYPES, Kernel, Launch, Pointer, Struct, indexable
from ..codegen.windows import at_least_planar, planar_axes
from . import reductions
from .outputs import RowProduct

_MAX_THIN_CHANNELS = 4
_WANTED_THREADS = 2**17
_MIN_SPLIT_PIXELS = 32


@dataclass(frozen=True, eq=False)
class ThinConvolve(RowProduct):
    """`filters` is (groups, columns, *kernel, channels of a group of `x`)."""

    x: Tensor
    filters: Tensor
    window: Window


@dataclass(frozen=True, eq=False)
class ThinWeightGradient(Op):
    """`partials` is (splits, *kernel, channels of a group of `x`, channels of `dy`)."""

    partials: Tensor = field(metadata=WRITTEN)
    x: Tensor
    dy: Tensor
    geometry: ConvGeometry


def is_thin(groups: int, channels: int) -> bool:
    return groups > 1 and channels <= _MAX_THIN_CHANNELS


def lower_weight_gradient(x: Tensor, dy: Tensor, dw: Tensor, geometry: ConvGeometry) -> list[Op]:
    target, pixels = dw.transpose(*range(2, dw.rank), 1, 0), dy.size // dy.shape[1]
    wanted = _WANTED_THREADS * _gradient_lanes(x, dy, geometry.groups) // dw.size
    splits = max(min(wanted, pixels // _MIN_SPLIT_PIXELS), 1)
    partials = Tensor.dense((divide_up(pixels, divide_up(pixels, splits)), *target.shape))
    total = Reduce(target[None], Reduction.SUM, partials, (0,))
    return [ThinWeightGradient(partials, x, dy, geometry), reductions.lower([total])]


def launch_forward(op: ThinConvolve) -> Launch:
    kernel = Kernel("convolve_depthwise", "output.cuh", "depthwise.cuh")
    groups, columns, *_, inputs = op.filters.shape
    group_stride, column_stride, *tap_strides, channel_stride = op.filters.strides
    is_depthwise = columns == inputs == group_stride == 1
    lanes = epilogue_lanes(groups, op.epilogue, op.target, op.x, op.filters) if is_depthwise else 1
    count = indexable(op.lines.size * groups * columns)
    windows = _windows(op.window, groups, inputs, columns)
    filters = Struct(
        f"ThinFilters<{ELEMENT_TYPES[op.filters.buffer.dtype]}, {max(op.window.rank, 2)}>",
        data=Pointer(op.filters, lanes=lanes),
        group_stride=group_stride,
        column_stride=column_stride,
        channel_stride=channel_stride,
        tap_strides=planar_axes(tap_strides, 0),
    )
    kernel.declare("count", count)
    kernel.declare("windows", windows)
    kernel.declare("x", Pointer(op.x, lanes=lanes))
    kernel.declare("filters", filters)
    op.declare_output(kernel, lanes)
    arguments = "thread_number(block), count, windows, x, filters, output, epilogue"
    kernel.write(f"convolve_thin<{lanes}>({arguments});")
    return kernel.launch_for_each(count // lanes)


def launch_weight_gradient(op: ThinWeightGradient) -> Launch:
    kernel, groups = Kernel("depthwise_weight_gradient", "depthwise.cuh"), op.geometry.groups
    lanes, pixels = _gradient_lanes(op.x, op.dy, groups), op.dy.size // op.dy.shape[1]
    channels = op.x.shape[1] // groups, op.dy.shape[1] // groups
    kernel.declare("count", op.partials.size)
    kernel.declare("windows", _windows(op.geometry.window, groups, *channels))
    kernel.declare("pixels", pixels)
    kernel.declare("length", divide_up(pixels, op.partials.shape[0]))
    kernel.declare("x", Pointer(op.x, lanes=lanes))
    kernel.declare("dy", Pointer(op.dy, lanes=lanes))
    kernel.declare("partials", Pointer(op.partials, writable=True, lanes=lanes))
    arguments = "thread_number(block), count, windows, pixels, length, x, dy, partials"
    kernel.write(f"thin_weight_gradient<{lanes}>({arguments});")
    return kernel.launch_for_each(op.partials.size // lanes)


def _gradient_lanes(x: Tensor, dy: Tensor, groups: int) -> int:
    return epilogue_lanes(groups, None, x, dy) if x.shape[1] == dy.shape[1] == groups else 1


def _windows(window: Window, groups: int, inputs: int, outputs: int) -> Struct:
    window = at_least_planar(window)
    return Struct(
        f"Windows<{window.rank}>",
        input=window.input,
        output=[divisor(size) for size in window.output],
        kernel=[divisor(size) for size in window.kernel],
        taps=window.kernel,
        stride=window.stride,
        pad=window.pad,
        dilation=window.dilation,
        in_channels=groups * inputs,
        out_channels=divisor(groups * outputs),
        group_inputs=divisor(inputs),
        group_outputs=divisor(outputs),
    )
