"""Winograd convolution for weights that no core's cache holds.

There are three launches: the input transform, the GEMMs and the output transform. So the weights
are read once, and even a single small image gives a task for each point of a tile.
"""

from dataclasses import dataclass

from ...ir.geometry import ConvGeometry, divide_up
from ...ir.ops import Convolve, ConvolveGradients, Epilogue
from ...ir.tensor import DType, Tensor
from ..codegen.kernel import Argument, Arguments, Launch, even_block
from ..codegen.llvm_ir import Function
from ..codegen.loop_nest import Axis, task_range
from ..kernels.contraction import Blocked, Contraction, packed_blocks, panel_width
from ..kernels.epilogues import EpilogueSpec, epilogue_as_map, lower_epilogue
from ..kernels.maps import assign
from ..kernels.operands import in_panels
from ..machine import Machine
from .forward import OutputTile, checking_scratch, prepare_checks
from .kernels import StagedKernel
from .problem import Problem, Transformed, skewed

# The floats of transformed weights above which this is used: with few tiles, and with any number.
_LARGE, _HUGE, _FEW_TILES = 1 << 18, 1 << 21, 512
_TASK_FLOATS = 1 << 14
_CHANNEL_BLOCK = 64


def is_applicable(batch: int, weights: Tensor, geometry: ConvGeometry, machine: Machine) -> bool:
    problem = Problem.of(batch, weights, geometry, machine)
    least = _LARGE if batch * problem.image_tiles < _FEW_TILES else _HUGE
    return problem.points * problem.depth * problem.outputs > least


@dataclass(frozen=True)
class WinogradInputTransform(StagedKernel):
    name: str

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        with task_range(code, arguments["per_task"], arguments["tiles"]) as tile:
            start = arguments.pointer("points") + tile * arguments[f"{self.name}_row"]
            side = self.side(code, arguments, self.name, start)
            side.to_winograd(arguments.pointer("images"), tile, code.integer(1))


@dataclass(frozen=True)
class WinogradOutputTransform(StagedKernel):
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x, y = (self.side(code, arguments, name, arguments.pointer("points")) for name in "xy")
        with task_range(code, arguments["per_task"], arguments["tiles"]) as tile:
            OutputTile(self, arguments, x, y, tile).store(tile, self.epilogue_spec)


@dataclass(frozen=True)
class WinogradInputGradient(StagedKernel):
    """A task has a block of channels of one image. The last block takes what is left over."""

    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        x = self.side(code, arguments, "x", arguments.pointer("points"))
        blocks, tiles = arguments["blocks"], arguments["image_tiles"]
        image, block = code.task // blocks, code.task % blocks
        first = block * _CHANNEL_BLOCK
        stop = block.equals(blocks - 1).select(x.channels, first + _CHANNEL_BLOCK)
        with code.loop(image * tiles, (image + 1) * tiles) as tile:
            x.add_tile(arguments.pointer("images"), tile, tile, self.epilogue_spec, (first, stop))


