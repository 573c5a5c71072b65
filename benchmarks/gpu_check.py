"""`make gpu-check`: the tests, two nets beside the cpu back end, and three beside PyTorch.

It generates its data and needs no network. It exits 1 if a check fails.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpu_stage import Findings, read_findings
from gpu_tests import SUITES
from workloads import RECIPES, ROOT, prepare, without_tests

from cupresso.errors import CupressoError
from cupresso.formats.atomic import write_file

# Seconds. The checks run side by side and the timings one by one, which adds up to 19 minutes.
# A large net spends a quarter of a minute in NVRTC alone, and PyTorch longer in cuDNN's search.
_MACHINE_LIMIT, _CHECK_LIMIT, _TIMING_LIMIT, _LARGE_TIMING_LIMIT = 60, 270, 60, 150
_RECORDS = 2000
# The least speed-ups over PyTorch with its default settings.
_NETS: dict[str, dict[str, float]] = {
    "lenet": {"eager": 3, "graphed": 1.2},
    "cifar10_quick": {"eager": 3, "graphed": 1.2},
    "resnet50": {"eager": 1, "graphed": 1},
}
# These are only timed, with a tenth of the steps, and at a batch size that keeps a card busy.
_LARGE = {"resnet50": 64}
# PyTorch's stages, and whether each is set to our precision. By default it convolves in TF32.
_TORCH_STAGES = {"in PyTorch": False, "in PyTorch, same precision": True}
# How far the first losses of the two sides may differ, in float32 and where either uses TF32.
_LOSS_TOLERANCE, _TF32_LOSS_TOLERANCE = 1e-4, 5e-3


@dataclass(frozen=True)
class Stage:
    """A function that runs in a process of its own, since one fault spoils a CUDA context."""

    name: str
    function: str  # as module:name
    arguments: list[Any]
    limit: float


class Report:
    """The results so far. They are saved after every stage, so a crash loses none."""

    def __init__(self, path: Path, settings: Findings) -> None:
        self.path, self.stages = path, dict[str, Findings]()
        self._settings = settings
        path.parent.mkdir(parents=True, exist_ok=True)
        self.save("unfinished")

    def add(self, name: str, findings: Findings) -> None:
        self.stages[name] = findings
        self.save("unfinished")
        line = f"{name:42}{findings['status']:9}{findings['seconds']:4.0f} s"
        print(f"{line}  {findings.get('summary', '')}", flush=True)

    def save(self, status: str) -> None:
        contents = {"status": status, "settings": self._settings, "stages": self.stages}
        write_file(self.path, f"{json.dumps(contents, indent=2)}\n".encode())


def main() -> int:
    options = _parse_options()
    settings = {name: value for name, value in vars(options).items() if name != "path"}
    try:
        report = Report(options.path, settings)
    except (OSError, CupressoError) as error:
        sys.exit(f"The results cannot be saved: {error}")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)

        def run(stage: Stage) -> tuple[str, Findings]:
            return stage.name, run_stage(replace(stage, limit=stage.limit * options.slack), folder)

        report.add(*run(Stage("machine", "gpu_machine:describe", [], _MACHINE_LIMIT)))
        if report.stages["machine"]["status"] == "passed":
            solvers = {name: _write_solver(name, options.batch, folder) for name in options.recipes}
            with ThreadPoolExecutor(options.jobs) as pool:
                running = [pool.submit(run, stage) for stage in _checks(solvers, options)]
                for future in as_completed(running):
                    report.add(*future.result())
            for stage in _timings(solvers, options):
                report.add(*run(stage))
            for net in solvers:
                report.add(
                    f"{net} over PyTorch", compare_with_pytorch(net, report.stages, options.tf32)
                )
    has_failed = any(stage["status"] == "failed" for stage in report.stages.values())
    report.save("failed" if has_failed else "passed")
    print(f"{'FAILED' if has_failed else 'Passed'}. The results are in {report.path}")
    return int(has_failed)


def run_stage(stage: Stage, folder: Path) -> Findings:
    """Run a stage, and return everything that it reported, with a status."""
    path, log_path = folder / f"{stage.name}.jsonl", folder / f"{stage.name}.log"
    script = Path(__file__).resolve().with_name("gpu_stage.py")
    command = [sys.executable, script, stage.function, json.dumps(stage.arguments), path]
    # Tiles that were timed while stages shared the card must reach no other stage, nor the user's
    # cache. Compiled kernels do not depend on a timing, so the stages share those.
    environment = os.environ | {
        "CUPRESSO_CACHE_DIR": str(folder / f"{stage.name}.cache"),
        "CUPY_CACHE_DIR": str(folder / "kernels"),
    }
    path.touch()
    start, fault = time.perf_counter(), None
    with log_path.open("w") as log:
        try:
            subprocess.run(
                command, stdout=log, stderr=log, env=environment, timeout=stage.limit, check=True
            )
        except subprocess.TimeoutExpired:
            fault = f"stopped at its limit of {stage.limit:g} s"
        except subprocess.CalledProcessError as error:
            fault = f"crashed with exit status {error.returncode}; the JSON holds its output"
    findings = {"status": "passed", "seconds": round(time.perf_counter() - start, 1)}
    findings |= read_findings(path)
    if fault:
        output = log_path.read_text(errors="replace").splitlines()[-60:]
        findings |= {"status": "failed", "summary": fault, "output": output}
    return findings


def _checks(solvers: dict[str, str], options: argparse.Namespace) -> list[Stage]:
    tests = [
        Stage(f"{suite} tests", "gpu_tests:run", [suite, options.tests], _CHECK_LIMIT)
        for suite in SUITES
    ]
    return tests + [
        Stage(f"{name} {title}", "gpu_agreement:compare", [path, options.steps, tf32], _CHECK_LIMIT)
        for name, path in solvers.items()
        if name not in _LARGE
        for title, tf32 in (("beside cpu", False), ("beside cpu, TF32", True))
    ]


def _timings(solvers: dict[str, str], options: argparse.Namespace) -> list[Stage]:
    stages = []
    for name, path in solvers.items():
        steps = -(-options.timed_steps // (10 if name in _LARGE else 1))
        limit = _LARGE_TIMING_LIMIT if name in _LARGE else _TIMING_LIMIT
        common = [path, steps, options.rounds]
        stages.append(Stage(f"{name} times", "gpu_times:measure", [*common, options.tf32], limit))
        for title, is_matched in _TORCH_STAGES.items():
            arguments = [*common, options.tf32 if is_matched else None, options.torch_device]
            stages.append(Stage(f"{name} {title}", "gpu_torch:measure", arguments, limit))
    return stages


def compare_with_pytorch(net: str, stages: dict[str, Findings], tf32: bool) -> Findings:
    """Work out the speed-ups over PyTorch's better layout.

    A target that is missed fails no check. A first loss that differs does, because the two sides
    start from the same weights and the same batch.
    """
    ours, ratios, verdicts = stages[f"{net} times"], {}, []
    for title, is_matched in _TORCH_STAGES.items():
        theirs = stages[f"{net} {title}"]
        if "first_loss" in ours and "first_loss" in theirs:
            our_loss, their_loss = float(ours["first_loss"]), float(theirs["first_loss"])
            tolerance = _LOSS_TOLERANCE if is_matched and not tf32 else _TF32_LOSS_TOLERANCE
            if not math.isclose(our_loss, their_loss, rel_tol=tolerance):
                summary = f"the first loss is {our_loss:.6g}, but {their_loss:.6g} {title}"
                return {"status": "failed", "seconds": 0, "summary": summary}
        for mode, target in _NETS[net].items():
            times = [x for key, x in theirs.get("milliseconds", {}).items() if key.startswith(mode)]
            if not times or "milliseconds" not in ours:
                continue
            name = f"{mode}, same precision" if is_matched else mode
            ratios[name] = ratio = min(times) / ours["milliseconds"]["whole step"]
            verdict = f"{name} {ratio:.2f}x"
            if not is_matched:
                verdict += f", {'meets' if ratio >= target else 'MISSES'} {target}x"
            verdicts.append(verdict)
    status = "passed" if ratios else "skipped"
    return {"status": status, "seconds": 0, "ratios": ratios, "summary": "; ".join(verdicts)}


def _write_solver(name: str, batch: int | None, folder: Path) -> str:
    records = min(RECIPES[name].records, _RECORDS)
    solver = without_tests(prepare(replace(RECIPES[name], records=records), folder, noise=True))
    batch = batch or _LARGE.get(name)
    for layer in solver.net_param.layer:
        if batch and layer.type == "Data":
            layer.data_param.batch_size = batch
    path = folder / f"{name}.prototxt"
    path.write_text(str(solver))
    return str(path)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0 but got {text}")
    return int(text)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    default = Path(os.environ.get("OUT") or ROOT / "build", "gpu-check.json")
    parser.add_argument("path", nargs="?", type=Path, default=default, help="the results file")
    add = parser.add_argument
    add("--recipes", nargs="+", choices=[*_NETS], default=[*_NETS], help="the nets")
    add("--tests", default="", help="runs only the tests that match, as pytest's -k does")
    add("--tf32", action="store_true", help="times our step with TF32")
    add("--batch", type=_count, help="replaces each recipe's batch size")
    add("--steps", type=_count, default=20, help="steps to compare with the cpu back end")
    add("--timed-steps", type=_count, default=100, help="steps in each timed round")
    add("--rounds", type=_count, default=7, help="timed rounds; the median counts")
    add("--torch-device", choices=["cuda", "cpu"], default="cuda", help="where PyTorch runs")
    add("--jobs", type=_count, default=8, help="checks at once; 1 for a card in exclusive mode")
    add("--slack", type=_count, default=1, help="multiplies every time limit")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
