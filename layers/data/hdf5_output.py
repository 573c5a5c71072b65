import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...formats.datasets.hdf5_rows import append_rows, start_rows
from ..core.layer import Layer, exactly
from ..core.registry import register

_BLOCK = "hdf5_output_param"


@dataclass
class _File:
    """Shared by the copies of a layer."""

    path: str
    is_started: bool = False


@register("HDF5Output")
class HDF5Output(Layer):
    """Saves its two bottoms as the datasets "data" and "label", each with at least four axes.

    The first forward pass replaces an earlier output, and each later one adds its rows. No tops.
    """

    bottom_count = exactly(2)
    top_count = exactly(0)
    settings = (_BLOCK,)

    def setup(self, shapes: Sequence[Shape]) -> None:
        name = self.spec.hdf5_output_param.file_name
        if not name:
            raise self.error(f"set file_name in {_BLOCK}.", _BLOCK)
        self._file = _File(os.path.abspath(name))
        folder = os.path.dirname(self._file.path)
        if os.path.isdir(name) or not os.path.isdir(folder):
            fact = "it is a folder" if os.path.isdir(name) else f"there is no folder {folder}"
            raise self.error(f"{name} cannot be written: {fact}.", _BLOCK, "file_name")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        data, label = (bottom.shape for bottom in bottoms)
        if (*data, 1)[0] != (*label, 1)[0]:
            raise self.error(f"the bottoms need one batch size, but are {data} and {label}.")
        ops.host(self._save, bottoms, [])
        return []

    def _save(self, *bottoms: NDArray[Any]) -> list[NDArray[Any]]:
        data, label = (array.reshape(array.shape + (1,) * (4 - array.ndim)) for array in bottoms)
        write = append_rows if self._file.is_started else start_rows
        try:
            write(self._file.path, {"data": data, "label": label})
        except CupressoError as error:
            raise self.error(str(error), _BLOCK, "file_name") from error
        self._file.is_started = True
        return []
