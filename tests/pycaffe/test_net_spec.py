import copy
import textwrap

import numpy as np
import pytest
from google.protobuf import text_format

import caffe
from caffe import coord_map, layers, params
from caffe.proto import caffe_pb2

from support.peers import run_real_pycaffe

SCRIPT = """
    import caffe
    from caffe import layers as L, params as P
    from caffe.coord_map import crop

    n = caffe.NetSpec()
    n.data, n.label = L.Data(source="db", backend=P.Data.LMDB, batch_size=4, ntop=2,
        transform_param=dict(scale=1 / 255, mean_value=[1, 2]), include=dict(phase=caffe.TRAIN))
    n.conv = L.Convolution(n.data, kernel_size=3, pad=20, num_output=2, dilation=[2, 1],
        param=[dict(lr_mult=1), {}], weight_filler=dict(type="xavier"), bias_term=0)
    n.relu = L.ReLU(n.conv, in_place=True)
    pool = L.Pooling(L.TanH(n.relu, in_place=True), pool=P.Pooling.AVE, kernel_size=2, stride=2)
    n["up/1"] = L.Deconvolution(pool, convolution_param=dict(kernel_size=4, stride=2))
    n.cropped = crop(n["up/1"], n.data)
    left, right = L.Slice(n.cropped, ntop=2, name="slice", batch_norm_param={})
    n.sum = n.alias = L.Eltwise(L.AbsVal(right), L.AbsVal(left), coeff=[1, -1])
    n.quiet = L.Silence(n.label, ntop=0)
    n.loss = L.Python(n.sum, module="m", layer="L", param_str="{'a': 1}", loss_weight=0.1)
    nets = [n.to_proto(), n.loss.to_proto(), caffe.to_proto(right, n.label)]
"""


def net_of(text):
    return text_format.Parse(text, caffe_pb2.NetParameter())


def test_named_and_nameless_layers():
    n = caffe.NetSpec()
    n.x = layers.Input(shape={"dim": (1, np.int64(2))})
    n.y = layers.Pooling(layers.ReLU(n.x, in_place=True), pool=params.Pooling.AVE, loss_weight=2)
    n.end = layers.Silence(n.y, ntop=0)
    assert n.to_proto() == net_of("""
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 2] } } }
        layer { name: "ReLU1" type: "ReLU" bottom: "x" top: "x" }
        layer { name: "y" type: "Pooling" bottom: "x" top: "y" loss_weight: 2
                pooling_param { pool: AVE } }
        layer { name: "end" type: "Silence" bottom: "y" }
    """)
    assert [layer.name for layer in n.y.to_proto().layer] == ["Input1", "ReLU1", "Pooling1"]
    assert copy.deepcopy(n).to_proto() == n.to_proto()
    assert "x" in n
    assert not hasattr(n, "z")


def test_a_net_may_be_deeper_than_the_call_stack():
    top = layers.Input()
    for _ in range(1500):
        top = layers.Eltwise(top, top)
    assert top.to_proto().layer[-1].bottom == ["Eltwise1499"] * 2


def test_editors_are_offered_every_layer_of_caffe():
    assert set(caffe.layer_type_list()) <= set(dir(layers))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: layers.ReLU("data"), TypeError, "ReLU input 0 is not a Top"),
        (lambda: layers.Pooling(kernal_size=2), AttributeError, '"Pooling1".*mean "kernel_size"'),
        (lambda: layers.Deconvolution(num_output=2), AttributeError, "convolution_param=dict"),
        (lambda: layers.Convolution(pad=1.5), TypeError, 'layer "Convolution1": pad: '),
        (lambda: layers.Scale(filler="msra"), TypeError, "given as a dict"),
        (lambda: layers.Scale(filler={"typ": ""}), AttributeError, 'Did you mean "type"'),
    ],
)
def test_a_mistake_names_the_layer_and_the_setting(make, error, words):
    with pytest.raises(error, match=words):
        make().to_proto()


def test_a_crop_undoes_the_shift_of_padding_pooling_and_upsampling():
    data = layers.Input()
    conv = layers.Convolution(data, kernel_size=3, pad_h=10, pad_w=5)
    pool = layers.Pooling(layers.ReLU(conv), pooling_param={"kernel_size": 3, "stride": 3})
    up = layers.Deconvolution(pool, convolution_param={"kernel_size": 5, "stride": 3})
    # Pixel 0 is at 9 in conv, so at 8/3 in pool, whose centres lie at 3i + 1, and at 8 + 2 in up.
    cropped = coord_map.crop(up, data)
    assert cropped.fn.params == {"crop_param": {"axis": 2, "offset": [10, 5]}}
    axis, scale, shift = coord_map.coord_map_from_to(cropped, data)
    assert axis == 1
    np.testing.assert_allclose([*scale, *shift], [1, 0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda x: layers.Pooling(x, kernel_size=2, stride=2), AssertionError, "scales differ"),
        (lambda x: layers.Convolution(x, kernel_size=2, pad=3), AssertionError, "fraction"),
        (lambda x: layers.Convolution(x, kernel_size=3), AssertionError, "Pad an earlier layer"),
        (lambda x: layers.InnerProduct(x), RuntimeError, "no common source"),
        (
            lambda x: layers.Convolution(layers.Pooling(x, kernel_size=1), kernel_size=1, axis=2),
            coord_map.AxisMismatchException,
            "axes 2 and 1",
        ),
    ],
)
def test_tops_that_no_crop_can_align_are_refused(make, error, words):
    data = layers.Input()
    with pytest.raises(error, match=words):
        coord_map.crop(make(data), data)


@pytest.mark.caffe
def test_a_script_writes_the_nets_that_it_writes_with_real_caffe(tmp_path):
    printed = run_real_pycaffe(SCRIPT + '    print("---".join(map(str, nets)))', tmp_path).stdout
    scope = {}
    exec(textwrap.dedent(SCRIPT), scope)
    # How floats print is up to the version of protobuf, so both texts come from ours.
    assert [*map(str, scope["nets"])] == [str(net_of(text)) for text in printed.split("---")]


def test_the_ssd_forks_methods_list_change_and_remove_tops():
    n = caffe.NetSpec()
    n.data = layers.Input(shape={"dim": [1, 2]})
    n.scores = layers.InnerProduct(n.data, num_output=2)
    n.spare = layers.ReLU(n.scores)
    n.update("scores", {"num_output": 5})
    del n["spare"]
    assert (n.keys(), n.vals()) == (["data", "scores"], [n.data, n.scores])
    assert n.to_proto().layer[-1].inner_product_param.num_output == 5


def test_a_top_may_have_the_name_of_one_of_those_methods():
    n = caffe.NetSpec()
    n.update = layers.Input(shape={"dim": [1, 2]})
    n.gate = layers.Sigmoid(n.update)
    assert n.to_proto().layer[1].bottom == ["update"]
