"""MobileNet-SSD with its published augmentation, on JPEG files like those of PASCAL VOC."""

from collections.abc import Callable
from pathlib import Path

import classic_nets
import numpy as np

import caffe
from caffe import NetSpec, layers, params
from cupresso.formats.databases.annotated_datum import encode_annotated
from cupresso.formats.databases.database import write_database
from cupresso.formats.images import encode_image, resize
from cupresso.protos import caffe_pb2 as pb

_BATCH, _SIDE, _CLASSES, _RECORDS = 8, 300, 21, 64

_TRANSFORM = {
    "scale": 1 / 127.5,
    "mean_value": 127.5,
    "mirror": True,
    "resize_param": {
        "height": _SIDE,
        "width": _SIDE,
        "interp_mode": pb.ResizeParameter.Interp_mode.values(),
    },
    "emit_constraint": {"emit_type": pb.EmitConstraint.CENTER},
    "expand_param": {"prob": 0.5, "max_expand_ratio": 4},
    "distort_param": {
        **{f"{name}_prob": 0.5 for name in ("brightness", "contrast", "hue", "saturation")},
        "brightness_delta": 32,
        "contrast_lower": 0.5,
        "contrast_upper": 1.5,
        "hue_delta": 18,
        "saturation_lower": 0.5,
        "saturation_upper": 1.5,
    },
}


def training_net(database: Path) -> pb.NetParameter:
    """Return the net, after writing its database."""
    generator = np.random.default_rng(0)
    write_database(database, ((b"%08d" % n, _record(generator)) for n in range(_RECORDS)))
    spec = NetSpec()
    spec["data"], spec["label"] = layers.AnnotatedData(
        data_param={"source": str(database), "batch_size": _BATCH},
        annotated_data_param={"batch_sampler": _samplers()},
        transform_param=_TRANSFORM,
        ntop=2,
    )
    heads = classic_nets.mobilenet_ssd_heads(spec["data"], _CLASSES)
    settings = {"num_classes": _CLASSES, "code_type": params.PriorBox.CENTER_SIZE}
    spec["loss"] = layers.MultiBoxLoss(*heads, spec["label"], multibox_loss_param=settings)
    return spec.to_proto()


def with_input_layer(net: pb.NetParameter) -> pb.NetParameter:
    """Return a copy whose images and boxes come from an Input layer."""
    shapes = [{"dim": [_BATCH, 3, _SIDE, _SIDE]}, {"dim": [1, 1, 1, 8]}]
    source = pb.LayerParameter(
        name="data", type="Input", top=net.layer[0].top, input_param={"shape": shapes}
    )
    return pb.NetParameter(layer=[source, *net.layer[1:]])


def steps_on_one_batch(solver: str, source: str, count: int) -> Callable[[], None]:
    """Train on the first batch of the solver `source`, again and again."""
    trainer = caffe.get_solver(solver)
    for name, array in caffe.get_solver(source).net.forward(end="data").items():
        trainer.net.blobs[name].reshape(*array.shape)
        trainer.net.blobs[name].data[...] = array
    return lambda: trainer.step(count)


def _samplers() -> list[dict[str, object]]:
    shapes = {"min_scale": 0.3, "min_aspect_ratio": 0.5, "max_aspect_ratio": 2}
    constraints = [{"min_jaccard_overlap": least} for least in (0.1, 0.3, 0.5, 0.7, 0.9)]
    crops = [
        {"sampler": shapes, "sample_constraint": constraint, "max_sample": 1, "max_trials": 50}
        for constraint in [*constraints, {"max_jaccard_overlap": 1}]
    ]
    return [{"max_sample": 1, "max_trials": 1}, *crops]


def _record(generator: np.random.Generator) -> bytes:
    """Return a textured image of 500 by 375 pixels and about 110 kB, with one to five boxes."""
    pixels = resize(generator.integers(256, size=(3, 75, 100), dtype=np.uint8), 375, 500)
    boxes = []
    for _ in range(generator.integers(1, 6)):
        (left, top), (right, bottom) = np.sort(generator.random((2, 2)), axis=0)
        label = generator.integers(1, _CLASSES)
        boxes.append(pb.NormalizedBBox(xmin=left, ymin=top, xmax=right, ymax=bottom, label=label))
    return encode_annotated(pb.Datum(data=encode_image(pixels, "jpg"), encoded=True), boxes)
