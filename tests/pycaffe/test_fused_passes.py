"""pycaffe runs fused, and yet shows every blob. Caffe's own numbers are in the other files."""

import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import caffe
from caffe.execution.history import Backup
from caffe.execution.replay import ReplayStage
from cupresso.engine.execution.stages import HostStage

from support.nets import assert_close, input_layers, layer, normal

XAVIER = 'weight_filler { type: "xavier" }'
SHAPES = {"x": (4, 3, 8, 8), "label": (4,)}
LAYERS = """
import caffe
import numpy as np

class Batches(caffe.Layer):
    calls = 0

    def setup(self, bottom, top):
        top[0].reshape(4, 3, 8, 8)
        top[1].reshape(4)

    def forward(self, bottom, top):
        self.calls += 1
        top[0].data[...] = np.random.RandomState(self.calls).randn(4, 3, 8, 8)
        top[1].data[...] = [0, 1, 2, 1]

class Same(caffe.Layer):
    calls = 0

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.calls += 1
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff
"""


def block(bottom, top):
    settings = f"convolution_param {{ num_output: 8 kernel_size: 3 pad: 1 {XAVIER} }}"
    return (
        layer("Convolution", settings, bottom, f"{top}_conv", f"{top}_conv")
        + layer("BatchNorm", "", f"{top}_conv", f"{top}_norm", f"{top}_norm")
        + layer("Scale", "scale_param { bias_term: true }", f"{top}_norm", top, f"{top}_scale")
        + layer("ReLU", "", top, top, f"{top}_relu")
    )


def python(name, bottoms, tops):
    settings = f'python_param {{ module: "fused_layers" layer: "{name}" }}'
    return layer("Python", settings, bottoms, tops, name)


def body(middle=None):
    return (
        block("x", "a")
        + layer("Dropout", "", "a", "dropped", "drop")
        + (middle or layer("Power", "", "dropped", "middle", "middle"))
        + block("middle", "b")
        + layer("Eltwise", "", "a b", "sum", "sum")
        + layer(
            "InnerProduct",
            f"inner_product_param {{ num_output: 3 {XAVIER} }}",
            "sum",
            "scores",
            "ip",
        )
    )


LOSS = layer("SoftmaxWithLoss", "", "scores label", "loss", "loss")
TRAINING = input_layers(SHAPES) + body() + LOSS
WITH_PYTHON = python("Batches", "", "x label") + body(python("Same", "dropped", "middle")) + LOSS


@pytest.fixture
def make_solver(folder, monkeypatch):
    (folder / "fused_layers.py").write_text(LAYERS)
    monkeypatch.syspath_prepend(folder)

    def make(text=TRAINING):
        settings = 'base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" random_seed: 1'
        (folder / "solver.prototxt").write_text(f"{settings} net_param {{ {text} }}")
        solver = caffe.get_solver("solver.prototxt")
        if solver.net.inputs:
            solver.net.blobs["x"].data[...] = normal(*SHAPES["x"])
            solver.net.blobs["label"].data[...] = [0, 1, 2, 1]
        return solver

    yield make
    sys.modules.pop("fused_layers", None)


def weights(net):
    return [blob.data.copy() for blobs in net.params.values() for blob in blobs]


def everything(net):
    return {name: (blob.data.copy(), blob.diff.copy()) for name, blob in net.blobs.items()}


def replays(net):
    """Counts the passes that the net runs again."""
    return mock.patch.object(net._executor, "_replay", side_effect=net._executor._replay)


@pytest.mark.parametrize("text", [TRAINING, WITH_PYTHON], ids=["fused", "with Python layers"])
def test_looking_at_blobs_changes_no_bit_of_a_training(make_solver, text):
    unseen, seen, held = make_solver(text), make_solver(text), make_solver(text)
    arrays = [array for blob in held.net.blobs.values() for array in (blob.data, blob.diff)]
    unseen.step(5)
    for _ in range(5):
        seen.step(1)
        held.step(1)
        recomputed_or_kept = [x for pair in everything(seen.net).values() for x in pair]
        assert_close(dict(enumerate(recomputed_or_kept)), dict(enumerate(arrays)), 1e-4)
    np.testing.assert_equal(weights(seen.net), weights(unseen.net))
    np.testing.assert_equal(weights(held.net), weights(unseen.net))


def test_python_layers_cut_the_plan_where_they_stand_and_never_run_twice(make_solver):
    solver = make_solver(WITH_PYTHON)
    solver.step(2)
    everything(solver.net)
    assert [solver.net.layer_dict[name].calls for name in ("Batches", "Same")] == [2, 2]
    executor = solver.net._executor
    stages = executor.stages(executor._whole_request)
    assert [isinstance(stage, HostStage) for stage in stages] == [True, False, True, False]


