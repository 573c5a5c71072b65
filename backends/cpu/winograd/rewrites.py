"""Rewrites dilated and 3-D convolutions as the dense 2-D ones that Winograd's algorithm takes.

A rewrite returns the launches of its copies, around a dense convolution that is not yet lowered.
"""

from dataclasses import dataclass, replace
from math import prod

from ...ir.expr import Constant, Shape
from ...ir.geometry import ConvGeometry, Window, divide_up
from ...ir.ops import Convolve, ConvolveGradients, Epilogue, Op
from ...ir.sizes import larger
from ...ir.tensor import DType, Tensor, channels_last
from ..kernels.epilogues import epilogue_as_map
from ..kernels.maps import assign
from ..kernels.operands import zero_padded
from ..machine import Machine
from .lowering import beats_bfloat16, is_applicable
from .problem import Problem

# With fewer channels, the copies cost more than the smaller GEMMs save.
_MIN_CHANNELS = 16


def rewritten(op: Convolve | ConvolveGradients, machine: Machine) -> list[Op] | None:
    """Return operations with the same result that are faster, or None if there are none."""
    geometry, window = op.geometry, op.geometry.window
    channels = op.weights.shape[1], op.weights.shape[0] // geometry.groups
    if geometry.direct or window.stride[-2:] != (1, 1) or min(channels) < _MIN_CHANNELS:
        return None
    batch = (op.x if isinstance(op, Convolve) else op.dy).shape[0]
    rewrite: _Phases | _Planes
    if window.rank == 2 and window.dilation != (1, 1):
        rewrite = _Phases(batch, geometry)
    elif window.rank == 3 and geometry.groups == 1:
        rewrite = _Planes(batch, geometry)
    else:
        return None
    dense = rewrite.dense_batch, Tensor.dense(rewrite.weight_shape(op.weights)), rewrite.dense
    if not is_applicable(*dense, machine):
        return None
    if op.operand_type is DType.BFLOAT16 and not beats_bfloat16(*dense, machine):
        return None
    # Small phases leave their tiles nearly empty.
    problem = Problem.of(*dense, machine)
    products = problem.batch * problem.image_tiles * problem.points * problem.depth
    if 3 * products > 2 * batch * prod(window.output) * window.taps * channels[0]:
        return None
    return rewrite.forward(op) if isinstance(op, Convolve) else rewrite.backward(op)


