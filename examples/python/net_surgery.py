"""Recasts a trained InnerProduct as a Convolution, so that the net reads a whole row of digits."""

import tempfile
from pathlib import Path

import digits
import numpy as np

import caffe
from caffe import layers as L


def trained_classifier(images, labels, folder):
    n = digits.memory_net()
    digits.add_features(n)
    n.scores = L.InnerProduct(n.pool2, num_output=10, weight_filler=digits.XAVIER)
    n.loss = L.SoftmaxWithLoss(n.scores, n.label)
    solver = digits.make_solver(n, folder)
    solver.net.set_input_arrays(images, labels)
    solver.step(300)
    return solver.net


def main(folder):
    images, labels = digits.load()
    classifier = trained_classifier(images[:4000], labels[:4000], folder)
    images, labels = images[4000:], labels[4000:]

    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 1, 28, 28]})
    digits.add_features(n)
    n.scores = L.Convolution(n.pool2, num_output=10, kernel_size=4)
    reader = caffe.Net(digits.write(folder / "reader.prototxt", n.to_proto()), caffe.TEST)

    # The surgery: weights of shape (10, 512) are the same numbers as kernels of (10, 32, 4, 4).
    for name, blobs in classifier.params.items():
        for index, blob in enumerate(blobs):
            target = reader.params[name][index].data
            target[...] = blob.data.reshape(target.shape)

    # Two poolings make the windows 4 pixels apart, so every seventh lies on a digit.
    row = np.concatenate(images[:8], axis=2)[None]
    reader.blobs["data"].reshape(*row.shape)
    scores = reader.forward(data=row)["scores"][0, :, 0, ::7].T

    classifier.set_input_arrays(images, labels)
    one_by_one = classifier.forward(["scores"])["scores"][:8]
    print("the row shows:", *labels[:8].astype(int))
    print("the net reads:", *scores.argmax(1))
    print(f"largest change in a score: {abs(scores - one_by_one).max():.6f}")


if __name__ == "__main__":
    caffe.init_log(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
