"""`caffe search` with its defaults, on files NAME_TRAIN.* with a NAME_TEST.* beside each."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cupresso.search.tuning import DEFAULT_BUDGET

_LEEWAY = 1.2  # of the budget


@dataclass(frozen=True)
class Outcome:
    name: str
    metric: str
    ours: float
    nearest_neighbour: float
    seconds: float


def paired_test_file(train: Path) -> Path:
    return train.with_name(train.name.replace("_TRAIN", "_TEST"))


def search(train: Path, output: Path, budget: int, threads: int) -> Outcome:
    name = train.name.partition("_TRAIN")[0]
    command = [Path(sys.executable).with_name("caffe"), "search", "--minloglevel=2"]
    command += [
        f"--train={train}",
        f"--test={paired_test_file(train)}",
        f"--output={output / name}",
    ]
    variables, start = os.environ | {"OMP_NUM_THREADS": str(threads)}, time.perf_counter()
    lines = subprocess.check_output([*command, f"--budget={budget}"], text=True, env=variables)
    first, *_, last = (line.split() for line in lines.splitlines())
    return Outcome(name, last[1], float(last[-1]), float(first[-1]), time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the training file of each data set")
    parser.add_argument("--output", type=Path, help="keeps the models in this new folder")
    parser.add_argument("--budget", type=int, default=DEFAULT_BUDGET)
    parser.add_argument(
        "--jobs", type=int, default=1, help="searches at once, which share the cores"
    )
    arguments, accuracies = parser.parse_args(), []
    if arguments.output:
        arguments.output.mkdir(parents=True)  # In an old one, the searches would resume.
    threads = max(len(os.sched_getaffinity(0)) // arguments.jobs, 1)
    print(f"{'':24}{'':10}{'ours':>9}{'1-NN':>9}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        settings = Path(arguments.output or scratch), arguments.budget, threads
        for found in pool.map(lambda file: search(file, *settings), arguments.files):
            ours, theirs = found.ours, found.nearest_neighbour
            is_worse = ours > theirs if found.metric == "RMSE" else ours < theirs
            misses = "  MISSED 1-NN" if is_worse else ""
            if found.seconds > _LEEWAY * arguments.budget:
                misses += "  MISSED the time"
            figures = f"{ours:9.4f}{theirs:9.4f}{found.seconds:9.0f}"
            print(f"{found.name:24}{found.metric:10}{figures}{misses}", flush=True)
            if found.metric == "accuracy":
                accuracies.append(ours)
    if accuracies:
        print(f"{'mean':24}{'accuracy':10}{statistics.mean(accuracies):9.4f}")


if __name__ == "__main__":
    main()
