"""What workers time for inference: `caffe.dnn`, OpenCV, ONNX Runtime and OpenVINO.

Each function takes a folder as deploy_models.py writes it, and imports only its own engine. The
first result is saved there, by the names of the outputs, as ENGINE.npz or ENGINE_bf16.npz.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from image_sizes import images_of_new_sizes

THREADS = int(os.environ["OMP_NUM_THREADS"])


def _dnn(engine: str) -> Any:
    if engine == "opencv":
        import cv2

        cv2.setNumThreads(THREADS)
        return cv2.dnn
    from caffe import dnn

    return dnn


def _read_net(folder: str, engine: str) -> Any:
    files = f"{folder}/deploy.prototxt", f"{folder}/weights.caffemodel"
    return _dnn(engine).readNetFromCaffe(*files)


def blob_from_frame(engine: str) -> Callable[[], Any]:
    """From a frame of 1080p video to the input of an SSD."""
    frame = (np.arange(1080 * 1920 * 3) % 251).astype(np.uint8).reshape(1080, 1920, 3)
    return partial(_dnn(engine).blobFromImage, frame, 1, (300, 300), (104, 177, 123))


def detect(folder: str, engine: str) -> Callable[[], Any]:
    """The worker's own first call is the first detection."""
    net, frame = _read_net(folder, engine), np.full((480, 640, 3), 128, np.uint8)

    def predict() -> Any:
        net.setInput(_dnn(engine).blobFromImage(frame, 1 / 255, (300, 300)))
        return net.forward()

    return predict


def _save(folder: str, engine: str, outputs: Iterable[tuple[str, Any]], bf16: bool = False) -> None:
    np.savez(f"{folder}/{engine}{'_bf16' if bf16 else ''}.npz", **dict(outputs))


def through_dnn(folder: str, engine: str, bf16: bool = False) -> Callable[[], Any]:
    net, image = _read_net(folder, engine), np.load(f"{folder}/input.npy")
    if bf16:
        net.setPrecision("bf16")
    names = net.getUnconnectedOutLayersNames()

    def predict() -> Any:
        net.setInput(image)
        return net.forward(names)

    _save(folder, engine, zip(names, predict(), strict=True), bf16)
    return predict


def dnn_at_sizes(
    folder: str, engine: str, least: Sequence[int], most: Sequence[int], first: int
) -> Callable[[], Any]:
    """Each call has a new size. It has seen `first` sizes once the worker has started."""
    net, images = _read_net(folder, engine), images_of_new_sizes(least, most)

    def predict() -> Any:
        net.setInput(next(images))
        return net.forward()

    for _ in range(first - 1):
        predict()
    return predict


def through_onnx_runtime(folder: str, engine: str, knows_sizes: bool) -> Callable[[], Any]:
    """With `knows_sizes`, it is told the input's sizes, and can fold all that follows from them."""
    import onnxruntime

    image, options = np.load(f"{folder}/input.npy"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    if knows_sizes:
        for name, size in zip(("batch", "", "height", "width"), image.shape, strict=False):
            options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    inputs = {session.get_inputs()[0].name: image}
    names = [output.name for output in session.get_outputs()]
    _save(folder, engine, zip(names, session.run(names, inputs), strict=True))
    return lambda: session.run(names, inputs)


def through_openvino(folder: str, bf16: bool = False) -> Callable[[], Any]:
    """It is told the input's sizes, and its precision: by default it would use bf16 if it can."""
    import openvino

    image, core = np.load(f"{folder}/input.npy"), openvino.Core()
    model = core.read_model(f"{folder}/model.onnx")
    model.reshape(list(image.shape))
    settings = {
        "INFERENCE_NUM_THREADS": THREADS,
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
    }
    compiled = core.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
    predict = partial(
        compiled.create_infer_request().infer, image, share_inputs=True, share_outputs=True
    )
    # An output has several names, of which all but the blob's have a number.
    results = ((min(port.names, key=lambda x: "#" in x), y) for port, y in predict().items())
    _save(folder, "openvino", results, bf16)
    return predict
