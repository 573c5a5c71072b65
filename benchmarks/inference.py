"""`make bench`: one image through `caffe.dnn`, beside OpenCV 4 and ONNX Runtime.

Four well-known nets have random weights. Trained models join them if CUPRESSO_TEST_DATA names a
folder that has models/NAME/ with deploy.prototxt, weights.caffemodel and io.npz.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from classic_nets import FOR_INFERENCE
from step_times import ask, environment
from verdicts import report

import caffe

_ENGINES = ("cupresso", "opencv", "onnxruntime")
_SPEED_UPS = {"opencv": 1.3, "onnxruntime": 0.9}
_COLD_START, _WARM_START = 10, 1.5
_ROUNDS, _MILLISECONDS = 5, 200


def main() -> None:
    data = os.environ.get("CUPRESSO_TEST_DATA")
    trained = {x.parent.name: x.parent for x in Path(data).glob("models/*/io.npz")} if data else {}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*sorted(trained), *FOR_INFERENCE])
    print(f"\n{'milliseconds':28}" + "".join(f"{name:>13}" for name in _ENGINES))
    rows, starts = [], {}
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            _copy(trained[name], folder) if name in trained else write_random(name, folder)
            rows.append(times := measure(folder))
            if "DetectionOutput" in (folder / "deploy.prototxt").read_text():
                starts[name] = _start_seconds(folder)
        cells = (f"{times[x]:13.3f}" if x in times else f"{'cannot run':>13}" for x in _ENGINES)
        print(f"{name:28}{''.join(cells)}", flush=True)
    for peer, target in _SPEED_UPS.items():
        ratios = [times[peer] / times["cupresso"] for times in rows if peer in times]
        mean = statistics.geometric_mean(ratios)
        report(f"speed over {peer}, {len(ratios)} nets", mean, "x", target, mean >= target)
    for name, (cold, warm) in starts.items():
        print(f"first detection of {name}")
        report("cold cache", cold, "s", _COLD_START, cold <= _COLD_START)
        report("warm cache", warm, "s", _WARM_START, warm <= _WARM_START)


def write_random(name: str, folder: Path) -> None:
    build, side = FOR_INFERENCE[name]
    spec, x = caffe.NetSpec(), np.random.default_rng(0).random((1, 3, side, side), np.float32)
    spec["data"] = caffe.layers.Input(shape={"dim": x.shape})
    spec["result"] = build(spec["data"])
    (folder / "deploy.prototxt").write_text(str(spec.to_proto()))
    np.save(folder / "input.npy", x)
    caffe.init_log(1)
    caffe.set_random_seed(1)
    net = caffe.Net(str(folder / "deploy.prototxt"), caffe.TEST)
    for layer in net.layers:
        if layer.type == "BatchNorm":  # A variance above 1 keeps the sums of a ResNet small.
            layer.blobs[1].data[...], layer.blobs[2].data[...] = 1.2, 1
    net.save(str(folder / "weights.caffemodel"))


def _copy(model: Path, folder: Path) -> None:
    for name in ("deploy.prototxt", "weights.caffemodel"):
        shutil.copyfile(model / name, folder / name)
    with np.load(model / "io.npz") as arrays:
        (x,) = (arrays[key] for key in arrays if key.startswith("in/"))
    np.save(folder / "input.npy", x[:1].astype(np.float32))


def measure(folder: Path) -> dict[str, float]:
    """Median milliseconds of the engines that can run the model. Rounds interleave."""
    files = "--model=deploy.prototxt", "--weights=weights.caffemodel", "--output=model.onnx"
    command = Path(sys.executable).with_name("caffe"), "export", *files, "--minloglevel=2"
    subprocess.run(command, cwd=folder, check=True)
    with ExitStack() as stack:
        started = {name: stack.enter_context(_start(name, folder)) for name in _ENGINES}
        ready = {name: x for name, x in started.items() if x.stdout and x.stdout.readline()}
        rounds = [{n: ask(x, _MILLISECONDS) for n, x in ready.items()} for _ in range(_ROUNDS)]
    for peer in set(ready) - {"cupresso"}:
        _compare(folder, peer)
    return {name: statistics.median(times[name] for times in rounds) for name in ready}


def _compare(folder: Path, peer: str) -> None:
    """By sums, since outputs come in other orders, and only some pad detections with zeros."""
    ours, theirs = (
        sum(np.square(x, dtype=float).sum() for x in np.load(folder / f"{name}.npz").values())
        for name in ("cupresso", peer)
    )
    if not abs(ours - theirs) <= 1e-2 * theirs:
        raise SystemExit(f"{peer} computes something else: {theirs} for {ours}.")


def _start(name: str, folder: Path, **settings: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("predictor.py"), name, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if name == "opencv" else None,
        text=True,
        env=environment() | settings,
    )


def _start_seconds(folder: Path) -> tuple[float, float]:
    """From launch to the first result, with a cold cache and with a warm one."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        with _start("cupresso", folder, CUPRESSO_CACHE_DIR=str(folder / "cache")) as process:
            assert process.stdout and process.stdout.readline()
            seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


if __name__ == "__main__":
    main()
