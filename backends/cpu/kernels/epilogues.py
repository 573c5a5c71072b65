"""Applies an epilogue inside the kernel that computes its operand, and loops over channels.

Channels are not padded. Where they do not fill a last vector, it overlaps the one before.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ...ir.expr import Expr
from ...ir.formula import Instruction, substitute
from ...ir.ops import Epilogue
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Launch
from ..codegen.llvm_ir import Index, Int, Pointer, Vector
from ..codegen.vector_math import constant_arguments, evaluate
from .maps import assign


@dataclass(frozen=True)
class EpilogueSpec:
    """The part of a kernel's key that describes its epilogue. An empty one is the identity."""

    instructions: tuple[Instruction, ...] = ()
    by_channel: tuple[bool, ...] = ()  # for each operand, whether it differs between channels

    def apply(self, arguments: Arguments, result: Vector, pixel: Index, channel: Index) -> Vector:
        def read(instruction: Instruction) -> Vector:
            if instruction.function == "result":
                return result
            name = f"epilogue{instruction.literal}"
            start = arguments.pointer(name) + arguments[f"{name}_pixel"] * pixel
            if self.by_channel[instruction.literal]:
                return (start + channel).load(result.lanes)
            return start.broadcast(result.lanes)

        return (
            evaluate(self.instructions, arguments, result.lanes, read)[-1]
            if self.instructions
            else result
        )

    def apply_to_pixel(
        self,
        arguments: Arguments,
        results: Pointer,
        target: Pointer,
        pixel: Int,
        channels: tuple[Index, Int],
        lanes: int,
    ) -> None:
        """Store the epilogue of a range of a pixel's channels.

        Both pointers are those of channel 0, and they may be the same.
        """
        first, last = channels[0], channels[1] - lanes
        # The overlapping vector is read first and written last, so no element is processed twice.
        tail = self.apply(arguments, (results + last).load(lanes), pixel, last)
        with pixel.code.loop(first, last, lanes) as channel:
            result = (results + channel).load(lanes)
            (target + channel).store(self.apply(arguments, result, pixel, channel))
        (target + last).store(tail)


def lower_epilogue(epilogue: Epilogue | None) -> tuple[EpilogueSpec, Mapping[str, Argument]]:
    if epilogue is None:
        return EpilogueSpec(), {}
    arguments = dict(constant_arguments(epilogue.formula.constants))
    by_channel = []
    for number, operand in enumerate(epilogue.formula.operands):
        rows = operand.as_rows()
        assert rows is not None
        arguments |= {f"epilogue{number}": rows, f"epilogue{number}_pixel": rows.strides[0]}
        by_channel.append(rows.strides[1] != 0)
    return EpilogueSpec(epilogue.formula.instructions, tuple(by_channel)), arguments


def epilogue_as_map(epilogue: Epilogue | None, result: Expr, target: Tensor) -> list[Launch]:
    """Apply the epilogue as a separate map, for kernels that cannot fuse it."""
    if epilogue is None:
        return [] if result == target else [assign(target, result)]
    (value,) = substitute(
        [epilogue.value], lambda view: result if view == epilogue.result else view
    )
    return [assign(target, value)]


@contextmanager
def channel_vectors(channels: Int, lanes: int) -> Iterator[Int]:
    """Yield the first channel of each vector. There must be at least `lanes` channels."""
    with channels.code.loop(0, channels, lanes) as channel:
        yield channel.at_most(channels - lanes)
