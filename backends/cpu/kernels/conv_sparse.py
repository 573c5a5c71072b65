"""The gradients of a convolution whose `dy` is mostly zeros, as it is below a large max-pooling.

Both kernels list the nonzero elements of a block of `dy`, and sum over those alone. Zero times
infinity or NaN is NaN, so they list every element if the other factor holds one of those.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

from ...ir.expr import total
from ...ir.geometry import Window, divide_up
from ...ir.ops import ConvolveGradients
from ...ir.sizes import larger, smaller
from ...ir.tensor import DType, Tensor, channels_last, positions_along
from ..codegen.kernel import TASKS, Argument, Arguments, Kernel, Launch, even_block, round_up
from ..codegen.llvm_ir import Function, Index, Int, Pointer, Variable, Vector
from ..codegen.loop_nest import task_range
from ..machine import Machine
from .epilogues import EpilogueSpec, lower_epilogue
from .maps import assign
from .operands import zero_padded
from .reductions import sum_partials
from .sparse_matmul import poison_of

# In multiply-adds of a dense GEMM: one multiply-add here, which loads a vector from the L2 cache,
# listing a nonzero element, and testing an element for zero.
_TERM_COST, _LIST_COST, _TEST_COST = 3, 192, 8
_VECTORS = 8  # of sums, held in registers
_WORD = 64  # elements that are tested for zero before any branch
_BLOCK = 1 << 16  # floats of a block of images, which is read many times from the L2 cache
_MIN_PIXELS, _MAX_PIXELS = 64, 2048  # in such a block


def is_applicable(op: ConvolveGradients, dense_speed: float) -> bool:
    """Return whether it beats a method that is `dense_speed` times as fast as a float32 GEMM."""
    window, products = op.geometry.window, prod(op.weights.shape[1:])
    is_plain = op.geometry.groups == 1 and window.rank <= 2 and set(window.dilation) == {1}
    cost = op.density * (products * _TERM_COST + _LIST_COST) + _TEST_COST
    return is_plain and not op.geometry.direct and cost < products / dense_speed


def lower_gradients(op: ConvolveGradients, machine: Machine) -> list[Launch]:
    launches: list[Launch] = []
    if op.x is not None and op.weight_gradient is not None:
        launches += _weight_gradient(op, op.x, op.weight_gradient, machine)
    if op.target is not None:
        launches += _input_gradient(op, op.target, machine)
    return launches


@dataclass(frozen=True)
class _Terms:
    """Nonzero elements of `dy` in scratch, each with the offset of what it is multiplied by."""

    offsets: Pointer
    factors: Pointer

    @staticmethod
    def in_scratch(code: Function, capacity: Int) -> "_Terms":
        return _Terms(replace(code.scratch, element="i64"), code.scratch + capacity * 2)

    def set(self, number: Int, offset: Int, factor: Pointer) -> None:
        self.offsets[number] = offset
        (self.factors + number).store(factor.load(1))

    def add_to(
        self, sums: Sequence[Variable[Vector]], bases: Sequence[Pointer], start: Index, stop: Int
    ) -> None:
        """Add a range of terms to each sum. Its offsets count from that sum's entry in `bases`."""
        with stop.code.loop(start, stop) as term:
            lanes = sums[0].value.lanes
            factor, offset = (self.factors + term).broadcast(lanes), self.offsets[term]
            for each, base in zip(sums, bases, strict=True):
                each.value = factor.multiply_add((base + offset).load(lanes), each.value)