@dataclass(frozen=True)
class WinogradWeightGradient(StagedKernel):
    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        size = arguments["size"]
        with task_range(code, arguments["per_task"], size // self.lanes) as vector:
            sums, taps = (arguments.pointer(x) + vector * self.lanes for x in ("sums", "taps"))
            self.store_taps(sums, arguments["sums_point"], taps, size)


class _Stages:
    """Collects the launches of one convolution. Matrices are (points, rows, columns)."""

    def __init__(self, problem: Problem, has_constant_weights: bool = False) -> None:
        self.problem, self.launches, self._machine = problem, list[Launch](), problem.machine
        self._has_constant_weights = has_constant_weights
        self._tiles = problem.batch * problem.image_tiles
        floats = problem.points * max(problem.depth, problem.outputs)
        per_task = max(1, _TASK_FLOATS // floats)
        self._tasks = divide_up(self._tiles, per_task)
        self._tiling = problem.tiling(per_task)[0] | {"x_scratch": 0, "y_scratch": 0}
        self._sizes = problem.kernel, problem.widths

    def to_winograd(self, images: Tensor, name: str) -> Tensor:
        points = self._for_tiles(self.problem.depth if name == "x" else self.problem.outputs)
        kernel, arguments = (
            WinogradInputTransform(*self._sizes, name),
            self._args(images, points, name),
        )
        self.launches.append(Launch(kernel, arguments, self._tasks, ["points"]))
        return points

    def weighted(self, points: Tensor, weights: Transformed) -> Tensor:
        self.launches += weights.launches
        problem, columns, flat = self.problem, weights.taps.shape[0], weights.points
        shape = problem.points, points.shape[2], columns
        right = flat.view(shape, (flat.strides[0], problem.row(columns), 1))
        return self._gemm(self._for_tiles(columns), points, right, self._has_constant_weights)

    def convolve(self, x: Tensor, weights: Tensor, y: Tensor, epilogue: Epilogue | None) -> None:
        transformed = self.problem.transformed(weights, transpose=False)
        points = self.weighted(self.to_winograd(x, "x"), transformed)
        epilogue_spec, epilogue_arguments = lower_epilogue(epilogue)
        checks, measuring = prepare_checks(self.problem, transformed.taps)
        arguments = {**self._args(y, points, "y"), **epilogue_arguments, **checks, "x": x}
        arguments["y"] = arguments.pop("images")
        storing = WinogradOutputTransform(*self._sizes, epilogue_spec)
        placing, scratch = checking_scratch(self.problem)
        arguments |= placing
        self.launches += [*measuring, Launch(storing, arguments, self._tasks, ["y"], scratch)]

    def input_gradient(
        self, dx: Tensor, weights: Tensor, dy: Tensor, epilogue: Epilogue | None
    ) -> None:
        points = self.weighted(dy, self.problem.transformed(weights, transpose=True))
        epilogue_spec, epilogue_arguments = lower_epilogue(epilogue)
        arguments = {**self._args(dx, points, "x"), **epilogue_arguments}
        arguments["blocks"] = blocks = max(1, self.problem.inputs // _CHANNEL_BLOCK)
        adding = WinogradInputGradient(*self._sizes, epilogue_spec)
        self.launches.append(Launch(adding, arguments, self.problem.batch * blocks, ["images"]))

    def weight_gradient(self, dw: Tensor, x: Tensor, dy: Tensor) -> None:
        problem = self.problem
        row, per_task = problem.row(problem.outputs), 32
        size = problem.depth * row
        flat = Tensor.dense((problem.points, skewed(size)))
        sums = flat.view((problem.points, problem.depth, problem.outputs), (skewed(size), row, 1))
        self._gemm(sums, x.transpose(0, 2, 1), dy)
        taps = problem.at_taps(1, problem.depth, problem.outputs)
        arguments: dict[str, Argument] = {"sums": sums, "sums_point": skewed(size), "taps": taps}
        arguments |= {"size": size, "per_task": per_task}
        tasks = divide_up(size // problem.lanes, per_task)
        self.launches.append(
            Launch(WinogradWeightGradient(*self._sizes), arguments, tasks, ["taps"])
        )
        self.launches += [assign(*pair) for pair in problem.kernel_parts(dw, taps[0])]

    def _for_tiles(self, columns: int) -> Tensor:
        row = skewed(columns)
        flat = Tensor.dense((self.problem.points, skewed(self._tiles * row)))
        return flat.view((self.problem.points, self._tiles, columns), (flat.strides[0], row, 1))

    def _args(self, images: Tensor, points: Tensor, name: str) -> dict[str, Argument]:
        strides = {f"{name}_point": points.strides[0], f"{name}_row": points.strides[1]}
        return {**self._tiling, **strides, "images": images, "points": points}

    def _gemm(self, c: Tensor, a: Tensor, b: Tensor, is_packed_ahead: bool = False) -> Tensor:
        count, columns = b.shape[1:]
        height, width, depth = packed_blocks(a.shape[1], columns, self._machine)
        depth, b_step = even_block(count, depth), b.strides[1]
        panels = Axis(columns, {"b": 1, "c": 1, "column": 1}).blocks(width)
        if is_packed_ahead:
            b_step = width = panel_width(columns, self._machine)
            b, packing = in_panels(b.transpose(0, 2, 1), width, DType.REAL)
            self.launches += packing
            panels = Axis(b.shape[1], {"b": b.strides[1], "c": width, "column": width})
        row = Axis(a.shape[1], {"a": a.strides[1], "c": c.strides[1], "row": 1})
        step = Axis(count, {"a": a.strides[2], "b": b_step, "depth": 1})
        points = Axis(c.shape[0], {"a": a.strides[0], "b": b.strides[0], "c": c.strides[0]})
        contraction = Contraction(
            a=a,
            b=b,
            c=c,
            parallel=[points, panels, row.blocks(height)],
            serial=[step.blocks(depth, round=1)],
            row=row,
            step=step,
            rows=Blocked(row.extent, height),
            columns=Blocked(columns, width),
            depth=Blocked(step.extent, depth),
            packed="" if is_packed_ahead else "b",
            streams_b=is_packed_ahead,
        )
        self.launches.append(contraction.launch(self._machine))
        return c


def lower_convolve(op: Convolve, machine: Machine) -> list[Launch]:
    problem = Problem.of(op.x.shape[0], op.weights, op.geometry, machine)
    stages, fused = _Stages(problem, op.is_repeated), op.epilogue if problem.groups == 1 else None
    for group in range(problem.groups):
        x, y = problem.part(op.x, group), problem.part(op.target, group)
        stages.convolve(x, problem.part(op.weights, group, 0), y, fused)
    return stages.launches + ([] if fused else epilogue_as_map(op.epilogue, op.target, op.target))


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    problem = Problem.of(op.dy.shape[0], op.weights, op.geometry, machine)
    stages, fused = _Stages(problem, op.is_repeated), op.epilogue if problem.groups == 1 else None
    for group in range(problem.groups):
        dy = stages.to_winograd(problem.part(op.dy, group), "y")
        if op.x is not None and op.weight_gradient is not None:
            x = stages.to_winograd(problem.part(op.x, group), "x")
            stages.weight_gradient(problem.part(op.weight_gradient, group, 0), x, dy)
        if op.target is not None:
            dx = problem.part(op.target, group)
            stages.input_gradient(dx, problem.part(op.weights, group, 0), dy, fused)
    if op.target is not None and fused is None:
        stages.launches += epilogue_as_map(op.epilogue, op.target, op.target)
    return stages.launches
