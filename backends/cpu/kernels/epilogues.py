"""Applies an epilogue inside the kernel that computes its operand, and loops over channels.

Channels are not padded. Where they do not fill a last vector, it overlaps the one before.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ...ir.expr import Expr
from ...ir.formula import Step, substitute
from ...ir.ops import Epilogue
from ...ir.tensor import Tensor
from ..codegen.kernel import Argument, Arguments, Launch
from ..codegen.llvm_ir import Index, Int, Pointer, Vector
from ..codegen.vector_math import constant_arguments, evaluate
from .maps import assign


@dataclass(frozen=True)
class EpilogueSpec:
    """The part of a kernel's key that stands for its epilogue. With no steps it changes nothing."""

    steps: tuple[Step, ...] = ()
    by_channel: tuple[bool, ...] = ()  # for each operand, whether it differs between channels

    def apply(self, arguments: Arguments, result: Vector, pixel: Index, channel: Index) -> Vector:
        def read(step: Step) -> Vector:
            if step.function == "result":
                return result
            name = f"epilogue{step.literal}"
            start = arguments.pointer(name) + arguments[f"{name}_pixel"] * pixel
            if self.by_channel[step.literal]:
                return (start + channel).load(result.lanes)
            return start.broadcast(result.lanes)

        return evaluate(self.steps, arguments, result.lanes, read)[-1] if self.steps else result

    def apply_in_place(
        self,
        arguments: Arguments,
        start: Pointer,
        pixel: Int,
        channels: tuple[Index, Int],
        lanes: int,
    ) -> None:
        """For the range `channels` of one pixel, whose channel 0 is at `start`."""
        first, last = channels[0], channels[1] - lanes
        # The overlapping vector is read first and written last, so nothing is finished twice.
        tail = self.apply(arguments, (start + last).load(lanes), pixel, last)
        with start.code.loop(first, last, lanes) as channel:
            place = start + channel
            place.store(self.apply(arguments, place.load(lanes), pixel, channel))
        (start + last).store(tail)


def finish_of(epilogue: Epilogue | None) -> tuple[EpilogueSpec, Mapping[str, Argument]]:
    if epilogue is None:
        return EpilogueSpec(), {}
    arguments = dict(constant_arguments(epilogue.formula.constants))
    by_channel = []
    for number, operand in enumerate(epilogue.formula.operands):
        rows = operand.as_rows()
        assert rows is not None
        arguments |= {f"epilogue{number}": rows, f"epilogue{number}_pixel": rows.strides[0]}
        by_channel.append(rows.strides[1] != 0)
    return EpilogueSpec(epilogue.formula.steps, tuple(by_channel)), arguments


def finish_apart(epilogue: Epilogue | None, result: Expr, target: Tensor) -> list[Launch]:
    """The epilogue as a map from `result` to `target`, for kernels that cannot apply it."""
    if epilogue is None:
        return [] if result == target else [assign(target, result)]
    (value,) = substitute(
        [epilogue.value], lambda view: result if view == epilogue.result else view
    )
    return [assign(target, value)]


@contextmanager
def channel_vectors(channels: Int, lanes: int) -> Iterator[Int]:
    """Yields the first channel of each vector. There must be at least `lanes` channels."""
    with channels.code.loop(0, channels, lanes) as channel:
        yield channel.at_most(channels - lanes)
