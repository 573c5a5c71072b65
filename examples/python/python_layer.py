"""Trains through a loss that is written in Python: cross-entropy against smoothed labels."""

import tempfile
from pathlib import Path

import digits
import numpy as np

import caffe
from caffe import layers as L


class SmoothedLoss(caffe.Layer):
    """Bottoms: scores and labels. `param_str` is the share of each target that is spread evenly."""

    def setup(self, bottom, top):
        self.smoothing = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        scores, labels = bottom[0].data, bottom[1].data.ravel().astype(int)
        count, classes = scores.shape
        targets = np.eye(classes)[labels] * (1 - self.smoothing) + self.smoothing / classes
        log_probabilities = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        top[0].data[0] = -np.sum(targets * log_probabilities) / count
        self.gradient = (np.exp(log_probabilities) - targets) / count

    def backward(self, top, propagate_down, bottom):
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff[0] * self.gradient  # the top's diff is loss_weight


def main(folder):
    n = digits.memory_net()
    digits.add_features(n)
    n.scores = L.InnerProduct(n.pool2, num_output=10, weight_filler=digits.XAVIER)
    # The module is this file: Python looks for it in the script's folder and along PYTHONPATH.
    settings = {"module": "python_layer", "layer": "SmoothedLoss", "param_str": "0.1"}
    n.loss = L.Python(n.scores, n.label, python_param=settings, loss_weight=1)

    images, labels = digits.load()
    solver = digits.make_solver(n, folder)
    solver.net.set_input_arrays(images[:4000], labels[:4000])
    print(f"loss before: {solver.net.forward()['loss'][0]:.3f}")
    solver.step(300)
    print(f"loss after: {solver.net.forward()['loss'][0]:.3f}")
    print(f"accuracy: {digits.accuracy(solver.net, 'scores', images[4000:], labels[4000:]):.3f}")


if __name__ == "__main__":
    caffe.init_log(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
