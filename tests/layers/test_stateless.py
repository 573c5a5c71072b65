"""Recording a pass changes nothing on a layer, so passes may be recorded in any order."""

from dataclasses import is_dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
from google.protobuf.message import Message

from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor
from cupresso.formats.databases.database import LMDB, write_database
from cupresso.formats.images import encode_image
from cupresso.layers.core.host import HostLayer
from cupresso.layers.core.layer import BackwardContext, Layer
from cupresso.layers.core.registry import layer_types
from cupresso.layers.data.stream import Stream
from cupresso.protos import caffe_pb2 as pb

from support import forks, nets, ssd
from support.nets import LayerHarness, build_net, input_layers, layer, normal
from support.new_layers import NEW_LAYER_CASES
from support.pictures import noise
from support.random_nets.comparison import prototxt
from support.random_nets.generator import random_net
from support.random_nets.recipes import RECIPES


def snapshot(value, seen):
    """Returns a comparable copy of all that `value` owns. A layer's context belongs to its net."""
    if isinstance(value, Message):
        return value.SerializePartialToString()
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return [snapshot(item, seen) for item in value]
    if isinstance(value, set):
        return set(value)
    if isinstance(value, dict):
        return {key: snapshot(item, seen) for key, item in value.items() if key != "context"}
    is_frozen = is_dataclass(value) and value.__dataclass_params__.frozen
    is_ours = type(value).__module__.startswith("cupresso.layers")
    if is_ours and not is_frozen and id(value) not in seen:
        seen.add(id(value))
        return id(value), snapshot(vars(value), seen)
    return value


@pytest.fixture
def checked_types(monkeypatch):
    """Checks every recording, from the first after `setup` on, and collects the layers' types."""
    record, types = Layer.record, set()

    def checked_record(self, ops, bottoms):
        if isinstance(self, Stream):
            self._reader.wait()
        before = snapshot(self, set())
        forward = record(self, ops, bottoms)
        gradients = [Tensor.dense(top.shape) for top in forward.tops]
        self.backward(Program(), BackwardContext(bottoms, forward.tops, gradients, forward.saved))
        assert snapshot(self, set()) == before, f"recording changed a {self.spec.type} layer"
        types.add(self.spec.type)
        return forward

    monkeypatch.setattr(Layer, "record", checked_record)
    return types


def write_sources():
    """Writes the files of one layer of each type that reads any, and returns those layers."""
    datum = pb.Datum(channels=1, height=4, width=4, data=bytes(16))
    write_database("db", [(b"0", datum.SerializeToString())], LMDB)
    write_database("annotated", [(b"0", pb.AnnotatedDatum(datum=datum).SerializeToString())], LMDB)
    with h5py.File("rows.h5", "w") as file:
        file["a"], file["b"] = normal(2, 3), normal(2)
    Path("tables.txt").write_text("rows.h5\n")
    Path("image.png").write_bytes(encode_image(noise(3, 8, 8), "png"))
    Path("list.txt").write_text("image.png 0\n")
    Path("windows.txt").write_text("# 0\nimage.png\n3 8 8\n2\n1 1.0 0 0 5 5\n0 0.0 1 1 6 6\n")
    Path("image_0001.jpg").write_bytes(encode_image(noise(3, 8, 8), "jpg"))
    Path("videos.txt").write_text(". 1 0\n")
    Path("pairs.txt").write_text("image.png image.png\n")
    pairs = 'source: "pairs.txt" batch_size: 2'
    crop = "transform_param { crop_size: 3 pad: 1 mean_value: 1 }"
    settings = {
        "Data": f'data_param {{ source: "db" batch_size: 2 }} {crop}',
        "AnnotatedData": f'data_param {{ source: "annotated" batch_size: 2 }} {crop}',
        "ImageData": f'image_data_param {{ source: "list.txt" batch_size: 2 }} {crop}',
        "DenseImageData": f"dense_image_data_param {{ {pairs} }}",
        "ImageLabelmapData": f"image_data_param {{ {pairs} }}",
        "ImageSegData": f"image_data_param {{ {pairs} label_type: PIXEL }}",
        "VideoData": 'video_data_param { source: "videos.txt" }',
        "TSNVideoData": 'video_data_param { source: "videos.txt" modality: RGB }',
        "HDF5Data": 'hdf5_data_param { source: "tables.txt" batch_size: 2 }',
        "WindowData": 'window_data_param { source: "windows.txt" batch_size: 2 } '
        "transform_param { crop_size: 4 }",
        "MemoryData": "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 3 }",
        "DummyData": "dummy_data_param { shape { dim: 2 } }",
    }
    return [layer(kind, text, "", "a b") for kind, text in settings.items()]


