import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    assert_close,
    build_net,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    run_layers,
)
from support.training import dense, loss_layer

X = input_layers({"x": (2, 3)})
INPUTS = {"x": normal(2, 3), "label": [2, 0]}


@pytest.mark.parametrize(
    ("rule", "state", "is_kept"),
    [
        ("", {}, True),
        ("include { phase: TEST }", {}, False),
        ("include { phase: TEST }", {"phase": "TEST"}, True),
        ("exclude { phase: TRAIN }", {}, False),
        ("exclude { phase: TEST }", {}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 0}, False),
        ("include { min_level: 1 max_level: 2 }", {"level": 1}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 2}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 3}, False),
        ('include { stage: ["a", "b"] }', {"stage": ["a"]}, False),
        ('include { stage: ["a", "b"] }', {"stage": ["b", "c", "a"]}, True),
        ('include { stage: "a" } include { stage: "b" }', {"stage": ["b"]}, True),
        ('include { not_stage: ["a", "b"] }', {"stage": ["b"]}, False),
        ('include { phase: TEST stage: "a" }', {"stage": ["a"]}, False),
        ('exclude { stage: "a" } exclude { stage: "b" }', {"stage": ["b"]}, False),
    ],
)
def test_conditions_of_a_rule_all_apply_and_any_rule_suffices(rule, state, is_kept):
    assert len(build_net(X + layer("ReLU", rule), **state).layers) == 1 + is_kept


def test_a_layers_own_phase_beats_that_of_the_net():
    result = run_layers(layer("Dropout", "phase: TEST"), {"x": normal(9)})
    np.testing.assert_array_equal(result.tops["y"], normal(9))


def test_a_top_with_several_readers_gets_a_split_with_caffes_names():
    text = dense("a", "x") + layer("ReLU", "", "a", "a", "relu") + dense("z", "a") + dense("b", "a")
    net = build_net(X + text)
    assert [each.name for each in net.layers] == ["x", "a", "relu", "a_relu_0_split", "z", "b"]
    assert net.layers[-1].spec.bottom == ["a_relu_0_split_1"]
    assert [output.name for output in net.outputs] == ["b", "z"]
    check_gradients(text, {"x": normal(2, 3)})
    check_backends_agree(text, {"x": normal(2, 3)}, ["cpu"])


def test_gradients_are_right_when_in_place_layers_overwrite_what_backward_needs():
    text = dense("early", "x") + layer("Softmax", "", "x", "x", "softmax")
    text += layer("Dropout", "", "x", "x", "drop") + dense("same", "x", top="x")
    text += layer("ReLU", "relu_param { negative_slope: -2 }", "x", "x")
    check_gradients(text, {"x": normal(2, 3)})
    check_backends_agree(text, {"x": normal(2, 3)}, ["cpu"])


def test_any_top_can_carry_a_loss_weight_even_one_that_is_read():
    text = dense("a", "x", settings="loss_weight: 0.5") + dense("b", "a")
    text += loss_layer("b", settings="loss_weight: 3") + loss_layer("b", "idle", "loss_weight: 0")
    result = check_gradients(text, INPUTS, skip=["label"])
    weights, bias = result.parameters["a"]
    expected = 0.5 * (INPUTS["x"] @ weights.T + bias).sum() + 3 * result.tops["loss"]
    assert result.loss == pytest.approx(expected)
    assert sorted(result.tops) == ["a_a_0_split_0", "idle", "loss"]


def test_a_loss_that_another_layer_reads_keeps_its_weight():
    text = loss_layer("x") + layer("ReLU", "loss_weight: 2", "loss")
    result = check_gradients(text, INPUTS, skip=["label"])
    assert result.loss == pytest.approx(3 * result.tops["y"])


