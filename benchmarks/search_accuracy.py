"""`caffe search` with its defaults on data sets NAME/NAME_TRAIN.ts and NAME/NAME_TEST.ts."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_MAX_SECONDS = 180


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="one for each data set")
    parser.add_argument(
        "--output", type=Path, help="keeps the models and reports in this new folder"
    )
    arguments, accuracies = parser.parse_args(), []
    if arguments.output:
        arguments.output.mkdir(parents=True)  # In an old one, the searches would resume.
    print(f"{'':24}{'':10}{'ours':>9}{'1-NN':>9}{'seconds':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in arguments.folders:
            command = [Path(sys.executable).with_name("caffe"), "search", "--minloglevel=2"]
            command += [f"--{x.lower()}={folder / folder.name}_{x}.ts" for x in ("TRAIN", "TEST")]
            command.append(f"--output={Path(arguments.output or scratch, folder.name)}")
            start = time.perf_counter()
            words = subprocess.check_output(command, text=True).split()
            seconds, metric, theirs, ours = (
                time.perf_counter() - start,
                words[1],
                float(words[3]),
                float(words[-1]),
            )
            is_worse = ours > theirs if metric == "RMSE" else ours < theirs
            misses = "  MISSED 1-NN" if is_worse else ""
            if seconds > _MAX_SECONDS:
                misses += "  MISSED the time"
            print(
                f"{folder.name:24}{metric:10}{ours:9.4f}{theirs:9.4f}{seconds:9.0f}{misses}",
                flush=True,
            )
            if metric == "accuracy":
                accuracies.append(ours)
    if accuracies:
        print(f"{'mean':24}{'accuracy':10}{statistics.mean(accuracies):9.4f}")


if __name__ == "__main__":
    main()
