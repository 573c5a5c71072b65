"""What the examples share: the 5,000 digits in data/mnist, a small convnet, and a solver for it."""

import gzip
from pathlib import Path

import numpy as np

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2

BATCH = 50
XAVIER = {"type": "xavier"}


def load():
    """Return shuffled images of shape (5000, 1, 28, 28) between 0 and 1, and their labels."""

    def read(name, header):
        path = Path(__file__).resolve().parents[2] / "data" / "mnist" / f"sample-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28).astype(np.float32) / 256
    return images, read("labels-idx1", 8).astype(np.float32)


def memory_net():
    """Start a net that takes its batches from `set_input_arrays`."""
    n = caffe.NetSpec()
    n.data, n.label = L.MemoryData(batch_size=BATCH, channels=1, height=28, width=28, ntop=2)
    return n


def add_features(n):
    """Add the layers from `data` to `pool2`, which holds 32 maps of 4 by 4 for each digit."""
    n.conv1 = L.Convolution(n.data, num_output=16, kernel_size=5, weight_filler=XAVIER)
    n.pool1 = L.Pooling(n.conv1, pool=P.Pooling.MAX, kernel_size=2, stride=2)
    n.conv2 = L.Convolution(n.pool1, num_output=32, kernel_size=5, weight_filler=XAVIER)
    n.pool2 = L.Pooling(n.conv2, pool=P.Pooling.MAX, kernel_size=2, stride=2)
    n.relu = L.ReLU(n.pool2, in_place=True)


def write(path, message):
    path.write_text(str(message))
    return str(path)


def make_solver(n, folder):
    solver = caffe_pb2.SolverParameter(
        net=write(folder / "train.prototxt", n.to_proto()),
        base_lr=0.02,
        lr_policy="fixed",
        momentum=0.9,
        max_iter=1000,
        random_seed=1,
    )
    return caffe.get_solver(write(folder / "solver.prototxt", solver))


def accuracy(net, scores, images, labels):
    """Return the fraction of `images` for which the blob `scores` is highest at the label."""
    net.set_input_arrays(images, labels)
    guesses = [net.forward([scores])[scores].argmax(1) for _ in range(len(images) // BATCH)]
    return np.mean(np.concatenate(guesses) == labels)
