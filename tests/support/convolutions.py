"""Convolutions of many shapes, for the conformance tests."""

import numpy as np

from cupresso.backends.ir.geometry import ConvGeometry, Window


def window(size, kernel, stride=1, pad=0, dilation=1, overhang=0):
    size, kernel, stride, pad, dilation = np.broadcast_arrays(size, kernel, stride, pad, dilation)
    output = (size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 + overhang
    return Window(*(tuple(a.tolist()) for a in (size, output, kernel, stride, pad, dilation)))


def random_window(rng, dilated):
    rank = rng.choice([1, 2, 2, 3])
    kernel, stride = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    dilation = rng.integers(1, 3, rank) if dilated else 1
    size = (kernel - 1) * dilation + rng.integers(1, 18 // rank, rank)
    return window(size, kernel, stride, rng.integers(0, kernel), dilation, rng.integers(0, 2))


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    groups = int(rng.choice([1, 1, 2, 3]))
    inputs, outputs = (int(n) * groups for n in rng.choice([1, 2, 3, 5, 9, 18], 2))
    return int(rng.integers(1, 4)), inputs, outputs, ConvGeometry(random_window(rng, True), groups)


CONVOLUTIONS = {
    "first layer": (3, 3, 32, ConvGeometry(window((9, 14), 5, pad=2))),
    "one channel": (11, 1, 20, ConvGeometry(window((12, 12), 5))),
    "5x5 unpadded": (5, 20, 50, ConvGeometry(window((12, 12), 5))),
    "5x5 ragged": (3, 16, 17, ConvGeometry(window((7, 10), 5, pad=2))),
    "5x5 direct": (2, 20, 24, ConvGeometry(window((7, 6), 5, pad=2), direct=True)),
    "3x3 ragged": (2, 33, 16, ConvGeometry(window((13, 5), 3, pad=(1, 0)))),
    "3x3 many tiles": (2, 16, 16, ConvGeometry(window((30, 27), 3, pad=1))),
    "3x3 wide padding": (1, 9, 8, ConvGeometry(window((2, 1), 3, pad=7))),
    "3x3 grouped": (2, 36, 40, ConvGeometry(window((6, 6), 3, pad=1), groups=2)),
    "4x4": (3, 9, 11, ConvGeometry(window((15, 13), 4, pad=(1, 2)))),
    "6x6 in parts": (4, 8, 9, ConvGeometry(window((12, 13), 6, pad=2))),
    "7x7 in ragged parts": (6, 18, 22, ConvGeometry(window((9, 10), 7, pad=3), groups=2)),
    "8x8 in parts": (7, 17, 16, ConvGeometry(window((10, 10), 8, pad=3))),
    "11x11 in nine parts": (2, 8, 8, ConvGeometry(window((25, 14), 11, pad=(0, 8)))),
    "7x7 with one output": (2, 8, 8, ConvGeometry(window((7, 7), 7))),
    "one output": (2, 35, 1, ConvGeometry(window((9, 21), 3, pad=1))),
    "1x1 to three outputs": (2, 64, 3, ConvGeometry(window((11, 13), 1))),
    "three inputs, strided": (2, 3, 37, ConvGeometry(window((12, 19), 4, 2, 1))),
    "two outputs a group": (1, 72, 4, ConvGeometry(window((5, 9), 3, pad=1), groups=2)),
    "3x3 on one pixel": (5, 9, 10, ConvGeometry(window((1, 1), 3, pad=1))),
    "dilated past the input": (2, 4, 5, ConvGeometry(window((5, 9), (3, 5), 1, (6, 12), 6))),
    "as wide as the input": (3, 1, 20, ConvGeometry(window((9, 30), (4, 30)))),
    "as tall as the input": (2, 3, 5, ConvGeometry(window((6, 11), (6, 3), 2, (0, 1)))),
    "3-D, over two whole axes": (2, 2, 3, ConvGeometry(window((3, 7, 4), (3, 2, 4)))),
    "dilated": (2, 16, 17, ConvGeometry(window((15, 16), 3, pad=2, dilation=2))),
    "dilated unevenly, grouped": (
        1,
        32,
        36,
        ConvGeometry(window((23, 16), 3, pad=(4, 1), dilation=(3, 1)), groups=2),
    ),
    "3-D": (2, 16, 18, ConvGeometry(window((4, 8, 7), 3, pad=1))),
    "3-D, strided and dilated in depth": (
        1,
        17,
        16,
        ConvGeometry(window((9, 8, 8), (2, 3, 3), (2, 1, 1), (3, 1, 1), (3, 1, 1))),
    ),
    "1x1": (3, 70, 130, ConvGeometry(window((5, 3), 1))),
    "1x1 strided": (2, 20, 12, ConvGeometry(window((7, 8), 1, stride=2))),
    "depthwise": (2, 19, 19, ConvGeometry(window((9, 8), 3, stride=(2, 1), pad=1), groups=19)),
    "depthwise 3-D": (2, 3, 3, ConvGeometry(window((5, 6, 4), (2, 3, 1), 2, 1, 2), groups=3)),
    "depthwise 1-D": (3, 40, 40, ConvGeometry(window((300,), 7, pad=4), groups=40)),
    "upsampling": (1, 5, 5, ConvGeometry(window((40, 56), 16, 8, 4), groups=5)),
    "groups of 4": (2, 40, 40, ConvGeometry(window((9, 19), 3, pad=1), groups=10)),
    "groups of 3, strided": (2, 21, 21, ConvGeometry(window((9, 8), 3, 2, 1), groups=7)),
    "groups of 8, 1-D": (2, 24, 24, ConvGeometry(window((20,), 5, pad=2, dilation=2), groups=3)),
    "3x3 to few channels": (2, 35, 11, ConvGeometry(window((9, 10), 3, pad=1))),
    "3x3 wide": (2, 131, 70, ConvGeometry(window((9, 10), 3, pad=1))),
    "6x6 wide, grouped": (4, 70, 134, ConvGeometry(window((12, 9), 6, pad=2), groups=2)),
    "3x3 wide, strided": (3, 67, 65, ConvGeometry(window((7, 6), 3, stride=2, pad=1))),
    "a stride far past the kernel": (
        1,
        2,
        3,
        ConvGeometry(window((30, 40), 2, stride=29, pad=1)),
    ),
    "kernel past the input": (2, 3, 4, ConvGeometry(window((2, 2), 3, stride=2, overhang=1))),
    **{f"random {seed}": random_convolution(seed) for seed in range(10)},
}


def convolution_arrays(batch, inputs, outputs, geometry):
    rng, window = np.random.default_rng(0), geometry.window
    shapes = [
        (batch, inputs, *window.input),
        (outputs, inputs // geometry.groups, *window.kernel),
        (batch, outputs, *window.output),
    ]
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
