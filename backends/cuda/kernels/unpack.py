"""The kernel that spreads one upload over several small tensors. See unpack.cuh."""

from collections.abc import Sequence

from ...ir.tensor import DType, Tensor
from ..codegen.kernel import Kernel, Launch, Pointer, Struct, Unused

MAX_PARTS = 8


def launch(packed: Tensor, targets: Sequence[Tensor]) -> Launch:
    """All are flat tensors of integers, and `packed` holds the targets' contents in order."""
    parts, start = [], 0
    for target in targets:
        pointer = Pointer(target, writable=True)
        parts.append(Struct("Part", target=pointer, start=start, count=target.size))
        start += target.size
    spare = Struct("Part", target=Unused(DType.INT, writable=True), start=0, count=0)
    kernel = Kernel("unpack_upload", "unpack.cuh")
    kernel.declare(
        "parts", Struct(f"Parts<{MAX_PARTS}>", each=[*parts, *[spare] * MAX_PARTS][:MAX_PARTS])
    )
    kernel.declare("packed", packed)
    kernel.write("parts.unpack(block, packed);")
    return kernel.launch(len(targets))
