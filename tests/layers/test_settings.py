"""Settings that several layers have, and that real Caffe cannot judge for us."""

import numpy as np
import pytest

from support.nets import assert_close, build_net, input_layers, layer, normal, run_layers

WEIGHTS = "weight_filler { value: 2 } bias_filler { value: 3 }"
DEPTHWISE = "ConvolutionDepthwise", "DepthwiseConvolution"
SHAPES = {"x": (2, 3, 4, 4), "cont": (2, 3), "static": (3, 5)}


@pytest.mark.parametrize(
    ("kind", "settings", "bottoms", "starts"),
    [
        (
            "Convolution",
            f"convolution_param {{ num_output: 2 kernel_size: 1 {WEIGHTS} }}",
            "x",
            [2, 3],
        ),
        (
            "Deconvolution",
            f"convolution_param {{ num_output: 2 kernel_size: 1 {WEIGHTS} }}",
            "x",
            [2, 3],
        ),
        *[
            (kind, f"convolution_param {{ num_output: 3 kernel_size: 1 {WEIGHTS} }}", "x", [2, 3])
            for kind in DEPTHWISE
        ],
        ("Im2col", f"convolution_param {{ kernel_size: 1 {WEIGHTS} }}", "x", []),
        ("InnerProduct", f"inner_product_param {{ num_output: 2 {WEIGHTS} }}", "x", [2, 3]),
        ("Embed", f"embed_param {{ num_output: 2 input_dim: 3 {WEIGHTS} }}", "cont", [2, 3]),
        ("LSTM", f"recurrent_param {{ num_output: 2 {WEIGHTS} }}", "x cont static", [2, 3, 2, 2]),
        ("RNN", f"recurrent_param {{ num_output: 2 {WEIGHTS} }}", "x cont", [2, 3, 2, 2, 3]),
        ("PReLU", "prelu_param { filler { value: 2 } }", "x", [2]),
        ("Bias", "bias_param { filler { value: 2 } }", "x", [2]),
        (
            "Scale",
            "scale_param { filler { value: 2 } bias_term: true bias_filler { value: 3 } }",
            "x",
            [2, 3],
        ),
    ],
)
def test_each_filler_reaches_its_parameters(kind, settings, bottoms, starts):
    net = build_net(input_layers(SHAPES) + layer(kind, settings, bottoms))
    net.fill()
    values = [np.unique(net.backend.read(blob.data)).tolist() for blob in net.layers[-1].blobs]
    assert values == [[start] for start in starts]


@pytest.mark.parametrize(
    ("kind", "block", "settings"),
    [
        ("Convolution", "convolution", "num_output: 2 kernel_size: 3"),
        ("Deconvolution", "convolution", "num_output: 2 kernel_size: 3"),
        *[(kind, "convolution", "num_output: 3 kernel_size: 3") for kind in DEPTHWISE],
        ("ReLU6", "relu6", ""),
        ("Im2col", "convolution", "kernel_size: 3"),
        ("Pooling", "pooling", "kernel_size: 3"),
        ("SPP", "spp", "pyramid_height: 2"),
        *[(kind, kind.lower(), "") for kind in ("LRN", "ReLU", "Sigmoid", "Softmax", "TanH")],
        ("SoftmaxWithLoss", "softmax", ""),
        ("SoftmaxWithLossOHEM", "softmax", ""),
    ],
)
def test_cudnn_computes_what_the_default_engine_does(kind, block, settings):
    inputs = {"x": normal(*SHAPES["x"])}
    if kind.startswith("SoftmaxWithLoss"):
        inputs["label"] = np.ones((2, 4, 4))
    texts = [
        layer(kind, f"{block}_param {{ {settings} engine: {engine} }}", " ".join(inputs))
        for engine in ("CUDNN", "DEFAULT")
    ]
    assert_close(*(run_layers(text, inputs).arrays() for text in texts), tolerance=0)


@pytest.mark.parametrize(("normalize", "divisor"), [("true", 8), ("false", 2)])
def test_infogain_takes_the_old_spelling_of_normalization(normalize, divisor):
    text = layer("InfogainLoss", f"loss_param {{ normalize: {normalize} }}", "x label gains")
    inputs = {"x": np.zeros((2, 3, 4)), "label": np.ones((2, 4)), "gains": np.eye(3)}
    assert run_layers(text, inputs).loss == pytest.approx(8 * np.log(3) / divisor)
