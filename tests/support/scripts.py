"""What pycaffe scripts do, in Python 3.6, so that real Caffe can run the very same lines."""

import textwrap

import numpy as np

import caffe

from support.nets import input_layers, layer
from support.training import XAVIER, dense

CONVNET = (
    "force_backward: true\n"
    + input_layers({"data": (2, 3, 8, 8)})
    + layer(
        "Convolution",
        f"convolution_param {{ num_output: 5 kernel_size: 3 {XAVIER} }}",
        "data",
        "conv",
        "conv",
    )
    + layer("ReLU", "", "conv", "conv", "relu")
    + layer("Pooling", "pooling_param { global_pooling: true pool: AVE }", "conv", "pool", "pool")
    + layer("Flatten", "", "conv", "flat", "flatten")
    + dense("scores", "pool", 4)
    + layer("Softmax", "", "scores", "prob", "prob")
)

LAYERS = """
import numpy as np
import caffe

class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.gain = self.blobs[0].data
        self.gain[...] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x * self.gain

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * self.x).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.gain

class Positives(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1, 1)

    def setup(self, bottom, top):
        pass

    def forward(self, bottom, top):
        found = bottom[0].data[bottom[0].data > 0]
        top[0].reshape(len(found), 1)
        top[0].data[:, 0] = found

class Broken(Positives):
    def forward(self, bottom, top):
        raise KeyError("no such thing")
"""


def python_layer(kind, bottom, top, argument="", name="python"):
    settings = f'python_param {{ module: "my_layers" layer: "{kind}" param_str: "{argument}" }}'
    return layer("Python", settings, bottom, top, name)


def run_script(script, **settings):
    """As `support.real_caffe.Job` would run it, but here."""
    scope = dict(settings, caffe=caffe, np=np, results={})
    exec(textwrap.dedent(script), scope)
    return scope["results"]