def test_recording_changes_no_layer_of_any_type(folder, checked_types):
    for seed in range(len(RECIPES)):
        net = random_net(seed, folder)
        build_net(prototxt(net, net.layers), phase=net.phase)
    for case in forks.CASES + NEW_LAYER_CASES:
        build_net(input_layers({name: x.shape for name, x in case.inputs.items()}) + case.text)
    text, inputs = ssd.loss_case("")
    build_net(input_layers({name: x.shape for name, x in inputs.items()}) + text)
    for text in write_sources():
        build_net(text)
    for text in [
        layer("Gather"),
        layer("PSPNetBN"),
        layer("SegAccuracy", "seg_accuracy_param { reset: false }", "x mask"),
        layer("Mask", "", "x mask"),
        layer("RocketPooling", "", "x mask"),
        layer("HydraPooling", "hydra_pooling_param { group_size: 2 }", "x mask"),
        layer("HDF5Output", 'hdf5_output_param { file_name: "out.h5" }', "x mask", ""),
    ]:
        build_net(input_layers({"x": (2, 4, 3), "mask": (2, 3)}) + text)
    recording = {name for name, kind in layer_types().items() if not issubclass(kind, HostLayer)}
    assert checked_types == recording


@pytest.mark.parametrize(
    "change",
    [
        lambda self: setattr(self, "_axis", 1),
        lambda self: self.state.append(None),
        lambda self: self.blobs[0].reshape((1,)),
    ],
)
def test_the_check_finds_a_layer_that_changes(change, checked_types, monkeypatch):
    monkeypatch.setattr(layer_types()["PReLU"], "backward", lambda self, *_: change(self))
    with pytest.raises(AssertionError, match="recording changed a PReLU layer"):
        build_net(input_layers({"x": (2, 3)}) + layer("PReLU"))


IMAGES = (
    layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 }", "x", "a", "conv")
    + layer("BatchNorm", "", "a", "a", "norm")
    + layer("LRN", "", "a", "b", "lrn")
    + layer("Pooling", "pooling_param { kernel_size: 2 }", "b", "c", "pool")
    + layer("Dropout", "", "c", "c", "drop")
    + layer("SPP", "spp_param { pyramid_height: 2 }", "c", "d", "spp")
    + layer("InnerProduct", "inner_product_param { num_output: 3 }", "d", "e", "scores")
    + layer("SoftmaxWithLoss", "", "e label", "loss", "loss")
)
SEQUENCES = "".join(
    layer(kind, "recurrent_param { num_output: 3 }", f"{bottom} cont", top, kind)
    for kind, bottom, top in [("LSTM", "x", "h"), ("RNN", "h", "y")]
)


@pytest.mark.parametrize(
    ("text", "inputs", "other_shapes"),
    [
        (IMAGES, {"x": normal(3, 2, 9, 9), "label": [0, 2, 1]}, [(2, 2, 7, 5), (2,)]),
        (SEQUENCES, {"x": normal(4, 3, 2), "cont": np.ones((4, 3))}, [(1, 2, 2), (1, 2)]),
    ],
    ids=["images", "sequences"],
)
def test_backward_follows_its_own_forward_pass_and_not_the_latest(
    text, inputs, other_shapes, monkeypatch
):
    expected, record_forward = LayerHarness(text, inputs).run().arrays(), nets.record_forward

    def record_at_two_shapes(net, ops):
        traces = []
        for program, shapes in [(ops, map(np.shape, inputs.values())), (Program(), other_shapes)]:
            for source, shape in zip(net.sources, shapes, strict=True):
                source.inputs[0].reshape(shape)
            traces.append(record_forward(net, program))
        for source, array in zip(net.sources, inputs.values(), strict=True):
            source.inputs[0].reshape(np.shape(array))
        return traces[0]

    monkeypatch.setattr(nets, "record_forward", record_at_two_shapes)
    np.testing.assert_equal(LayerHarness(text, inputs).run().arrays(), expected)
    assert np.abs(expected["gradient x"]).max() > 0


def test_a_data_layer_takes_its_batch_from_its_bottoms_alone(folder):
    for text in write_sources():
        (source,), ops = build_net(text).sources, Program()
        bottoms = [Tensor.dense((5, *x.shape[1:]), x.buffer.dtype) for x in source.input_tensors]
        tops = source.record(ops, bottoms).tops
        assert [top.shape[0] for top in tops] == [5, 5]
        read = {tensor.buffer for op in ops.operations for tensor in op.reads}
        assert read.isdisjoint(tensor.buffer for tensor in source.input_tensors)
