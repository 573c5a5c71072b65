"""One image through `caffe.dnn`, beside OpenCV 4, ONNX Runtime and OpenVINO.

Four well-known nets have random weights. Trained models join them if CUPRESSO_TEST_DATA names a
folder that has models/NAME/ with deploy.prototxt, weights.caffemodel and io.npz.
"""

from functools import partial
from pathlib import Path

import numpy as np
from agreement import Outputs, differences
from classic_nets import FOR_INFERENCE
from deploy_models import trained_models, write_model
from driver import Driver, cold_and_warm
from processes import ContenderError
from results import Row, Rows, averages, figure, table, twin_check

from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_net

CASES = [*trained_models(), *FOR_INFERENCE]


def measure(case: str, driver: Driver) -> Row:
    folder = write_model(case, driver.folder)
    net = read_net(folder / "deploy.prototxt").message
    files = {"model": "deploy.prototxt", "weights": "weights.caffemodel", "output": "model.onnx"}
    driver.run("export", *(f"--{flag}={folder / name}" for flag, name in files.items()))
    start_dnn = partial(driver.start, "predictors:through_dnn", folder=folder)
    start_onnx = partial(driver.start, "predictors:through_onnx_runtime", folder=folder)
    row: Row = {"weights": "random" if case in FOR_INFERENCE else "trained"}
    workers = {
        "cupresso": start_dnn(engine="cupresso"),
        "onnxruntime": start_onnx(engine="onnxruntime", knows_sizes=True),
        "twin": start_onnx(engine="twin", knows_sizes=False),
    }
    try:
        workers["opencv"] = start_dnn(engine="opencv")
    except ContenderError as error:
        if "cv2.error" not in str(error):  # Anything but OpenCV's own refusal is our mistake.
            raise
        row["opencv_error"] = " ".join(str(error).partition("cv2.error: ")[2].split())
        print(f"OpenCV cannot run {case}: {row['opencv_error']}")
    try:
        workers["openvino"] = driver.start("predictors:through_openvino", folder=folder)
    except ContenderError as error:
        if "Exception from src/" not in str(error):  # OpenVINO's own refusals say this.
            raise
        print(f"OpenVINO cannot run {case}: {error}")
    for peer in workers.keys() - {"cupresso"}:
        compare(folder, net, peer)
    row["milliseconds"] = times = driver.milliseconds(workers)
    row["checks"] = [twin_check("ONNX Runtime", times["onnxruntime"], times["twin"])]

    def start_seconds(cache: dict[str, str]) -> float:
        with start_dnn(engine="cupresso", variables=cache) as worker:
            return worker.start_seconds

    if _detections(net):
        row["start"] = cold_and_warm(start_seconds)
    return row


def compare(folder: Path, net: pb.NetParameter, peer: str) -> None:
    """Raise if the result that a peer has saved is not ours."""
    ours, theirs = (_saved_outputs(folder, net, engine) for engine in ("cupresso", peer))
    if found := list(differences(ours, theirs, _detections(net))):
        raise ContenderError(f"{peer} computes something else. {' '.join(found)}")


def _saved_outputs(folder: Path, net: pb.NetParameter, engine: str) -> Outputs:
    """Return them by their blobs' names. OpenCV's interface names an output after its layer."""
    is_dnn = engine in ("cupresso", "opencv")
    tops = {layer.name: layer.top[0] for layer in net.layer if layer.top and is_dnn}
    with np.load(folder / f"{engine}.npz") as arrays:
        return {tops.get(name, name): arrays[name] for name in arrays}


def _detections(net: pb.NetParameter) -> list[str]:
    return [layer.top[0] for layer in net.layer if layer.type == "DetectionOutput"]


def tables(rows: Rows) -> str:
    lines, ratios, over_fastest = [], {"opencv": [], "onnxruntime": [], "openvino": []}, []
    for case, row in rows.items():
        times = dict(row["milliseconds"])
        times["onnxruntime"] = min(times["onnxruntime"], times["twin"])
        cells = [figure(times.get(engine)) or "cannot run" for engine in ("cupresso", *ratios)]
        fastest = min(times[peer] for peer in ratios.keys() & times.keys())
        over_fastest.append(fastest / times["cupresso"])
        lines.append([case, row["weights"], *cells, f"{over_fastest[-1]:.2f}"])
        for peer in ratios.keys() & times.keys():
            ratios[peer].append(times[peer] / times["cupresso"])
    labels = "Speed ratio, geometric mean", "Speed ratio, median"
    for label, *cells in zip(labels, *map(averages, (*ratios.values(), over_fastest)), strict=True):
        lines.append([label, "", "", *cells])
    header = ["Model", "Weights", "ms", "OpenCV's", "ONNX Runtime's", "OpenVINO's"]
    paragraphs = [table([*header, "Speed ratio to the fastest"], lines)]
    if starts := [row["start"] for row in rows.values() if "start" in row]:
        warm, cold = (max(start[cache] for start in starts) for cache in ("warm", "cold"))
        paragraphs.append(
            f"From launch to the first detection takes up to {warm:.1f} s with a warm kernel "
            f"cache, and {cold:.1f} s with a cold one."
        )
    for case, row in rows.items():
        if "opencv_error" in row:
            reason = row["opencv_error"].rpartition("error: ")[2]  # without OpenCV's source path
            paragraphs.append(f"OpenCV refuses {case}: `{reason}`")
    return "\n\n".join(paragraphs)