def test_a_loss_needs_no_top_and_is_then_no_output():
    result = run_layers(layer("SoftmaxWithLoss", "", "x label", ""), INPUTS)
    assert result.tops == {}
    assert result.loss == run_layers(loss_layer("x"), INPUTS).loss


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("", "", "a b loss"),
        ("", "propagate_down: false", "b loss"),
        ("param { lr_mult: 0 } param { lr_mult: 0 }", "", "b loss"),
        ("param { lr_mult: 0 }", "", "a b loss"),
        ("", "param { lr_mult: 0 } param { lr_mult: 0 }", "a b loss"),
    ],
)
def test_backward_runs_between_a_loss_and_what_can_learn(first, second, expected):
    text = dense("a", "x", 3, first) + dense("b", "a", 3, second) + dense("aside", "x")
    text += loss_layer("b")
    nodes = build_net(input_layers({"x": (2, 3), "label": (2,)}) + text).nodes
    assert [node.layer.name for node in nodes if node.runs_backward] == expected.split()
    result = run_layers(text, INPUTS, force=False)
    assert result.parameter_gradients["a"][1].any() == expected.startswith("a")
    assert not result.parameter_gradients["aside"][1].any()
    assert result.gradients == {}


def test_propagate_down_cuts_one_branch_and_leaves_the_other():
    trunk = dense("a", "x") + loss_layer("a")
    branch = dense("b", "a", settings="propagate_down: false") + loss_layer("b", "second")
    alone, both = (run_layers(text, INPUTS, force=False) for text in (trunk, trunk + branch))
    assert_close(both.parameter_gradients["a"][0], alone.parameter_gradients["a"][0])
    assert both.parameter_gradients["b"][0].any()


def test_a_shared_parameter_gets_the_sum_of_its_gradients():
    shared = 'param { name: "w" }'
    text = dense("a", "x", 3, shared) + dense("b", "a", 3, shared) + dense("c", "b", 3, shared)
    assert len(build_net(X + text).parameters) == 4
    check_gradients(text, {"x": normal(2, 3)})
    check_backends_agree(text, {"x": normal(2, 3)}, ["cpu"])


def test_permissive_sharing_needs_only_the_same_count():
    text = dense("a", "x", 2, 'param { name: "w" }')
    text += dense("b", "a", 3, 'param { name: "w" share_mode: PERMISSIVE }')
    result = check_gradients(text, {"x": normal(2, 3)})
    (weights, first), (_, second) = result.parameters.values()
    hidden = normal(2, 3) @ weights.T + first
    assert_close(result.tops["b"], hidden @ weights.reshape(3, 2).T + second)


def test_inline_blobs_beat_the_filler():
    blobs = "blobs { shape { dim: [1, 3] } data: [1, 2, 3] } blobs { shape { dim: 1 } data: 4 }"
    net = build_net(X + dense("a", "x", 1, blobs))
    net.fill()
    assert [net.backend.read(blob.data).tolist() for blob in net.parameters] == [[[1, 2, 3]], [4]]


def test_the_block_of_another_layer_type_gets_a_warning(messages):
    build_net(X + layer("ReLU", "dropout_param { }"))
    assert (
        'net.prototxt:1: layer "layer": dropout_param has no effect on a ReLU layer.' in messages()
    )


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (layer("Relu", "", "a"), 'unknown layer type "Relu". Did you mean "ReLU"'),
        (layer("", "", "a"), "it has no type"),
        (layer("ReLU", "", "b"), 'no earlier layer of this phase has the top "b"'),
        (layer("ReLU", "", "b") + dense("b", "a"), "Layers run in file order"),
        (layer("ReLU", "", "x", "a"), 'layer "a" already has the top "a"'),
        (layer("ReLU", "", "a x"), "takes 1 bottom"),
        (layer("ReLU", "", "a", ""), "takes 1 top"),
        (layer("ReLU", "include { } exclude { }", "a"), "not both"),
        (layer("ReLU", "loss_weight: [1, 2]", "a"), "loss_weight for all 1 tops"),
        (layer("ReLU", "propagate_down: [true, true]", "a"), "propagate_down for all 1"),
        (layer("ReLU", "param { }", "a"), "0 parameters, but 1 param"),
        (dense("b", "a", 2, 'param { name: "w" }'), r"its shape is \(3, 3\) and not \(2, 3\)"),
        (dense("b", "a", 3, 'param { name: "w" lr_mult: 3 }'), "another lr_mult"),
        (dense("b", "a", 0), "set num_output"),
        (dense("b", "a", 2**31), "more than 2,147,483,647 elements"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_layer(second, message):
    with pytest.raises(CupressoError, match=f'^net.prototxt:2: layer "\\w+": .*{message}'):
        build_net(X + dense("a", "x", 3, 'param { name: "w" lr_mult: 2 }') + second)
