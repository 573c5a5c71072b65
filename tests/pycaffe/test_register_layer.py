import sys
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers
from cupresso.protos.foreign import user_classes
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import input_layers, layer

MODULE = """
import caffe

class Gain(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data + self.fields["gain_param"]["offset"]

caffe.register_layer("Gain", Gain)
"""


class Total(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data.sum()

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    user_classes.clear()
    sys.modules.pop("my_gain", None)


def net_of(text):
    Path("net.prototxt").write_text(str(text))
    return caffe.Net("net.prototxt", caffe.TRAIN)


@pytest.mark.parametrize("given", ["my_gain.py", "my_gain"])
def test_the_command_line_loads_a_module_of_layers(given, capsys, tmp_path):
    Path("my_gain.py").write_text(MODULE)
    if not given.endswith(".py"):
        sys.path.append(str(tmp_path))
    text = input_layers({"x": (1,)}) + layer("Gain", "gain_param { offset: 7 }")
    Path("net.prototxt").write_text(text)
    arguments = "time", "--model=net.prototxt", "--iterations=1", "--phase=TEST"
    assert run_main(main, *arguments) == 1
    assert "--layers" in capsys.readouterr().err
    assert run_main(main, *arguments, f"--layers={given}") == 0
    assert "has no effect" not in capsys.readouterr().err


@pytest.mark.parametrize("given", ["nowhere.py", "nowhere", "./no/where", "a/b"])
def test_a_missing_module_of_layers_is_named(given, capsys):
    assert run_main(main, "check", "net.prototxt", f"--layers={given}") == 1
    assert given in capsys.readouterr().err


def test_net_spec_writes_the_settings_of_a_registered_type():
    caffe.register_layer("MyTotal", Total)
    inner = {"text": 'a "}" \\ é\n', "on": True, "rate": 1e-9}
    x = layers.Input(shape={"dim": [2]})
    top = layers.MyTotal(
        x, sizes=np.arange(3), inner=inner, loss_param={"odd": -1}, tile_param={"tiles": 2}
    )
    assert net_of(top.to_proto()).layers[1].fields == {
        "my_total_param": {"sizes": [0, 1, 2], "inner": inner},
        "loss_param": {"odd": -1},
        "tile_param": {"tiles": 2},
    }


def test_net_spec_still_refuses_a_misspelt_block_of_a_built_in_type():
    with pytest.raises(AttributeError, match='Did you mean "relu_param"'):
        layers.ReLU(layers.Input(), rellu_param={}).to_proto()


def test_a_class_replaces_a_built_in_loss_with_fields_of_its_own():
    caffe.register_layer("EuclideanLoss", Total)
    text = layer("EuclideanLoss", "loss_param { engine: MINE }")
    net = net_of("force_backward: true " + input_layers({"x": (3,)}) + text)
    assert net.forward(x=np.float32([1, 2, 4]))["y"] == 7
    assert net.backward()["x"].tolist() == [1, 1, 1]
    assert net.layers[1].fields == {"loss_param": {"engine": "MINE"}}


def test_a_class_replaces_batch_norm_in_inference_and_is_not_exported_as_one(capsys):
    caffe.register_layer("BatchNorm", Total)
    net_of(input_layers({"x": (1, 3)}) + layer("BatchNorm"))
    net = caffe.dnn.readNetFromCaffe("net.prototxt")
    net.setInput(np.float32([[1, 2, 4]]))
    assert net.forward().item() == 7
    assert run_main(main, "export", "--model=net.prototxt", "--output=net.onnx") == 1
    assert '"layer" (BatchNorm)' in capsys.readouterr().err


def test_one_error_lists_every_unknown_type_and_field():
    text = (
        layer("Odd", "odd_param { a: 1 }")
        + layer("ReLU", "relu_param { knee: 1 }")
        + layer("Pooling", "pooling_param { pool: MEDIAN } extra: 1")
        + layer("Odder")
    )
    with pytest.raises(caffe.CupressoError) as error:
        net_of(text)
    assert (
        "relu_param.knee (line 2), pooling_param.pool: MEDIAN (line 3), extra (line 3). "
        "Unknown layer types: Odd, Odder."
    ) in str(error.value)


def test_the_error_lists_the_unknown_types_of_the_other_phase_too():
    with pytest.raises(caffe.CupressoError, match=r'type "Odd". Also unknown: Score\.'):
        net_of(layer("Score", "include { phase: TEST }") + layer("Odd"))


def test_a_net_inside_a_solver_may_have_registered_types():
    caffe.register_layer("Total", Total)
    net = input_layers({"x": (3,)}) + layer("Total", "total_param { a: 1 }")
    Path("solver.prototxt").write_text(f'base_lr: 1 lr_policy: "fixed" net_param {{ {net} }}')
    assert caffe.get_solver("solver.prototxt").net.layers[1].fields == {"total_param": {"a": 1}}


def test_net_spec_puts_a_setting_in_caffes_block_where_a_fork_reuses_the_message():
    (_, relu) = layers.ReLU(layers.Input(), negative_slope=0.5).to_proto().layer
    assert relu.relu_param.negative_slope == 0.5