@dataclass(frozen=True)
class _Phases:
    """With a dilation of d, the pixels that are d apart form an image of their own: a phase."""

    batch: int
    geometry: ConvGeometry

    @property
    def dense_batch(self) -> int:
        return self.batch * prod(self.geometry.window.dilation)

    @property
    def dense(self) -> ConvGeometry:
        window = self.geometry.window
        steps, shifted = window.dilation, map(sum, zip(window.input, self._lead, strict=True))
        phase = Window(
            input=tuple(map(divide_up, shifted, steps)),
            output=tuple(map(divide_up, window.output, steps)),
            kernel=window.kernel,
            stride=(1, 1),
            pad=tuple(pad // step for pad, step in zip(window.pad, steps, strict=True)),
            dilation=(1, 1),
        )
        return replace(self.geometry, window=phase)

    def weight_shape(self, weights: Tensor) -> Shape:
        return weights.shape

    def forward(self, op: Convolve) -> list[Op]:
        x, splitting = self._split(op.x, self._lead, self.dense.window.input)
        y, joining = self._join(op.target, (0, 0), self.dense.window.output, op.epilogue)
        return [
            *splitting,
            Convolve(y, x, op.weights, self.dense, is_repeated=op.is_repeated),
            *joining,
        ]

    def backward(self, op: ConvolveGradients) -> list[Op]:
        dy, before = self._split(op.dy, (0, 0), self.dense.window.output)
        x, dx, sizes, after = None, None, self.dense.window.input, list[Op]()
        if op.x is not None:
            x, splitting = self._split(op.x, self._lead, sizes)
            before += splitting
        if op.target is not None:
            dx, after = self._join(op.target, self._lead, sizes, op.epilogue)
        dense = ConvolveGradients(dx, op.weight_gradient, x, op.weights, dy, self.dense)
        return [*before, dense, *after]

    @property
    def _lead(self) -> Shape:
        """The part of the padding that is less than a pixel of a phase."""
        window = self.geometry.window
        return tuple(pad % step for pad, step in zip(window.pad, window.dilation, strict=True))

    def _split(self, images: Tensor, lead: Shape, sizes: Shape) -> tuple[Tensor, list[Op]]:
        padded, copies = zero_padded(images, lead, self._whole(sizes))
        phases = _images(self.dense_batch, images.shape[1], *sizes)
        return phases, [*copies, assign(*self._views(phases, padded))]

    def _join(
        self, target: Tensor, lead: Shape, sizes: Shape, epilogue: Epilogue | None
    ) -> tuple[Tensor, list[Op]]:
        """Return phases to fill, and the copies that take them to `target`."""
        phases = _images(self.dense_batch, target.shape[1], *sizes)
        padded = _images(*target.shape[:2], *self._whole(sizes))
        inside = padded.narrow(2, lead[0], target.shape[2]).narrow(3, lead[1], target.shape[3])
        of_phases, of_images = self._views(phases, padded)
        return phases, [assign(of_images, of_phases), *epilogue_as_map(epilogue, inside, target)]

    def _whole(self, sizes: Shape) -> Shape:
        return tuple(map(prod, zip(sizes, self.geometry.window.dilation, strict=True)))

    def _views(self, phases: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """View both as (batch, row of the phase, its column, channels, rows, columns)."""
        (down, across), image = self.geometry.window.dilation, phases.strides[0]
        shape = (self.batch, down, across, *phases.shape[1:])
        whole, channel, row, column = images.strides
        return (
            phases.view(shape, (down * across * image, across * image, *phases.strides)),
            images.view(shape, (whole, row, column, channel, down * row, across * column)),
        )


@dataclass(frozen=True)
class _Planes:
    """Each output plane is a 2-D convolution of the input planes that it reads, as channels."""

    batch: int
    geometry: ConvGeometry

    @property
    def dense_batch(self) -> int:
        return self.batch * self.geometry.window.output[0]

    @property
    def dense(self) -> ConvGeometry:
        w = self.geometry.window
        plane = (x[1:] for x in (w.input, w.output, w.kernel, w.stride, w.pad, w.dilation))
        return replace(self.geometry, window=Window(*plane))

    def weight_shape(self, weights: Tensor) -> Shape:
        outputs, channels, depth, *kernel = weights.shape
        return (outputs, depth * channels, *kernel)

    def forward(self, op: Convolve) -> list[Op]:
        (x, stacking), weights = self._stacked(op.x), Tensor.dense(self.weight_shape(op.weights))
        # An epilogue finds its operands by the number of the pixel, which stays the same.
        dense = replace(op, target=self._flat(op.target), x=x, weights=weights, geometry=self.dense)
        return [*stacking, assign(_as_3d(weights, op.weights), op.weights), dense]

    def backward(self, op: ConvolveGradients) -> list[Op]:
        weights, window = Tensor.dense(self.weight_shape(op.weights)), self.geometry.window
        x, dw, dx, before, after = None, None, None, list[Op](), list[Op]()
        if op.x is not None and op.weight_gradient is not None:
            (x, before), dw = self._stacked(op.x), Tensor.dense(weights.shape)
            after.append(assign(op.weight_gradient, _as_3d(dw, op.weights)))
        if op.target is not None:
            before.append(assign(_as_3d(weights, op.weights), op.weights))
            dx = _images(self.dense_batch, weights.shape[1], *window.input[1:])
            sums = _images(*op.target.shape[:2], *self._padded_size)
            of_stack, of_planes = self._views(dx, sums)
            after.append(assign(sums, Constant(0.0)))
            for tap in range(window.kernel[0]):
                planes = of_planes[:, :, tap]
                after.append(assign(planes, planes + of_stack[:, :, tap]))
            inside = sums.narrow(2, window.pad[0], window.input[0])
            after += epilogue_as_map(op.epilogue, inside, op.target)
        dense = ConvolveGradients(dx, dw, x, weights, self._flat(op.dy), self.dense)
        return [*before, dense, *after]

    @property
    def _padded_size(self) -> Shape:
        window = self.geometry.window
        return larger(window.reach[0], window.pad[0] + window.input[0]), *window.input[1:]

    def _stacked(self, x: Tensor) -> tuple[Tensor, list[Op]]:
        window = self.geometry.window
        padded, copies = zero_padded(x, (window.pad[0], 0, 0), self._padded_size)
        stack = _images(self.dense_batch, window.kernel[0] * x.shape[1], *window.input[1:])
        return stack, [*copies, assign(*self._views(stack, padded))]

    def _views(self, stack: Tensor, planes: Tensor) -> tuple[Tensor, Tensor]:
        """View both as (batch, output plane, tap, channels, rows, columns)."""
        window, channels = self.geometry.window, planes.shape[1]
        shape = (self.batch, window.output[0], window.kernel[0], channels, *planes.shape[3:])
        image, (whole, channel, plane, *others) = stack.strides[0], planes.strides
        steps = window.stride[0] * plane, window.dilation[0] * plane
        return (
            stack.view(shape, (window.output[0] * image, image, channels, *stack.strides[1:])),
            planes.view(shape, (whole, *steps, channel, *others)),
        )

    def _flat(self, y: Tensor) -> Tensor:
        model = _images(self.dense_batch, y.shape[1], *y.shape[3:])
        return y.view(model.shape, model.strides)


def _as_3d(flat: Tensor, weights: Tensor) -> Tensor:
    """View weights of (outputs, depth * channels, *kernel) in the shape of the 3-D `weights`."""
    output, channel, *taps = flat.strides
    return flat.view(weights.shape, (output, channel, weights.shape[1] * channel, *taps))


def _images(*shape: int) -> Tensor:
    return Tensor.dense(shape, order=channels_last(len(shape)))
