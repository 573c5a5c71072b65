"""The base of layers whose tops come from the host."""

from collections.abc import Sequence
from typing import ClassVar

from ...backends.ir.expr import Expr
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...protos import caffe_pb2 as pb
from ..core.blob import Blob
from ..core.layer import Layer, at_least, exactly


class Source(Layer):
    """Before each pass, `load` writes into `inputs`. A change of their shapes makes a new plan.

    `forward` gets the tensors of `inputs` as its bottoms, and takes a batch from those alone.
    """

    bottom_count = exactly(0)
    top_count = at_least(1)
    takes_input: ClassVar[bool] = False  # whether Python may fill and reshape its tops
    inputs: list[Blob]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        return bottoms

    @property
    def input_tensors(self) -> list[Tensor]:
        return [blob.data for blob in self.inputs]

    def load(self) -> None:
        """Load the next batch into `inputs`."""

    def close(self) -> None:
        """Close any open files. No batch may be loaded afterwards."""

    def progress(self) -> pb.SourceProgress:
        """Return the position in the data, not counting prefetched batches."""
        return pb.SourceProgress(layer=self.name)

    def seek(self, progress: pb.SourceProgress) -> None:
        """Move to the position at which `progress` was taken."""
