"""Winograd convolution: 3x3 with a quarter of the multiplications, 5x5 and up with a sixth."""

from dataclasses import replace
from math import prod

from ...ir.geometry import ConvGeometry, divide_up
from ...ir.ops import Convolve, ConvolveGradients
from ...ir.tensor import Tensor
from ..codegen.kernel import Launch, even_block
from ..kernels.epilogues import epilogue_as_map, lower_epilogue
from ..kernels.maps import assign
from ..machine import Machine
from .forward import WinogradForward, checking_scratch, prepare_checks
from .kernels import WinogradBackward
from .partition import partition_backward
from .problem import GROUP, Problem

# With fewer channels the transforms cost more than the smaller GEMMs save.
_MIN_CHANNELS = 8
# Above this many floats, fetching the transformed weights costs more than a few tiles save.
_CACHED = 1 << 18
# The most floats in a transformed large kernel. Each thread needs as many for the gradient.
_MAX_TRANSFORMED = 1 << 24
# In multiply-adds: to transform one value of a tile, and to bring one weight from memory.
_TRANSFORM_COST, _FETCH_COST = 4, 4


def is_applicable(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> bool:
    window = geometry.window
    if geometry.direct or not window.stride == window.dilation == (1, 1):
        return False
    problem = Problem.of(batch, weights, geometry, machine)
    side = window.kernel[0]
    if not 3 <= side == window.kernel[1] or min(problem.inputs, problem.outputs) < _MIN_CHANNELS:
        return False
    tiles, transformed = (
        batch * problem.image_tiles,
        problem.points * problem.depth * problem.outputs,
    )
    # A kernel that stands for an InnerProduct leaves its tiles nearly empty.
    products = problem.image_tiles * problem.points * problem.cuts**2
    direct = prod(window.output) * side**2
    # Small weights use Winograd at any input size, so that a new size needs no other kernel.
    if side in (3, 5):
        return transformed <= _CACHED or (2 * tiles >= GROUP and products <= direct)
    return 2 * products <= direct and tiles >= GROUP and transformed <= _MAX_TRANSFORMED


def beats_bfloat16(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> bool:
    """Return whether it is faster in float32 than direct convolution is in bfloat16."""
    problem, window = Problem.of(batch, weights, geometry, machine), geometry.window
    tiles, matrix = batch * problem.image_tiles, problem.depth * problem.outputs
    transforms = _TRANSFORM_COST * (problem.depth + problem.outputs)
    cost = problem.points * (tiles * (matrix + transforms) + _FETCH_COST * matrix)
    return 2 * cost < batch * prod(window.output) * window.taps * problem.inputs * problem.outputs


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    problem = Problem.of(op.x.shape[0], op.weights, op.geometry, machine)
    tiles = problem.batch * problem.image_tiles
    per_task = even_block(tiles, min(GROUP, divide_up(tiles, 2)))
    tiling, scratch = problem.tiling(per_task)
    placing, scratch = checking_scratch(problem, scratch)
    fused = op.epilogue if problem.groups == 1 else None
    epilogue_spec, epilogue_arguments = lower_epilogue(fused)
    kernel = WinogradForward(problem.kernel, problem.widths, epilogue_spec)
    launches = []
    for group in range(problem.groups):
        weights = problem.transformed(problem.part(op.weights, group, 0), False)
        checks, measuring = prepare_checks(problem, weights.taps)
        images = {"x": problem.part(op.x, group), "y": problem.part(op.target, group)}
        arguments = {**tiling, **weights.arguments, **checks, **images, **epilogue_arguments}
        arguments |= placing
        launches += [
            *weights.launches,
            *measuring,
            Launch(kernel, arguments, divide_up(tiles, per_task), ["y"], scratch),
        ]
    return launches + ([] if fused else epilogue_as_map(op.epilogue, op.target, op.target))


def as_convolution(op: ConvolveGradients) -> tuple[Convolve, list[Launch]]:
    """Rewrite a deconvolution of stride 1 as a convolution, with launches that flip its weights."""
    assert op.target is not None
    window, groups = op.geometry.window, op.geometry.groups
    inputs, outputs = op.weights.shape[0] // groups, op.weights.shape[1]
    flipped = Tensor.dense((groups * outputs, inputs, *window.kernel))
    launches = [
        assign(
            flipped.narrow(0, group * outputs, outputs).transpose(1, 0, 2, 3),
            op.weights.narrow(0, group * inputs, inputs)[:, :, ::-1, ::-1],
        )
        for group in range(groups)
    ]
    pad = tuple(side - 1 - pad for side, pad in zip(window.kernel, window.pad, strict=True))
    window = replace(window, input=window.output, output=window.input, pad=pad)
    geometry = ConvGeometry(window, groups)
    return Convolve(op.target, op.dy, flipped, geometry, epilogue=op.epilogue), launches


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    problem = Problem.of(op.dy.shape[0], op.weights, op.geometry, machine)
    fused = op.epilogue if problem.groups == 1 else None
    epilogue_spec, epilogue_arguments = lower_epilogue(fused)
    wanted = op.target is not None, op.x is not None
    kernel = WinogradBackward(problem.kernel, problem.widths, epilogue_spec, *wanted)
    partitions = partition_backward(problem, *wanted, machine.threads)

    launches: list[Launch] = []
    for group in range(problem.groups):
        arguments = {**epilogue_arguments, "dy": problem.part(op.dy, group)}
        summing = []
        if op.target is not None:
            weights = problem.transformed(problem.part(op.weights, group, 0), True)
            arguments |= {**weights.arguments, "dx": problem.part(op.target, group)}
            launches += weights.launches
        if op.x is not None and op.weight_gradient is not None:
            partials = problem.at_taps(partitions[-1].slots, problem.depth, problem.outputs)
            arguments |= {"x": problem.part(op.x, group), "partials": partials}
            summing = problem.summed(problem.part(op.weight_gradient, group, 0), partials)
        launches += [*(partition.launch(kernel, arguments) for partition in partitions), *summing]
    if op.target is not None and fused is None:
        launches += epilogue_as_map(op.epilogue, op.target, op.target)
    return launches
