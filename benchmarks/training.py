"""`make bench`: each recipe's training step beside PyTorch and Caffe, and its other costs.

Caffe takes part if CAFFE_REFERENCE names the prefix that it is installed under.
"""

import argparse
import os
import tempfile
from pathlib import Path

import footprint
import step_times
from verdicts import report
from workloads import RECIPES, Recipe, prepare

from cupresso.backends.cpu import CpuBackend
from cupresso.protos import caffe_pb2 as pb

# The least speed-ups.
_SPEED_UPS = {
    "lenet": {"pytorch": 2.5, "caffe": 4},
    "cifar10_quick": {"pytorch": 2.5, "caffe": 8},
    "paper_mlp": {"pytorch": 1.3},
    "paper_conv": {"pytorch": 1.3},
    **{name: {"pytorch": 1.5} for name in ("cifar10_full", "resnet20", "vgg16")},
    **{name: {"pytorch": 1.2} for name in ("alexnet", "googlenet", "mobilenet")},
    **{name: {"pytorch": 1.0} for name in ("resnet50", "lstm")},
}
_MEGABYTES = {"lenet": 300, "cifar10_quick": 500}
_COLD_START, _WARM_START = 6, 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=", ".join(RECIPES))
    parser.add_argument("--compile", action="store_true", help="also try torch.compile (slow)")
    parser.add_argument("--avx2", action="store_true", help="keep both sides from AVX-512")
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
        os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # which contender.py follows too
    names = ["cupresso", "pytorch, channels_last", "pytorch, contiguous"]
    names += ["pytorch, compiled"] * arguments.compile
    if os.environ.get("CAFFE_REFERENCE"):
        names += ["caffe, 2 threads", "caffe, 1 thread"]
    else:
        print("CAFFE_REFERENCE is not set, so Caffe is left out.")
    print(f"Processor: {CpuBackend(step_times.THREADS).describe()}")
    with tempfile.TemporaryDirectory() as folder:
        for recipe in arguments.recipes:
            _benchmark(recipe, names, Path(folder))


def _benchmark(name: str, contenders: list[str], folder: Path) -> None:
    recipe, targets = RECIPES[name], _SPEED_UPS[name]
    solver = prepare(recipe, folder)
    print(f"\n{name}")
    contenders = [each for each in contenders if each.startswith(("cupresso", *targets))]
    times = step_times.measure(solver, recipe.steps, contenders, folder)
    for contender, milliseconds in times.items():
        print(f"  {contender:34}{milliseconds:8.2f} ms a step")
    fastest = min((each for each in times if each.startswith("pytorch")), key=times.__getitem__)
    ours, limit = (step_times.peak_megabytes(solver, x, folder) for x in ("cupresso", fastest))
    report("memory, with pytorch's as target", ours, "MB", round(limit), ours <= limit)
    for peer, target in targets.items():
        if theirs := [time for contender, time in times.items() if contender.startswith(peer)]:
            ratio = min(theirs) / times["cupresso"]
            report(f"speed over the best {peer}", ratio, "x", target, ratio >= target)
    if name in _MEGABYTES:
        _report_footprint(solver, recipe, _MEGABYTES[name], folder)


def _report_footprint(
    solver: pb.SolverParameter, recipe: Recipe, megabytes: int, folder: Path
) -> None:
    cold, warm = footprint.start_seconds(solver, folder)
    report("start, cold cache", cold, "s", _COLD_START, cold <= _COLD_START)
    report("start, warm cache", warm, "s", _WARM_START, warm <= _WARM_START)
    peak = footprint.peak_megabytes(solver, recipe, folder)
    report("peak memory", peak, "MB", megabytes, peak <= megabytes)
    kernels = footprint.kernels_for_new_sizes(solver, recipe)
    report("kernels for fifty more sizes", kernels, "", 0, kernels == 0)


if __name__ == "__main__":
    main()
