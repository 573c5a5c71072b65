"""`caffe.Net`: live arrays, partial passes and surgery, against NumPy and the fused plans."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe
from cupresso.backends.backend import Backend

from support.nets import assert_close, input_layers, layer, normal, run_layers
from support.platforms import posix_only
from support.scripts import CONVNET, python_layer
from support.training import dense

X = normal(2, 3, 8, 8)
BODY = CONVNET.split(input_layers({"data": (2, 3, 8, 8)}))[1]


def convolved(net, x):
    weights, bias = (blob.data for blob in net.params["conv"])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    return np.einsum("nchwij,kcij->nkhw", windows, weights) + bias[:, None, None]


def test_forward_and_backward_match_the_fused_plan(make_net, mode):
    net = make_net(CONVNET)
    parameters = {name: [blob.data for blob in blobs] for name, blobs in net.params.items()}
    expected = run_layers(BODY, {"data": X}, "float64", parameters=parameters)
    assert_close(net.forward(data=X), expected.tops)
    for calls in (1, 2):  # the diffs of parameters add up, and those of blobs do not
        assert_close(net.backward(**expected.top_gradients), expected.gradients)
        assert_close(net.params["conv"][0].diff, calls * expected.parameter_gradients["conv"][0])
    net.clear_param_diffs()
    assert not net.params["conv"][0].diff.any()


def test_arrays_stay_live_in_both_directions(make_net, mode):
    net = make_net(CONVNET)
    data, conv, corner = (
        net.blobs["data"].data,
        net.blobs["conv"].data,
        net.blobs["conv"].data[1, 2],
    )
    weights = net.params["conv"][0].data
    assert conv.flags.c_contiguous and conv.flags.writeable and conv.dtype == np.float32
    for seed in range(3):
        data[...], weights[...] = normal(2, 3, 8, 8, seed=seed), normal(5, 3, 3, 3, seed=seed)
        net.forward()
        assert_close(conv, np.maximum(convolved(net, data), 0))
        np.testing.assert_array_equal(corner, conv[1, 2])


def test_blobs_that_nobody_holds_are_not_copied(make_net, monkeypatch):
    net = make_net(CONVNET)
    net.forward(data=X)
    assert net.blobs["conv"].data.any()
    net.forward()
    shapes, read = [], Backend.read
    monkeypatch.setattr(
        Backend, "read", lambda b, t, *out: shapes.append(t.shape) or read(b, t, *out)
    )
    net._forward(0, 3)
    assert (2, 5, 6, 6) not in shapes
    assert net.blobs["conv"].data.any()
    assert (2, 5, 6, 6) in shapes


def test_arrays_outlive_their_net(make_net):
    net = make_net(CONVNET)
    prob, weights = net.forward(data=X)["prob"], net.params["conv"][0].data
    copies = prob.copy(), weights.copy()
    del net
    gc.collect()
    make_net(CONVNET).forward(data=-X)
    np.testing.assert_array_equal(prob, copies[0])
    np.testing.assert_array_equal(weights, copies[1])


def test_a_pass_can_stop_and_start_inside_an_in_place_pair(make_net, mode):
    net = make_net(CONVNET)
    assert_close(net.forward(data=X, end="conv")["conv"], convolved(net, X))
    net.blobs["conv"].data[...] = changed = normal(2, 5, 6, 6)
    pooled = net.forward(start="relu", end="pool")["pool"]
    assert_close(pooled, np.maximum(changed, 0).mean((2, 3), keepdims=True))

    net.blobs["conv"].diff[...] = 1
    net.backward(start="conv")
    np.testing.assert_allclose(net.params["conv"][1].diff, 2 * 6 * 6)


def test_an_input_can_be_written_under_an_in_place_layer(make_net):
    net = make_net(
        input_layers({"x": (2, 3)}) + layer("Power", "power_param { scale: 2 }", "x", "x")
    )
    for value in (1, 5):
        net.blobs["x"].data[...] = value
        assert (net.forward()["x"] == 2 * value).all()


def test_reshape_shares_memory_and_slice_does_not(make_net):
    net = make_net(
        input_layers({"x": (2, 4)})
        + layer("Reshape", "reshape_param { shape { dim: [4, 2] } }", "x", "y", "reshape")
        + layer("Slice", "", "y", "a b", "slice")
    )
    x, y, a = (net.blobs[name].data for name in "xya")
    net.forward()
    x[...] = np.arange(8).reshape(2, 4)
    assert y.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert not a.any()
    net.forward()
    assert a.ravel().tolist() == [0, 2, 4, 6]


def test_new_input_shapes_in_any_order(make_net, mode):
    net = make_net(CONVNET)
    for shape in [(1, 3, 5, 9), (4, 3, 12, 7), (1, 3, 5, 9), (2, 3, 8, 8), (4, 3, 12, 7)]:
        net.blobs["data"].reshape(*shape)
        x = normal(*shape)
        assert_close(net.forward(["conv"], data=x)["conv"], np.maximum(convolved(net, x), 0))
        assert net.backward()["data"].shape == shape
    net.blobs["data"].reshape(7, 3, 4, 4)
    net.reshape()
    assert net.blobs["flat"].data.shape == (7, 20)


def test_a_bad_shape_is_an_error_that_names_the_layer_and_the_net_lives_on(make_net):
    net = make_net(CONVNET)
    expected = net.forward(data=X)["prob"].copy()
    net.blobs["data"].reshape(2, 4, 8, 8)
    with pytest.raises(RuntimeError, match=r'net\.prototxt:2: layer "conv": the weights take 3'):
        net.forward()
    with pytest.raises(caffe.CupressoError, match=r"reshape\(2, 3, 8, 8\) first"):
        net.forward(data=X)
    net.blobs["data"].reshape(*X.shape)
    np.testing.assert_array_equal(net.forward(data=X)["prob"], expected)


def test_a_label_out_of_range_is_an_exception(make_net):
    net = make_net(
        input_layers({"x": (2, 3), "label": (2,)}) + layer("SoftmaxWithLoss", "", "x label")
    )
    with pytest.raises(caffe.CupressoError, match='"layer": label 7 is out of range for 3 classes'):
        net.forward(x=np.zeros((2, 3)), label=[1, 7])
    assert net.forward(x=np.zeros((2, 3)), label=[1, 2])["y"] == pytest.approx(np.log(3))
    assert net.blobs["y"].diff == 1


def test_backward_with_nothing_to_do_warns(make_net, messages):
    net = make_net(input_layers({"x": (1, 3)}) + dense("fc", "x"))
    assert not net.backward(fc=np.ones((1, 3)))["x"].any()
    assert "force_backward" in messages()[-1]


def test_forward_all_pads_the_last_batch_and_returns_copies(make_net):
    net, x = make_net(CONVNET), normal(5, 3, 8, 8)
    outputs = net.forward_all(["conv"], data=x)
    net.forward(data=X)
    assert_close(outputs["conv"], np.maximum(convolved(net, x), 0))
    tops = {"prob": normal(5, 4), "flat": normal(5, 180)}
    _, diffs = net.forward_backward_all(data=x, **tops)
    net.blobs["data"].reshape(*x.shape)
    net.forward(data=x)
    assert_close(diffs["data"], net.backward(**tops)["data"])


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_surgery_is_saved_and_loaded_into_live_arrays(make_net, mode, folder, save):
    net, other = make_net(CONVNET), make_net(CONVNET)
    held = other.params["conv"][0].data
    net.params["conv"][0].data[...] = 3
    getattr(net, save)(folder / "a,b.caffemodel")
    other.copy_from("a,b.caffemodel")
    assert (held == 3).all()
    assert (
        caffe.Net("net.prototxt", "a,b.caffemodel", caffe.TEST).params["conv"][0].data == 3
    ).all()


def test_shared_nets_see_each_others_changes(make_net, mode):
    net, other = make_net(CONVNET), make_net(CONVNET)
    other.forward(data=X)
    other.share_with(net)
    net.params["conv"][1].data[...] = 2
    assert_close(other.forward(["conv"], data=X)["conv"], np.maximum(convolved(net, X), 0))


def test_a_net_follows_the_mode(make_net, gpu):
    net = make_net(CONVNET)
    bias = net.params["conv"][1].data
    for step, switch in enumerate([caffe.set_mode_cpu, caffe.set_mode_gpu] * 2):
        switch()
        bias[...] = step
        assert_close(net.forward(["conv"], data=X)["conv"], np.maximum(convolved(net, X), 0))
        assert (net._executor.net.backend is gpu) == (step % 2 == 1)


def test_a_seed_repeats_weights_and_dropout(make_net):
    text = input_layers({"x": (4, 50)}) + dense("fc", "x", 50) + layer("Dropout", "", "fc", "y")
    results = []
    for _ in range(2):
        caffe.set_random_seed(3)
        net = make_net(text, caffe.TRAIN)
        results.append([net.forward(x=np.ones((4, 50)))["y"].copy() for _ in range(2)])
    np.testing.assert_array_equal(*results)
    assert not np.array_equal(*results[0])
    caffe.set_random_seed(3)
    np.testing.assert_array_equal(net.forward()["y"], results[0][0])


def test_callbacks_get_each_layers_number(make_net):
    net, seen = make_net(input_layers({"x": (1, 3)}) + dense("fc", "x")), []
    for name in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, name)(lambda number, name=name: seen.append(f"{name[0]}{number}"))
    net.forward()
    net.backward()
    assert seen == ["b0", "a0", "b1", "a1", "b1", "a1", "b0", "a0"]


def test_nets_work_from_two_threads(make_net):
    nets = [make_net(CONVNET) for _ in range(2)]

    def work(net):
        for size in range(4, 24):
            x = normal(8, 3, size, 30)
            net.blobs["data"].reshape(*x.shape)
            assert_close(net.forward(["conv"], data=x)["conv"], np.maximum(convolved(net, x), 0))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, nets))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@posix_only("fork")
def test_a_net_works_in_a_forked_child(make_net):
    net, x = make_net(CONVNET), normal(64, 3, 30, 30)
    net.blobs["data"].reshape(*x.shape)
    net.forward(data=x)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(net.forward(data=-x)["prob"].copy()))
    child.start()
    np.testing.assert_array_equal(results.get(timeout=60), net.forward(data=-x)["prob"])
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("top", ["y", "x"])
def test_a_python_layer_computes_both_ways(make_net, my_layers, mode, top):
    text = input_layers({"data": (2, 3)}) + layer("ReLU", "", "data", "x", "relu")
    net = make_net(
        f"force_backward: true {text}" + python_layer("Gain", "x", top, "3"), caffe.TRAIN
    )
    x, dy = normal(2, 3), normal(2, 3, seed=1)
    assert_close(net.forward(data=x)[top], 3 * np.maximum(x, 0))
    assert_close(net.backward(**{top: dy})["data"], 3 * dy * (x > 0))
    assert_close(net.params["python"][0].diff[0], np.sum(dy * np.maximum(x, 0)))
    python = net.layer_dict["python"]
    assert (type(python).__name__, python.type, python.phase) == ("Gain", "Python", caffe.TRAIN)


def test_a_python_layers_top_may_change_shape_with_the_data(make_net, my_layers):
    text = (
        input_layers({"x": (4,)}) + python_layer("Positives", "x", "found") + dense("fc", "found")
    )
    net = make_net(text)
    weights = net.params["fc"][0].data
    for x in ([1, 2, -1, 3], [-1, -1, -1, -1], [0, 0, 5, 0]):
        expected = np.array([value for value in x if value > 0])[:, None] @ weights.T
        assert_close(net.forward(x=x)["fc"], expected)


def test_mistakes_in_python_layers_name_the_layer(make_net, my_layers):
    inputs = input_layers({"x": (4,)})
    with pytest.raises(KeyError, match='layer "python": raised in forward'):
        make_net(inputs + python_layer("Broken", "x", "y")).forward()
    with pytest.raises(caffe.CupressoError, match='"python": the module "my_layers" has no class'):
        make_net(inputs + python_layer("Absent", "x", "y"))
    with pytest.raises(caffe.CupressoError, match=r'no module "nowhere"\. Add its folder'):
        make_net(inputs + python_layer("Gain", "x", "y").replace("my_layers", "nowhere"))


def test_filter_keeps_the_selected_items_and_routes_their_gradients(make_net, mode):
    text = input_layers({"x": (4, 3), "keep": (4, 1)}) + layer("Filter", "", "x keep", "kept")
    net, x = (
        make_net(f"force_backward: true {text}" + layer("ReLU", "", "kept", name="r")),
        normal(4, 3),
    )
    assert net.blobs["y"].shape == (4, 3)
    for keep in (np.array([1, 0, 2, 0]), np.zeros(4), np.ones(4)):
        y = net.forward(x=x, keep=keep[:, None])["y"]
        np.testing.assert_array_equal(y, np.maximum(x[keep != 0], 0))
        dx = net.backward(y=np.ones_like(y))["x"]
        np.testing.assert_array_equal(dx, (x > 0) & (keep[:, None] != 0))
    with pytest.raises(caffe.CupressoError, match="selector one value for each"):
        make_net(input_layers({"x": (4, 3), "keep": (4, 2)}) + layer("Filter", "", "x keep"))
