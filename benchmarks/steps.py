"""Times a net's training step beside PyTorch's. The parts `training` and `varied` share this."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import compile_cache
from agreement import relative_error, rounding_check
from driver import KEEP_MEMORY, Driver, Timer
from processes import Contender
from results import Row, Rows, figure, ratio_table
from workloads import Recipe, changed, kind_of_data, prepare, without_tests

from cupresso.protos import caffe_pb2 as pb

_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
_BF16 = ", bf16"  # ends the names of the contenders in that precision


class Steps:
    """The contenders for one net. PyTorch's each have variants, of which the fastest counts."""

    def __init__(self, recipe: Recipe, driver: Driver, twin: str | None = None) -> None:
        """`twin` names a net in torch_twins.py."""
        self._recipe, self._driver, self._twin = recipe, driver, twin
        self.solver = without_tests(prepare(recipe, driver.folder))
        self.path = driver.write(self.solver)
        self._input = [self.solver.net_param.layer[0].data_param.batch_size, *recipe.image]
        self._plain = _AVX2 if driver.settings.avx2 else {}
        tuned = self._plain | KEEP_MEMORY | compile_cache.variables()
        self._tuned = {"variables": tuned, "shared": "pytorch"}
        self._start_peer = partial(driver.start, "trainers:pytorch_step", solver=self.path)
        self._start_twin = partial(driver.start, "torch_twins:step", name=twin, batch=self._input)

    def precompile(self) -> None:
        """Put the net in the cache of `torch.compile`, in the run's precisions."""
        for bf16 in sorted({False, self._driver.settings.bf16}):
            if not self._marker(bf16).exists():
                self._start_compiled(bf16).close()
                self._marker(bf16).touch()

    def start_ours(self, solver: pb.SolverParameter) -> Contender:
        lanes = 8 if self._driver.settings.avx2 else None
        path = self._driver.write(solver)
        return self._driver.start("trainers:cupresso_step", solver=path, lanes=lanes)

    def warm_up(self) -> float:
        """Compile our kernels in a process whose memory does not count. Return a step's seconds."""
        with self.start_ours(self.solver) as first:
            self._gradient = first.ask("momentum")
            seconds = first.seconds_per_call(0)
            peaks = self._driver.once("peaks", partial(first.ask, "peaks"))
            self._floor = first.ask("floor", peaks=peaks)
        return seconds

    def measure(self, ours: Contender, others: Mapping[str, Contender | Timer]) -> Row:
        """After `warm_up`, time ours, PyTorch's and any others in the same rounds."""
        driver = self._driver
        # PyTorch needs the least memory in a process of its own, and with the plain malloc.
        plain = {"peer": self._start_peer(channels_last=True, variables=self._plain)}
        if self._twin:
            plain["twin"] = self._start_twin(variables=self._plain)
        least = min(map(_peak_of_two_steps, plain.values()))
        row: Row = {
            "title": self._recipe.title,
            "input": self._input,
            "data": kind_of_data(self.solver, driver.folder),
            "megabytes": {"cupresso": _peak_of_two_steps(ours), "pytorch": least},
            "floor": self._floor,
            "checks": [],
        }
        variants = {name: [each] for name, each in {"cupresso": ours, **others}.items()}
        pytorch = self._start_pytorch(bf16=False)
        their_gradient = pytorch["peer"][0].ask("momentum")
        for name, each in plain.items():
            pytorch[name].append(each)
        variants |= {name: driver.fastest(each) for name, each in pytorch.items()}
        if driver.settings.bf16:
            rounded = self.start_ours(changed(self.solver, precision=self.solver.BF16))
            pytorch = self._start_pytorch(bf16=True)
            row["errors"] = errors = {
                "cupresso": relative_error([self._gradient], [rounded.ask("momentum")]),
                "pytorch": relative_error([their_gradient], [pytorch["peer"][0].ask("momentum")]),
            }
            row["checks"].append(rounding_check("the first gradient", *errors.values()))
            variants["cupresso" + _BF16] = [rounded]
            variants |= {name + _BF16: driver.fastest(each) for name, each in pytorch.items()}
        return row | {"milliseconds": driver.milliseconds_of_the_best(variants)}

    def _start_pytorch(self, bf16: bool) -> dict[str, list[Contender]]:
        options = {"bf16": bf16, **self._tuned}
        variants = {"peer": [self._start_peer(channels_last=x, **options) for x in (True, False)]}
        if self._twin:
            variants["twin"] = [self._start_twin(**options)]
        if self._driver.settings.compile and self._marker(bf16).exists():
            variants["compiled"] = [self._start_compiled(bf16)]
        return variants

    def _start_compiled(self, bf16: bool) -> Contender:
        return self._start_peer(channels_last=True, compiled=True, bf16=bf16, **self._tuned)

    def _marker(self, bf16: bool) -> Path:
        return compile_cache.marker(self.solver.net_param, self._input, bf16, self._driver.settings)


def _peak_of_two_steps(contender: Contender) -> float:
    contender.seconds_per_call(0)  # PyTorch makes its momentum only at the end of the first.
    return contender.megabytes()


def speed_ratio(row: Row, ours: str = "cupresso", precision: str = "") -> float:
    """Return our speed over that of the fastest of PyTorch's contenders."""
    times = row["milliseconds"]
    theirs = (times.get(name + precision) for name in ("peer", "twin", "compiled"))
    return min(filter(None, theirs)) / times[ours + precision]


def compiled_cell(row: Row, precision: str = "") -> str:
    return figure(row["milliseconds"].get("compiled" + precision)) or "not tried"


def cost_cells(row: Row) -> dict[str, str]:
    return {
        "Over its floor": f"{row['milliseconds']['cupresso'] / row['floor']:.2f}",
        "Peak MB": figure(row["megabytes"]["cupresso"]),
        "PyTorch's MB": figure(row["megabytes"]["pytorch"]),
    }


def bf16_tables(rows: Rows) -> list[str]:
    """Return the table of the rows that have run in bf16, if there are any."""
    lines = []
    for row in (row for row in rows.values() if "errors" in row):
        times = row["milliseconds"]
        eager = min(filter(None, (times.get(name + _BF16) for name in ("peer", "twin"))))
        lines.append(
            {
                "Net, in bf16": row["title"],
                "ms a step": figure(times["cupresso" + _BF16]),
                "Eager autocast's": figure(eager),
                "`torch.compile`'s": compiled_cell(row, _BF16),
                "Speed ratio": speed_ratio(row, precision=_BF16),
                "To our float32": times["cupresso"] / times["cupresso" + _BF16],
                "Gradient's error": _percent(row["errors"]["cupresso"]),
                "PyTorch's error": _percent(row["errors"]["pytorch"]),
            }
        )
    return [ratio_table(lines)] if lines else []


def _percent(error: float) -> str:
    return f"{error:.1%}" if error <= 1 else "over 100%"
