"""Trains a maxout net on MNIST in the four stages of Maxout Networks.

  train      on the first 50,000 training digits
  validate   on the last 10,000
  continue   on all 60,000, from the weights of `train`
  test       on the test set, which no other stage reads

With no stage named, all four run. A stage needs the results of the one that it starts from.
After an interruption, --resume skips the finished stages and goes on from the latest snapshot.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import caffe
from caffe.proto import caffe_pb2

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
# For each stage: the digits that it scores, their number, and the net's stage that reads them.
SCORED = {
    "train": ("first 50,000", 50_000, ["first"]),
    "validate": ("last 10,000", 10_000, ["last"]),
    "continue": ("all 60,000", 60_000, ["all"]),
    "test": ("test set", 10_000, []),
}
STARTS_FROM = {"validate": "train", "continue": "train", "test": "continue"}
RESUME, EPOCHS_PER_SNAPSHOT = "--snapshot=auto", 20


@dataclass(frozen=True)
class Result:
    weights: str  # a file in the run's folder
    accuracy: float
    loss: float
    seconds: float


class Run:
    """The stages of one net and seed. Their results are kept in `folder`."""

    def __init__(self, name: str, seed: int, folder: Path, flags: list[str]) -> None:
        self.name, self.seed, self.folder, self.flags = name, seed, folder, flags
        self.first, self.second = (
            text_format.Parse(path.read_text("utf-8-sig"), caffe_pb2.SolverParameter())
            for path in (HERE / f"{name}_solver{end}.prototxt" for end in ("", "_continue"))
        )
        self.record = folder / f"{name}_seed{seed}.json"
        saved = json.loads(self.record.read_text()) if self.record.exists() else {}
        self.results = {stage: Result(**fields) for stage, fields in saved.items()}

    def run(self, stage: str) -> None:
        start = time.perf_counter()
        if stage == "train":
            weights = self.solve(stage, self.first, keep_best=self.first.HasField("watch"))
        elif (earlier := STARTS_FROM[stage]) not in self.results:
            sys.exit(f'{self.folder} has no results of "{earlier}". Run that stage first.')
        elif stage == "continue":
            weights = self.solve(stage, self.continuing_solver(), keep_best=False)
        else:
            weights = self.folder / self.results[earlier].weights
        means = self.score(weights, stage, caffe.TEST)
        self.forget(stage)
        seconds = time.perf_counter() - start
        self.results[stage] = Result(weights.name, means["accuracy"], means["loss"], seconds)
        rows = {stage: asdict(result) for stage, result in self.results.items()}
        self.record.write_text(json.dumps(rows, indent=2))

    def forget(self, stage: str) -> None:
        """Drop a stage's result, and those that were derived from it."""
        self.results.pop(stage, None)
        for later in (later for later, earlier in STARTS_FROM.items() if earlier == stage):
            self.forget(later)

    def continuing_solver(self) -> caffe_pb2.SolverParameter:
        solver, weights = self.second, self.folder / self.results["train"].weights
        solver.weights[:] = [str(weights)]
        if solver.watch.HasField("target"):
            # The paper goes on at the best epoch's rate and momentum, until the loss on the last
            # 10,000 digits is as low as that epoch's was on the first 50,000.
            best = caffe.get_solver(str(self.file("train", "_solver.prototxt")))
            best.restore(str(weights.with_suffix(".solverstate")))
            solver.base_lr, solver.momentum = best.lr, best.momentum
            solver.watch.target = self.score(weights, "train", solver.test_state[0].phase)["loss"]
        return solver

    def solve(self, stage: str, solver: caffe_pb2.SolverParameter, keep_best: bool) -> Path:
        """Run `caffe train`, show and save its log, and return the weights."""
        solver.random_seed, solver.snapshot_prefix = self.seed, str(self.file(stage, ""))
        if solver.HasField("watch"):  # These are the long runs.
            solver.snapshot = EPOCHS_PER_SNAPSHOT * solver.test_interval
        path, log = self.file(stage, "_solver.prototxt"), self.file(stage, ".log")
        self.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(str(solver))
        command = ["caffe", "train", f"--solver={path}", "--minloglevel=0", *self.flags]
        with (
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
            log.open("a" if RESUME in self.flags else "w", buffering=1) as copy,
        ):
            for line in process.stderr or ():
                sys.stderr.write(line)
                copy.write(line)
        text = log.read_text()
        if process.returncode or "stopped early" in text.rpartition("Starting Optimization")[2]:
            sys.exit(f'The stage "{stage}" did not finish. Its log is {log}.')
        if keep_best:
            return self.file(stage, "_best.caffemodel")
        return Path(re.findall(r"Snapshotting to binary proto file (.*)", text)[-1])

    def score(self, weights: Path, stage: str, phase: int) -> dict[str, float]:
        """Return the mean of each output over the digits of `stage`. In TRAIN, dropout is on."""
        _, count, stages = SCORED[stage]
        caffe.set_random_seed(self.seed)
        net = caffe.Net(self.first.net, phase, weights=str(weights), stages=stages)
        batches = [
            {name: float(value) for name, value in net.forward().items()}
            for _ in range(count // net.blobs["label"].num)
        ]
        return {name: float(np.mean([batch[name] for batch in batches])) for name in batches[0]}

    def file(self, stage: str, ending: str) -> Path:
        return self.folder / f"{self.name}_seed{self.seed}_{stage}{ending}"

    def report(self) -> None:
        print(f"{'stage':10}{'digits':14}{'accuracy':>9}{'loss':>9}{'seconds':>9}")
        for stage, (digits, _, _) in SCORED.items():
            if row := self.results.get(stage):
                print(f"{stage:10}{digits:14}{row.accuracy:9.4f}{row.loss:9.4f}{row.seconds:9.0f}")
        if "test" in self.results:
            print(f"test accuracy = {self.results['test'].accuracy:.4f}")


def parse_arguments() -> argparse.Namespace:
    nets = sorted(path.name.split("_solver")[0] for path in HERE.glob("*_solver.prototxt"))
    parser = argparse.ArgumentParser(
        "train_maxout.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("net", metavar="NET", choices=nets, help="\n".join(nets))
    parser.add_argument("stages", metavar="STAGE", nargs="*", help=", ".join(SCORED))
    parser.add_argument("--seed", type=int, default=1, help="1 by default")
    parser.add_argument("--output", type=Path, default=HERE / "runs", help="a folder for the files")
    parser.add_argument("--resume", action="store_true", help="go on with an interrupted run")
    device = parser.add_mutually_exclusive_group()
    device.add_argument("--gpu", type=int, help="train on this GPU")
    device.add_argument("--cpu", action="store_true", help="train on the CPU even with a GPU")
    arguments = parser.parse_intermixed_args()
    if unknown := [stage for stage in arguments.stages if stage not in SCORED]:
        parser.error(f'unknown stage "{unknown[0]}". Use {", ".join(SCORED)}.')
    if not 0 <= arguments.seed < 2**31:
        parser.error("--seed must be at least 0 and below 2147483648.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    flags = ["--cpu"] if arguments.cpu else []
    if arguments.gpu is not None:
        flags.append(f"--gpu={arguments.gpu}")
    if arguments.resume:
        flags.append(RESUME)
    run = Run(arguments.net, arguments.seed, arguments.output.resolve(), flags)
    os.chdir(ROOT)  # The nets name their databases from there.
    caffe.init_log(1)
    for stage in SCORED:
        is_done = arguments.resume and stage in run.results
        if stage in (arguments.stages or SCORED) and not is_done:
            run.run(stage)
    run.report()


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, text_format.ParseError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
