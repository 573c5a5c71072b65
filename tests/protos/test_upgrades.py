import numpy as np
import pytest
from google.protobuf import text_format

from cupresso.engine.net.weights import load_weights
from cupresso.errors import CupressoError
from cupresso.layers.core.registry import layer_types
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net, parse_solver

from support.nets import build_net
from support.old_nets import EVERY_V0, EVERY_V1, TODAY, V0, V1, old_weights


def as_written(text):
    return text_format.Parse(text, pb.NetParameter())


def line_of(place, path):
    for step in path.split():
        field, _, index = step.partition(":")
        place = place.child(field, int(index or 0))
    return place.line


@pytest.mark.parametrize("text", [V0, V1, TODAY])
def test_each_syntax_gives_the_same_net(text, messages):
    assert parse_net(text).message == as_written(TODAY)
    assert not messages()


@pytest.mark.parametrize("text", [EVERY_V0, EVERY_V1])
def test_every_old_type_becomes_one_that_exists(text, messages):
    types = {layer.type for layer in parse_net(text).message.layer}
    assert len(types) > 20
    assert types - set(layer_types()) <= {""}
    assert not messages()


@pytest.mark.parametrize(
    ("path", "in_v0", "in_v1"),
    [
        ("layer:0", 1, 1),
        ("layer:0 input_param", 2, 2),
        ("layer:1", 8, 3),
        ("layer:1 type", 10, 5),
        ("layer:1 bottom", 6, 6),
        ("layer:1 top", 16, 6),
        ("layer:1 param:1 lr_mult", 14, 8),
        ("layer:1 param:0 decay_mult", 14, 8),
        ("layer:1 convolution_param", 9, 9),
        ("layer:1 convolution_param pad", 5, 9),
        ("layer:1 convolution_param kernel_size", 12, 10),
        ("layer:2 include", 18, 12),
    ],
)
def test_an_upgraded_field_is_found_where_it_was_written(path, in_v0, in_v1):
    for text, line in ((V0, in_v0), (V1, in_v1)):
        assert line_of(parse_net(text).place, path) == line
        solver = parse_solver(f"test_net_param {{ {TODAY} }}\ntest_net_param {{\n{text} }}")
        assert solver.message.test_net_param[1] == as_written(TODAY)
        assert line_of(solver.place, f"test_net_param:1 {path}") == line + 8
        assert line_of(solver.place, "test_net_param:0 layer:2") == 5


def test_an_error_of_the_engine_names_the_old_line():
    with pytest.raises(CupressoError, match=':18: layer "fc": no earlier layer'):
        build_net(V0.replace('bottom: "conv"', 'bottom: "cnov"'))


def test_transformations_move_in_old_data_layers_only():
    old = parse_net("layers { type: DATA data_param { batch_size: 2\n scale: 0.5 } }")
    new = 'layer { type: "Data" data_param { batch_size: 2 } transform_param { scale: 0.5 } }'
    assert old.message == as_written(new)
    assert line_of(old.place, "layer transform_param scale") == 2
    unmoved = 'layer { type: "Data" data_param { scale: 0.5 } }'
    assert parse_net(unmoved).message == as_written(unmoved)


def test_several_inputs_become_one_layer():
    (layer,) = parse_net('input: ["a", "b"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8]').message.layer
    assert layer.top == ["a", "b"]
    assert [shape.dim for shape in layer.input_param.shape] == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(("count", "rate"), [(3, 0), (2, 1)])
def test_batch_norm_is_frozen_by_exactly_three_param_blocks(count, rate):
    (layer,) = parse_net(f'layer {{ type: "BatchNorm" {"param { } " * count} }}').message.layer
    assert [(param.lr_mult, param.decay_mult) for param in layer.param] == [(rate, rate)] * count


def test_solver_type_becomes_type():
    solvers = [parse_solver(f"\nsolver_type: {number}") for number in range(6)]
    names = ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]
    assert [solver.message for solver in solvers] == [pb.SolverParameter(type=x) for x in names]
    assert line_of(solvers[0].place, "type") == 2
    with pytest.raises(CupressoError, match=":2: give either type or solver_type"):
        parse_solver('type: "Adam"\nsolver_type: ADAM')


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (V1 + TODAY, ':3: the net has old "layers" blocks as well as "layer" blocks.*:14'),
        ('input: "x"\ninput_dim: [1, 2, 3]', ":2: each input takes 4 of input_dim.* 3 for 1"),
        ('input: ["x", "y"]\ninput_shape { }', ":2: each input takes 1 of input_shape"),
        (V0.replace('type: "conv"', 'type: "relu"'), ':8: layer "conv": only a "conv" or "pool"'),
        (V0.replace('top: "padded"', ""), ':3: layer "pad": padding takes one bottom and one top'),
        (V0.replace("innerproduct", "inner_product"), ':18: .*Did you mean "innerproduct"'),
    ],
)
def test_a_net_that_cannot_be_upgraded_is_refused(text, words):
    with pytest.raises(CupressoError, match=words):
        parse_net(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('input: "x"', ":1: an input with no input_shape or input_dim"),
        ('input: "x" input_dim: [1, 1, 1, 1,\n 1]', ":2: each input takes 4"),
        ('input: "x" input_shape { }\n input_dim: 1', ":2: input_dim has no effect"),
        (V0.replace("kernelsize: 3", "alpha: 3"), ':12: layer "conv": alpha has no effect'),
        ('layer { type: "BatchNorm" param [{ }, { lr_mult: 1 }, { }] }', "lr_mult has no effect"),
    ],
)
def test_a_setting_that_the_upgrade_drops_gets_a_warning(text, words, messages):
    parse_net(text)
    (warning,) = messages()
    assert words in warning


@pytest.mark.parametrize("version", [0, 1])
def test_old_weights_load_into_an_old_net(version, tmp_path):
    content, arrays = old_weights(version)
    (tmp_path / "old").write_bytes(content)
    net = build_net([V0, V1][version])
    load_weights([net], str(tmp_path / "old"))
    loaded = [net.backend.read(blob.data) for blob in net.parameters]
    assert [array.shape for array in loaded] == [(2, 1, 3, 3), (2,), (3, 32), (3,)]
    for actual, expected in zip(loaded, arrays["conv"] + arrays["fc"], strict=True):
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), rtol=1e-6)