@contextmanager
def _nonzeros(
    args: Arguments, start: Pointer, size: Int, stride: Index, width: Index, lanes: int
) -> Iterator[tuple[Int, Int]]:
    """Yield the vector's number and the lane of each nonzero element, in order.

    The vectors are `stride` apart, have `width` lanes and end `size` elements from `start`.
    """
    code, together = start.code, _WORD // lanes
    is_finite = args.pointer("poison").broadcast(lanes).equals(0)
    with code.loop(0, (size + stride - 1) // stride, together) as first:
        word = code.integer(0)
        for n in range(together):
            place = (first + n) * stride
            count = (size - place).at_most(width)
            skipped = (start + place).load(lanes, count).equals(0).binary("and", is_finite)
            wanted = (code.iota(lanes) < count.splat(lanes)).binary("and", skipped.equals(0))
            word = word.binary("or", wanted.as_bits().binary("shl", n * lanes))
        with code.set_bits(word) as bit:
            yield first + bit // lanes, bit % lanes


@dataclass(frozen=True)
class SparseWeightGradient(Kernel):
    """A task takes one vector of output channels, and the pixels of one partial sum.

    A filter is read as vectors along its rows, each of which is a run of taps and channels.
    """

    lanes: int

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        args, lanes = arguments, self.lanes
        slot, first = code.task // args["bands"], code.task % args["bands"] * machine.lanes
        outputs = (args["outputs"] - first).at_most(machine.lanes)
        terms = _Terms.in_scratch(code, args["block"] * machine.lanes)
        sums, ends = code.scratch + args["sums_scratch"], code.stack("i64", machine.lanes)
        with code.loop(0, outputs * args["vectors"]) as vector:
            (sums + vector * lanes).store(code.constant(0, lanes))
        stop = ((slot + 1) * args["per_slot"]).at_most(args["pixels"])
        with code.loop(slot * args["per_slot"], stop, args["block"]) as start:
            with code.loop(0, outputs) as output:
                ends[output] = args["block"] * output
            dy = args.pointer("dy") + start * args["outputs"] + first
            size = (stop - start).at_most(args["block"]) * args["outputs"]
            with _nonzeros(args, dy, size, args["outputs"], outputs, machine.lanes) as found:
                pixel, output = found
                corner = (args.pointer("corners", "i32") + start + pixel).load(1).index(0)
                terms.set(ends[output], corner, dy + pixel * args["outputs"] + output)
                ends[output] = ends[output] + 1
            with code.loop(0, args["vectors"], _VECTORS) as vector:
                x = [self._at(args, "x", vector + n) for n in range(_VECTORS)]
                with code.loop(0, outputs) as output:
                    own = sums + (output * args["vectors"] + vector) * lanes
                    totals = [Variable((own + n * lanes).load(lanes)) for n in range(_VECTORS)]
                    terms.add_to(totals, x, args["block"] * output, ends[output])
                    for n, each in enumerate(totals):
                        (own + n * lanes).store(each.value)
        with code.loop(0, args["vectors"]) as vector:
            partials = self._at(args, "partials", vector)
            with code.loop(0, outputs) as output:
                value = (sums + (output * args["vectors"] + vector) * lanes).load(lanes)
                (partials + (slot * args["outputs"] + first + output) * args["filter"]).store(value)

    def _at(self, args: Arguments, name: str, vector: Int) -> Pointer:
        """Return where a filter's vector lies. A row's last one overlaps, and spare ones repeat."""
        vector = vector.at_most(args["last_vector"])
        row, column = vector // args["row_vectors"], vector % args["row_vectors"] * self.lanes
        column = column.at_most(args["partials_row"] - self.lanes)
        return args.pointer(name) + row * args[f"{name}_row"] + column


def _weight_gradient(
    op: ConvolveGradients, x: Tensor, dw: Tensor, machine: Machine
) -> list[Launch]:
    window, (outputs, channels) = op.geometry.window, dw.shape[:2]
    poison, checking = poison_of(x)
    x, launches = zero_padded(x, window.pad, window.reach)
    corners = Tensor.dense((x.shape[0], *window.output), DType.INT)
    steps = [x.strides[0], *map(prod, zip(x.strides[2:], window.stride, strict=True))]
    offsets = total(positions_along(corners.shape, a) * step for a, step in enumerate(steps))

    row = window.kernel[-1] * channels
    lanes = machine.lanes_for(row)
    vectors = prod(window.kernel[:-1]) * divide_up(row, lanes)
    bands, pixels = divide_up(outputs, machine.lanes), corners.size
    block = smaller(larger(_BLOCK * pixels // x.size, _MIN_PIXELS), _MAX_PIXELS)
    block = round_up(block, 16) + 1  # Lists that are a multiple of 4 KB apart share a cache set.
    per_slot = larger(divide_up(pixels, divide_up(TASKS, bands)), block)
    shape = (divide_up(pixels, per_slot), *dw.shape)
    partials = Tensor.dense(shape, order=(0, *(a + 1 for a in channels_last(dw.rank))))
    sums_scratch = round_up(3 * block * machine.lanes, 16)
    arguments: dict[str, Argument] = {
        "x": x,
        "dy": op.dy,
        "partials": partials,
        "corners": corners,
        "poison": poison,
        "x_row": x.strides[2],
        "partials_row": row,
        "filter": prod(dw.shape[1:]),
        "row_vectors": divide_up(row, lanes),
        "vectors": round_up(vectors, _VECTORS),
        "last_vector": vectors - 1,
        "outputs": outputs,
        "bands": bands,
        "pixels": pixels,
        "per_slot": per_slot,
        "block": block,
        "sums_scratch": sums_scratch,
    }
    scratch = sums_scratch + machine.lanes * round_up(vectors, _VECTORS) * lanes
    launch = Launch(SparseWeightGradient(lanes), arguments, shape[0] * bands, ["partials"], scratch)
    return [*launches, *checking, assign(corners, offsets), launch, *sum_partials(dw, partials)]


@dataclass(frozen=True)
class SparseInputGradient(Kernel):
    """A unit is a band of rows of one image. Each pixel sums the terms whose windows cover it.

    Along a row of `dy` those are consecutive, so the padding costs nothing.
    """

    lanes: int
    vectors: int
    epilogue_spec: EpilogueSpec

    def emit(self, code: Function, arguments: Arguments, machine: Machine) -> None:
        args, width = arguments, self.lanes * self.vectors
        terms = _Terms.in_scratch(code, args["capacity"])
        starts = replace(code.scratch + args["starts_scratch"], element="i64")
        with task_range(code, args["per_task"], args["units"]) as unit:
            image, top = unit // args["bands"], unit % args["bands"] * args["band"]
            bottom = (top + args["band"]).at_most(args["input0"])
            first_row, last_row = _covering(args, 0, top)[0], _covering(args, 0, bottom - 1)[1]
            pixels = (last_row - first_row).at_least(0) * args["output1"]
            dy_pixel = (image * args["output0"] + first_row) * args["output1"]
            dy = args.pointer("dy") + dy_pixel * args["outputs"]
            self._list_terms(args, dy, pixels, terms, starts, machine.lanes)
            with code.loop(0, args["channels"], width) as first, code.loop(top, bottom) as y:
                last = args["channels"] - self.lanes
                channels = [(first + n * self.lanes).at_most(last) for n in range(self.vectors)]
                rows = _covering(args, 0, y)
                tap_row = y + args["pad0"] - first_row * args["stride0"]
                with code.loop(0, args["input1"]) as x:
                    tap = tap_row * args["kernel1"] + x + args["pad1"]
                    weights = args.pointer("weights") + tap * args["channels"]
                    bases = [weights + channel for channel in channels]
                    sums = [Variable(code.constant(0, self.lanes)) for _ in channels]
                    left, right = _covering(args, 1, x)
                    with code.loop(*rows) as row:
                        own = starts + (row - first_row) * args["output1"]
                        terms.add_to(sums, bases, own[left.at_most(right)], own[right])
                    pixel = (image * args["input0"] + y) * args["input1"] + x
                    for each, channel in zip(sums, channels, strict=True):
                        value = self.epilogue_spec.apply(args, each.value, pixel, channel)
                        (args.pointer("dx") + pixel * args["channels"] + channel).store(value)

    def _list_terms(
        self, args: Arguments, dy: Pointer, pixels: Int, terms: _Terms, starts: Pointer, lanes: int
    ) -> None:
        """List the nonzero elements, and set `starts[p]` to the number of them before pixel p."""
        code, count = dy.code, Variable(dy.code.integer(0))
        with code.loop(0, pixels + 1) as pixel:
            starts[pixel] = 0
        with _nonzeros(args, dy, pixels * args["outputs"], lanes, lanes, lanes) as (vector, lane):
            index = vector * lanes + lane
            pixel, output = index // args["outputs"], index % args["outputs"]
            y, x = pixel // args["output1"], pixel % args["output1"]
            corner = y * args["stride0"] * args["kernel1"] + x * args["stride1"]
            terms.set(count.value, (output * args["taps"] - corner) * args["channels"], dy + index)
            count.value += 1
            starts[pixel + 1] = count.value
        with code.loop(0, pixels) as pixel:
            starts[pixel + 1] = starts[pixel + 1].at_least(starts[pixel])


def _covering(args: Arguments, axis: int, index: Int) -> tuple[Int, Int]:
    """Return the first output whose window covers an input, and the one past the last."""
    stride, padded = args[f"stride{axis}"], index + args[f"pad{axis}"]
    first = (padded - args[f"kernel{axis}"] + stride).at_least(0) // stride
    return first, (padded // stride + 1).at_most(args[f"output{axis}"])


def _input_gradient(op: ConvolveGradients, dx: Tensor, machine: Machine) -> list[Launch]:
    window, (outputs, channels) = _as_2d(op.geometry.window), op.weights.shape[:2]
    weights = Tensor.dense(op.weights.shape, order=channels_last(op.weights.rank))
    poison, checking = poison_of(op.weights)
    lanes = machine.lanes_for(channels)
    vectors = even_block(divide_up(channels, lanes), _VECTORS)

    (height, width), dy_row = window.input, window.output[1] * outputs
    band = even_block(height, larger(_BLOCK // dy_row * window.stride[0], window.kernel[0]))
    units = dx.shape[0] * divide_up(height, band)
    per_task = larger(1, _MIN_PIXELS // (band * width))
    rows = smaller(divide_up(band + window.kernel[0], window.stride[0]), window.output[0])
    starts_scratch = round_up(3 * rows * dy_row, 16)
    epilogue_spec, epilogue_arguments = lower_epilogue(op.epilogue)
    arguments: dict[str, Argument] = {
        **epilogue_arguments,
        **{
            f"{name}{axis}": getattr(window, name)[axis]
            for name in ("input", "output", "kernel", "stride", "pad")
            for axis in range(2)
        },
        "dx": dx,
        "dy": op.dy,
        "weights": weights,
        "poison": poison,
        "channels": channels,
        "outputs": outputs,
        "taps": window.taps,
        "band": band,
        "bands": divide_up(height, band),
        "units": units,
        "per_task": per_task,
        "capacity": rows * dy_row,
        "starts_scratch": starts_scratch,
    }
    scratch = starts_scratch + 2 * (rows * window.output[1] + 1)
    kernel = SparseInputGradient(lanes, vectors, epilogue_spec)
    launch = Launch(kernel, arguments, divide_up(units, per_task), ["dx"], scratch)
    return [assign(weights, op.weights), *checking, launch]


def _as_2d(window: Window) -> Window:
    """Treat a sequence as an image of one column."""
    if window.rank == 2:
        return window
    w = window
    return Window(
        (*w.input, 1), (*w.output, 1), (*w.kernel, 1), (*w.stride, 1), (*w.pad, 0), (1, 1)
    )