@pytest.mark.parametrize("text", [TRAINING, WITH_PYTHON], ids=["fused", "with Python layers"])
def test_a_loop_of_steps_copies_no_weights_and_repeats_no_pass(make_solver, text):
    solver = make_solver(text)
    arena = solver._solver.optimiser.arena.weights.buffer
    with (
        mock.patch("caffe.execution.history.Backup", side_effect=Backup) as copies,
        replays(solver.net) as spy,
    ):
        for _ in range(3):
            solver.step(1)
            assert np.isfinite(solver.net.blobs["loss"].data)
    assert arena not in [call.args[0] for call in copies.call_args_list]
    assert spy.call_count == 0


def test_a_blob_is_kept_while_the_script_keeps_asking_for_it(make_solver):
    solver, counts = make_solver(), []
    with replays(solver.net) as spy:
        for steps in (1, 1, 1, 1, 40):
            for _ in range(steps):
                solver.step(1)
            assert solver.net.blobs["a_norm"].data.any()
            counts.append(spy.call_count)
    assert counts == [1, 2, 2, 2, 3]


def test_a_script_that_runs_backward_finds_the_second_one_prepared(make_net):
    net = make_net(f"force_backward: true {input_layers({'x': SHAPES['x']})}{body()}", caffe.TRAIN)
    with replays(net) as spy:
        for _ in range(3):
            net.forward(x=normal(*SHAPES["x"]))
            first = net.backward(scores=normal(4, 3))["x"].copy()
            assert_close(net.backward(scores=2 * normal(4, 3))["x"], 2 * first)
    assert [isinstance(call.args[0], ReplayStage) for call in spy.call_args_list] == [True] * 2


def test_the_last_update_reaches_a_net_that_outlives_its_solver(make_solver):
    kept, dropped = make_solver(), make_solver()
    kept.step(2)
    dropped.step(2)
    net = dropped.net
    del dropped
    gc.collect()
    np.testing.assert_equal(weights(net), weights(kept.net))


@pytest.mark.parametrize("is_held", [False, True], ids=["asked for again", "held"])
def test_folded_weights_follow_every_write(make_net, mode, is_held):
    text = input_layers({"x": SHAPES["x"]}) + block("x", "y")
    net, unfolded = make_net(text), make_net(text)
    unfolded.share_with(net)
    unfolded._executor.has_constant_weights = False
    held = [net.params[name][0].data for name in ("y_conv", "y_scale") if is_held]
    for blob in net.params["y_norm"]:
        blob.data[...] = 1
    for turn in range(5):
        name = ("y_conv", "y_scale")[turn // 3]
        (held[turn // 3] if is_held else net.params[name][0].data)[...] += 0.1
        x = normal(*SHAPES["x"])
        assert_close(net.forward(x=x)["y"], unfolded.forward(x=x)["y"])


def test_a_blob_outlives_its_net(make_net):
    net = make_net(input_layers({"x": (2, 3)}) + layer("TanH", tops="a") + layer("AbsVal", "", "a"))
    net.forward(x=normal(2, 3))
    blob = net.blobs["a"]
    del net
    assert_close(blob.data, np.tanh(normal(2, 3)))


@pytest.mark.parametrize("kind", ["net", "solver", "solver with Python layers", "dnn"])
def test_a_dropped_net_frees_its_memory_at_once(kind, make_net, make_solver):
    gc.collect()
    gc.disable()
    try:
        if kind.startswith("solver"):
            owner = make_solver(TRAINING if kind == "solver" else WITH_PYTHON)
            owner.step(2)
            executor = owner.net._executor
            everything(owner.net)
        else:
            owner = make_net(input_layers({"x": SHAPES["x"]}) + body())
            owner.save("net.caffemodel")
            if kind == "dnn":
                owner = caffe.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
            for batch in (4, 2, 3):
                if kind == "dnn":
                    owner.setInput(normal(batch, 3, 8, 8))
                else:
                    owner.blobs["x"].reshape(batch, 3, 8, 8)
                owner.forward()
            executor = owner._runner._built[1].executor if kind == "dnn" else owner._executor
        memories = executor.workspace.memory, executor.net.parameters[0].data.buffer.memory
        references = [weakref.ref(memory) for memory in memories]
        del owner, executor, memories
        assert [reference() is None for reference in references] == [True, True]
    finally:
        gc.enable()
