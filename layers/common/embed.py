from collections.abc import Sequence

from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, gather
from ..core.indices import read_indices
from ..core.layer import BackwardContext, Forward, Gradients, Layer
from ..core.registry import register

_BLOCK = "embed_param"


@register("Embed")
class Embed(Layer):
    """Looks up a learned row for each index in the bottom, which adds an axis at the end.

    Weights are (input_dim, num_output), and the bias is (num_output,). Indices get no gradient.
    """

    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        param = self.spec.embed_param
        if param.input_dim == 0 or param.num_output == 0:
            raise self.error(f"set input_dim and num_output in {_BLOCK}.", _BLOCK)
        self.add_blob((param.input_dim, param.num_output), param.weight_filler)
        if param.bias_term:
            self.add_blob((param.num_output,), param.bias_filler)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Tensor]:
        (x,), weights = bottoms, self.blobs[0].data
        rows, width = weights.shape
        shape = self.checked_shape((*x.shape, width))
        given = ops.reshape(x, (x.size, 1))
        index = ops.map(read_indices(self, ops, given, rows, f"input_dim: {rows}"))
        y = gather(weights, index, 0)
        if self.spec.embed_param.bias_term:
            y = y + self.blobs[1].data
        return Forward([ops.reshape(y, shape)], index)

    def backward(self, ops: Program, context: BackwardContext[Tensor]) -> Gradients:
        (rows, width), index = self.blobs[0].shape, context.saved
        dy = ops.reshape(context.gradients[0], (index.size, width))
        return [None, ops.scatter_add(dy, index[:, 0], rows), ops.sum(dy, 0)[0]]
