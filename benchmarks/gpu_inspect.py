"""Measures the GPU back end with no GPU, from the machine code and the plans of training steps.

It exits with 1 if a target is missed. docs/gpu.md says how each figure is counted.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import log2, prod
from pathlib import Path
from typing import NamedTuple

from gpu_conflicts import bank_conflicts
from gpu_machine_code import ARCHITECTURES, MachineCode, machine_code
from gpu_steps import Piece, Step, host_cost, step_of

from cupresso.backends.cuda.codegen.alignment import ELEMENT_BYTES, is_aligned
from cupresso.backends.cuda.codegen.formulas import operands_of
from cupresso.backends.cuda.codegen.kernel import Launch
from cupresso.backends.cuda.kernels import maps, reductions
from cupresso.backends.cuda.kernels.gemm import Gemm
from cupresso.backends.ir.ops import Map
from cupresso.backends.ir.tensor import DType

_NETS = ("lenet", "cifar10_quick", "resnet50", "mobilenet", "lstm")
Codes = Mapping[tuple[str, int], MachineCode]  # by source and architecture


class Figure(NamedTuple):
    name: str
    value: float
    target: float
    is_floor: bool = False  # whether more is better

    @property
    def is_met(self) -> bool:
        return self.value >= self.target if self.is_floor else self.value <= self.target

    def __str__(self) -> str:
        bound = f"{'at least' if self.is_floor else 'at most'} {self.target:g}"
        return f"{'ok    ' if self.is_met else 'MISSED'} {self.value:8.4g}  {bound:<13} {self.name}"


class Cost(NamedTuple):
    """The instructions of a map or a reduction, beyond those of its formula."""

    values: int
    instructions: float  # of all threads, with their set-up
    in_loop: float  # for each value


def wide_share(pieces: Sequence[Piece], codes: Codes, architecture: int) -> float:
    """Return the percentage of the bytes of dense, aligned operands that move in 128 bits."""
    wide = total = 0
    for piece in pieces:
        code = codes[piece.launch.source, architecture].instructions
        for pointer in piece.pointers:
            view = pointer.tensor
            if view.size == view.reach and view.size % 4 == 0 and is_aligned(view, 4):
                is_planned = pointer.lanes * ELEMENT_BYTES[view.buffer.dtype] == 16
                is_compiled = code.has_wide(*(["STG"] if pointer.writable else ["LDG", "LDGSTS"]))
                wide += piece.bytes_of(view) * (is_planned and is_compiled)
                total += piece.bytes_of(view)
    return 100 * wide / total


def map_cost(piece: Piece, code: MachineCode) -> Cost | None:
    """Return None unless each operand is dense like the targets, or varies along one axis only."""
    if not isinstance(op := piece.op, Map) or isinstance(op, maps.SummingMap) or not op.shape:
        return None
    order, formula = op.targets[0].order, op.formula
    if operands_of(formula, "gather") or not all(x.is_dense(order) for x in op.targets):
        return None
    for view in formula.operands:
        varying = sum(
            size > 1 and stride != 0 for size, stride in zip(view.shape, view.strides, strict=True)
        )
        if varying > 1 and not view.is_dense(order):
            return None
    walk, loop = maps.walk_of(op), code.main_loop.overhead
    each_thread = code.instructions.overhead + (walk.rounds - 1) * loop
    each_thread -= code.narrow_stores.overhead if walk.is_wide else 0
    return Cost(prod(op.shape), walk.threads.count * each_thread, loop / walk.lanes)


def reduction_cost(piece: Piece, code: MachineCode, is_first: bool) -> Cost | None:
    """The second launch of a long reduction adds instructions, and no values."""
    if not isinstance(op := piece.op, reductions.Reductions) or operands_of(op.formula, "gather"):
        return None
    values = len(op.parts) * prod(op.parts[0].shape) if is_first else 0
    layout = reductions.layout_of(op) if is_first else reductions.second_stage(op)[1]
    inner, *_, outer = (x for x in code.loops if x.count_of("LDG") and not x.count_of("BAR"))
    trees = sum(x.overhead for x in code.loops if x.count_of("BAR"))
    once = code.instructions.overhead - outer.overhead + trees * (log2(layout.members) - 1)
    starts = layout.kept.threads.count * layout.reduced.threads.count
    total = piece.launch.blocks * piece.launch.threads * once
    total += starts * (outer.overhead + (layout.reduced.rounds - 1) * inner.overhead)
    lanes = max(layout.kept.lanes, layout.reduced.lanes)
    return Cost(values, total, inner.overhead / lanes / len(op.parts))


def light_figures(pieces: Sequence[Piece], codes: Codes, architecture: int) -> Iterator[Figure]:
    of_maps, of_reductions, seen = [], [], set()
    for piece in pieces:
        code = codes[piece.launch.source, architecture]
        of_maps += [map_cost(piece, code)] * piece.repeats
        of_reductions += [reduction_cost(piece, code, piece.op not in seen)] * piece.repeats
        seen.add(piece.op)
    share = wide_share(pieces, codes, architecture)
    yield Figure("% of dense, aligned bytes that move in 128-bit accesses", share, 90, True)
    for what, found, target in (
        ("an element of a dense or per-channel map", of_maps, 12),
        ("a value in a reduction", of_reductions, 8),
    ):
        costs = [cost for cost in found if cost]
        mean = sum(x.instructions for x in costs) / sum(x.values for x in costs)
        yield Figure(f"instructions for {what}: mean, with set-up", mean, target)
        yield Figure(f"instructions for {what}: worst loop", max(x.in_loop for x in costs), target)


def product_figures(
    steps: Mapping[str, Sequence[Step]], codes: Codes, architecture: int
) -> Iterator[Figure]:
    for precision, some in steps.items():
        found = [(op, codes[x.source, architecture].main_loop) for op, x in _products(some)]
        if precision == "float32":
            least = min(
                100 * loop.count_of("FFMA") / len(loop) for op, loop in found if op.tile.is_large
            )
            yield Figure("% multiply-adds in the float32 loop: worst large tile", least, 80, True)
            continue
        if precision == "bf16":
            found = [(op, loop) for op, loop in found if op.left.buffer.dtype is DType.BFLOAT16]
        ratios = {op: len(loop) / loop.count_of("HMMA") for op, loop in found}
        name = f"instructions for each {precision} tensor instruction"
        worst = max(ratio for op, ratio in ratios.items() if op.tile.is_large)
        yield Figure(f"{name}: worst large tile", worst, 5)
        mean = sum(op.flops * ratio for op, ratio in ratios.items()) / sum(
            op.flops for op in ratios
        )
        yield Figure(f"{name}: mean over all tiles", mean, 5)
        without = sum(not loop.count_of("LDGSTS") for _, loop in found)
        yield Figure(f"{precision} products whose loop has no cp.async", without, 0)


def plan_figures(small: Step, large: Step, lstm: Step) -> Iterator[Figure]:
    """`small` and `large` are the steps of ResNet-50 at batch sizes 16 and 128."""
    light = large.bytes_moved(is_light=True) / 1e9
    yield Figure("GB that ResNet-50's light kernels move at batch 128", light, 55)
    yield Figure("blocks run in series in ResNet-50 at batch 16", small.serial_blocks, 100)
    yield Figure("GB of partial sums in ResNet-50 at batch 16", small.partial_bytes / 1e9, 0.4)
    yield Figure("graph nodes for two LSTM layers of 100 steps", lstm.nodes.total(), 850)


def print_kernels(launches: Sequence[Launch], codes: Codes) -> None:
    print(f"{'Kernel':<26}Arch  Registers  Occupancy  Loop  Instruction mix; loads, in bits")
    for launch, architecture in product(launches, ARCHITECTURES):
        code = codes[launch.source, architecture]
        loop, occupancy = code.main_loop, code.occupancy(launch.threads)
        usage = f"{architecture:>4}  {code.registers:>9}  {occupancy:>9.0%}  {len(loop):>4}"
        print(f"{launch.name:<26}{usage}  {loop.mix()}; {loop.load_widths()}")


def print_steps(steps: Sequence[Step]) -> None:
    print(f"\n{'Step':<46}Launches  In series  Light GB  GEMM GB  Partial sums GB")
    for step in steps:
        light, heavy = (step.bytes_moved(is_light) / 1e9 for is_light in (True, False))
        counts = f"{step.nodes.total():>8}  {step.serial_blocks:>9}"
        sizes = f"{light:>8.3f}  {heavy:>7.3f}  {step.partial_bytes / 1e9:>15.3f}"
        print(f"{step.title:<46}{counts}  {sizes}")


def measure(folder: Path, jobs: int) -> Iterator[Figure]:
    plain = {name: step_of(name, folder) for name in _NETS}
    large = step_of("resnet50", folder, batch=128)
    steps = {"float32": [*plain.values()]}
    steps |= {name: [step_of("resnet50", folder, 128, name)] for name in ("tf32", "bf16")}
    pieces = [piece for step in plain.values() for piece in step.pieces]

    launches = [piece.launch for piece in pieces] + [
        x for step in plain.values() for x in step.nodes
    ]
    launches += [launch for some in steps.values() for _, launch in _products(some)]
    distinct = sorted({x.source: x for x in launches}.values(), key=lambda launch: launch.name)
    keys = list(product((launch.source for launch in distinct), ARCHITECTURES))
    with ThreadPoolExecutor(jobs) as pool:
        codes = dict(zip(keys, pool.map(lambda key: machine_code(*key), keys), strict=True))
    print_kernels(distinct, codes)
    print_steps([*plain.values(), large, *steps["tf32"], *steps["bf16"]])

    for architecture in ARCHITECTURES:
        figures = [*light_figures(pieces, codes, architecture)]
        figures += product_figures(steps, codes, architecture)
        yield from (x._replace(name=f"sm_{architecture}: {x.name}") for x in figures)
    yield Figure("bytes of spills", sum(code.spilled_bytes for code in codes.values()), 0)
    conflicts, variants = bank_conflicts(op for x in steps.values() for op, _ in _products(x))
    yield Figure(f"bank conflicts in {variants} variants of the GEMM", conflicts, 0)
    yield from plan_figures(plain["resnet50"], large, plain["lstm"])
    microseconds, uploads = host_cost("lenet", folder)
    yield Figure("microseconds of host time for a LeNet step", microseconds, 20)
    yield Figure("uploads for a LeNet step", uploads, 1)


def _products(steps: Sequence[Step]) -> list[tuple[Gemm, Launch]]:
    pieces = (piece for step in steps for piece in step.pieces if piece.launch.name == "gemm")
    return [(piece.op, piece.launch) for piece in pieces if isinstance(piece.op, Gemm)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="kernels compiled at once")
    jobs = parser.parse_args().jobs
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUPRESSO_CACHE_DIR"] = folder  # Tiles that were not timed must not be kept.
        figures = list(measure(Path(folder), jobs))
    print("", *figures, sep="\n")
    sys.exit(0 if all(figure.is_met for figure in figures) else 1)


if __name__ == "__main__":
    main()
