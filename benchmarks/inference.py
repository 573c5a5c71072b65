"""Models through `caffe.dnn`, beside ONNX Runtime, OpenVINO and, for one image, OpenCV 4.

Four well-known nets have random weights. Trained models join them if CUPRESSO_TEST_DATA names a
folder that has models/NAME/ with deploy.prototxt, weights.caffemodel and io.npz.
"""

from functools import partial

from classic_nets import FOR_INFERENCE
from deploy_models import trained_models, write_model
from driver import Driver, cold_and_warm
from predictions import BATCHES, Predictions, peer_cells, tables_by_batch
from results import Row, Rows, figure

CASES = [f"{name}/{batch}" for batch in BATCHES for name in (*trained_models(), *FOR_INFERENCE)]


def measure(case: str, driver: Driver) -> Row:
    name, batch = case.split("/")
    folder = write_model(name, driver.folder, int(batch))
    predictions = Predictions(folder, driver)
    predictions.start_ours()
    if batch == "1":
        start = partial(predictions.start, "opencv", "predictors:through_dnn", "opencv")
        predictions.try_peer("opencv", "cv2.error: ", partial(start, engine="opencv"))
    row = predictions.measure() | {"title": name}

    def start_seconds(cache: dict[str, str]) -> float:
        options = {"folder": folder, "engine": "cupresso", "variables": cache}
        with driver.start("predictors:through_dnn", **options) as contender:
            return contender.start_seconds

    if batch == "1" and predictions.detections:
        row["start"] = cold_and_warm(start_seconds)
    return row


def _cells(row: Row) -> Row:
    times = row["milliseconds"]
    cells = {"ms": figure(times["cupresso"]), **peer_cells(row)}
    if "opencv" in times:
        cells |= {"OpenCV's": figure(times["opencv"])}
        cells |= {"Speed ratio to OpenCV": times["opencv"] / times["cupresso"]}
    elif row["input"][0] == 1:
        cells |= {"OpenCV's": "cannot run"}
    return cells


def tables(rows: Rows) -> str:
    paragraphs = tables_by_batch(rows, _cells)
    if starts := [row["start"] for row in rows.values() if "start" in row]:
        warm, cold = (max(start[cache] for start in starts) for cache in ("warm", "cold"))
        paragraphs.append(
            f"From launch to the first detection takes up to {warm:.1f} s with a warm kernel "
            f"cache, and {cold:.1f} s with a cold one."
        )
    for row in rows.values():
        if reason := row.get("refusals", {}).get("opencv"):
            reason = reason.rpartition("error: ")[2]  # without OpenCV's source path
            paragraphs.append(f"OpenCV refuses {row['title']}: `{reason}`")
    return "\n\n".join(paragraphs)
