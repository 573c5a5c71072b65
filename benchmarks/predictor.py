"""One engine that predicts, in a process of its own.

Usage: predictor.py NAME FOLDER. The folder is as `inference.py` leaves it. This saves the first
result there. Then for each number on standard input, it predicts for so many milliseconds, and
prints the mean time of one call.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

THREADS = int(os.environ["OMP_NUM_THREADS"])


def through_dnn(dnn: Any, folder: Path, x: Any) -> Callable[[], Any]:
    net = dnn.readNetFromCaffe(str(folder / "deploy.prototxt"), str(folder / "weights.caffemodel"))
    names = net.getUnconnectedOutLayersNames()

    def predict() -> Any:
        net.setInput(x)
        return net.forward(names)

    return predict


def through_onnx_runtime(folder: Path, x: Any) -> Callable[[], Any]:
    """It is told the input's sizes, so that it can fold all that follows from them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    for name, size in zip(("batch", "", "height", "width"), x.shape, strict=False):
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    given = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, given)


def predictor(name: str, folder: Path) -> Callable[[], Any]:
    x = np.load(folder / "input.npy")
    if name == "onnxruntime":
        return through_onnx_runtime(folder, x)
    if name == "cupresso":
        import caffe

        return through_dnn(caffe.dnn, folder, x)
    import cv2

    cv2.setNumThreads(THREADS)
    return through_dnn(cv2.dnn, folder, x)


def main() -> None:
    name, folder = sys.argv[1], Path(sys.argv[2])
    predict = predictor(name, folder)
    np.savez(folder / f"{name}.npz", *predict())
    print("ready", flush=True)
    for line in sys.stdin:
        for _ in range(3):
            predict()
        start, calls = time.perf_counter(), 0
        while (spent := 1000 * (time.perf_counter() - start)) < int(line):
            predict()
            calls += 1
        print(spent / calls, flush=True)


if __name__ == "__main__":
    main()
