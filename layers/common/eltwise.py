import operator
from collections.abc import Sequence
from itertools import accumulate

from ...backends.ir.expr import Constant, Expr, Shape, equal, maximum, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.chunked_reduce import chunked_reduce
from ..core.layer import BackwardContext, Gradients, Layer, at_least
from ..core.registry import register

_BLOCK = "eltwise_param"


@register("Eltwise")
class Eltwise(Layer):
    """The SUM, PROD or MAX of bottoms of one shape. A sum may have a `coeff` for each bottom.

    If maxima are equal, the gradient goes to the second bottom if that is one of them, and
    otherwise to the earliest. A product's gradient never divides, whatever `stable_prod_grad` says.
    """

    bottom_count = at_least(2)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.eltwise_param
        if param.operation == param.MAX:
            self.rereads_bottoms = slice(0)
        if len(param.coeff) not in (0, len(shapes)):
            message = f"give coeff for all {len(shapes)} bottoms, or for none."
            raise self.error(message, _BLOCK, "coeff")
        if param.coeff and param.operation == param.PROD:
            raise self.error("coeff is for SUM, not PROD. Remove it.", _BLOCK, "coeff")
        if param.coeff and param.operation == param.MAX:
            self.warn("coeff has no effect with MAX.", _BLOCK, "coeff")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        for name, x in zip(self.spec.bottom, bottoms, strict=True):
            if x.shape != bottoms[0].shape:
                raise self.error(
                    f'the bottoms must have one shape, but "{self.spec.bottom[0]}" has '
                    f'{bottoms[0].shape} and "{name}" has {x.shape}.'
                )
        if self._param.operation == self._param.SUM:
            first, *rest = self._weighted(bottoms)
            return [chunked_reduce(ops, operator.add, first, rest)]
        combine = operator.mul if self._param.operation == self._param.PROD else maximum
        return [chunked_reduce(ops, combine, bottoms[1], [bottoms[0], *bottoms[2:]])]

    def backward(self, ops: Program, context: BackwardContext[None]) -> Gradients:
        bottoms, (y,), (dy,) = context.bottoms, context.tops, context.gradients
        if self._param.operation == self._param.SUM:
            return self._weighted([dy] * len(bottoms))
        if self._param.operation == self._param.PROD:
            return _product_gradients(ops, bottoms, dy)
        argmax = _winner(ops, bottoms, y)
        return [where(equal(argmax, number), dy, 0) for number in range(len(bottoms))]

    def _weighted(self, terms: Sequence[Tensor]) -> list[Expr]:
        weights = self._param.coeff or [1.0] * len(terms)
        return [x if weight == 1 else x * weight for x, weight in zip(terms, weights, strict=True)]


def _product_gradients(ops: Program, bottoms: Sequence[Tensor], dy: Tensor) -> list[Expr]:
    """Return, for each bottom, dy times the product of all the other bottoms."""

    def times(product: Tensor, x: Tensor) -> Tensor:
        return ops.map(product * x)

    *before, last = accumulate(bottoms[:-1], times, initial=dy)
    after = list(accumulate(bottoms[:0:-1], times))
    return [*map(operator.mul, before, reversed(after)), last]


def _winner(ops: Program, bottoms: Sequence[Tensor], y: Tensor) -> Expr:
    """Return the index of the bottom that gets the gradient of a maximum."""
    if len(bottoms) == 2:
        return where(bottoms[0] > bottoms[1], 0, 1)

    def claim(argmax: Expr, number: int) -> Expr:
        return where(equal(bottoms[number], y), number, argmax)

    weakest_first = [*range(len(bottoms) - 1, 1, -1), 0, 1]
    return ops.map(chunked_reduce(ops, claim, Constant(1), weakest_first))
