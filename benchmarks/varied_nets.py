"""Nets of the kinds that the classic ones leave out, and a generator of others.

The named ones are shortened, and keep the layers that set their kind apart.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from classic_nets import FILLED, averaged, convolution, dense, normalised, pooled, rectified
from workloads import Builder, Recipe

from caffe import layers, params
from caffe.net_spec import Top

_WORDS = 10_000


def _scores(x: Top) -> Top:
    return dense(averaged(x), 10)


def _residual(skip: Top, y: Top) -> Top:
    return layers.ReLU(layers.Eltwise(skip, y), in_place=True)


def _dilated(x: Top, width: int, dilation: int, make: Callable[..., Top] = rectified) -> Top:
    return make(x, width, 3, dilation=dilation, pad=dilation)


def _upsampled(x: Top, width: int, kernel: int = 2) -> Top:
    settings = {"num_output": width, "kernel_size": kernel, "stride": 2, "pad": kernel // 2 - 1}
    return layers.ReLU(layers.Deconvolution(x, convolution_param=settings | FILLED), in_place=True)


def deeplab(x: Top) -> Top:
    """Build DeepLab's VGG at half the width, with its pyramid of dilations."""
    for width in (32, 64, 128):
        x = pooled(rectified(x, width, 3), 3, 2, 1)
    for dilation in (1, 2, 2, 2):
        x = _dilated(x, 256, dilation)
    return _scores(layers.Concat(*(_dilated(x, 128, dilation) for dilation in (4, 6, 12))))


def c3d(x: Top) -> Top:
    """Build C3D at half the width. The image's channels are 16 frames of three colours."""
    x = layers.Reshape(x, shape={"dim": [0, 3, 16]}, num_axes=2)
    for width in (32, 64, 128, 256):
        x = pooled(rectified(x, width, 3), 2)
    return _scores(x)


def resnext(x: Top) -> Top:
    """Build ResNeXt 32x4d, with two blocks in each stage."""
    x = pooled(normalised(x, 64, 7, 2))
    for width in (128, 256, 512):
        for block in range(2):
            stride = 2 if block == 0 and width > 128 else 1
            skip = x if block else normalised(x, 2 * width, 1, stride, rectifies=False)
            y = normalised(normalised(x, width), width, 3, stride, group=32)
            x = _residual(skip, normalised(y, 2 * width, rectifies=False))
    return _scores(x)


def unet(x: Top) -> Top:
    skips = []
    for width in (32, 64, 128):
        skips.append(rectified(rectified(x, width, 3), width, 3))
        x = pooled(skips[-1], 2)
    x = rectified(rectified(x, 256, 3), 256, 3)
    for width in (128, 64, 32):
        x = layers.Concat(skips.pop(), _upsampled(x, width))
        x = rectified(rectified(x, width, 3), width, 3)
    return _scores(convolution(x, 2))


def _preactivated(x: Top, *sizes: int) -> Top:
    x = layers.Scale(layers.BatchNorm(x), bias_term=True, in_place=True)
    return convolution(layers.ReLU(x, in_place=True), *sizes, bias_term=False)


def _dense_block(x: Top, growth: int, depth: int) -> Top:
    for _ in range(depth):
        x = layers.Concat(x, _preactivated(_preactivated(x, 4 * growth), growth, 3))
    return x


def densenet(x: Top) -> Top:
    """Build DenseNet-BC 40 for CIFAR-10, with a growth rate of 12."""
    x = convolution(x, 24, 3, bias_term=False)
    for width in (48, 60):
        x = _preactivated(_dense_block(x, 12, 6), width)
        x = layers.Pooling(x, pool=params.Pooling.AVE, kernel_size=2, stride=2)
    return _scores(_dense_block(x, 12, 6))


def _inverted(x: Top, channels: int, width: int, stride: int, expansion: int = 6) -> Top:
    wide = expansion * channels
    y = normalised(normalised(x, wide), wide, 3, stride, group=wide)
    y = normalised(y, width, rectifies=False)
    return layers.Eltwise(x, y) if (stride, channels) == (1, width) else y


def inverted_residuals(x: Top) -> Top:
    """Build the first stages of MobileNet v2."""
    x, channels = normalised(normalised(x, 32, 3, 2), 16), 16
    for width, stride in ((24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1), (96, 1)):
        x, channels = _inverted(x, channels, width, stride), width
    return _scores(x)


def wide_dense(x: Top) -> Top:
    for _ in range(3):
        x = layers.ReLU(dense(x, 2000), in_place=True)
    return dense(x, 10)


def long_kernels(x: Top) -> Top:
    """Build a convnet for signals, whose image has one row."""
    x = layers.Reshape(x, shape={"dim": [0, 0, -1]})
    for width, kernel in ((32, 41), (64, 21), (64, 11)):
        x = pooled(normalised(x, width, kernel), 2)
    return _scores(x)


def language_model(x: Top) -> tuple[Top, Top]:
    """Build the small LSTM for the Penn Treebank, which scores the next word at each step.

    An image's one row is a sentence. Its last word is followed by its first.
    """
    words = layers.Reshape(layers.Permute(x, order=[3, 0, 1, 2]), shape={"dim": [0, -1]})
    first, later = layers.Slice(words, axis=0, slice_point=1, ntop=2)
    # These are zeros and ones, for a batch of any size.
    zeros, ones = layers.Threshold(first, threshold=_WORDS), layers.Threshold(later, threshold=-1)
    goes_on = layers.Concat(zeros, ones, axis=0)
    filler = {"weight_filler": {"type": "uniform", "min": -0.1, "max": 0.1}}
    x = layers.Embed(words, input_dim=_WORDS, num_output=200, bias_term=False, **filler)
    for _ in range(2):
        x = layers.LSTM(x, goes_on, recurrent_param={"num_output": 200, **filler})
    labels = layers.Reshape(layers.Concat(later, first, axis=0), shape={"dim": [-1]})
    return dense(layers.Reshape(x, shape={"dim": [-1, 200]}), _WORDS), labels


def _recipe(
    title: str, build: Builder, image: tuple[int, int, int], batch: int, words: int = 0
) -> Recipe:
    return Recipe(title, build, image, records=256, steps=1, batch=batch, words=words)


_NAMED = {
    "deeplab": _recipe("Dilated 3x3 (DeepLab)", deeplab, (3, 257, 257), 2),
    "c3d": _recipe("3-D convolution (C3D)", c3d, (48, 56, 56), 2),
    "resnext": _recipe("Narrow groups (ResNeXt)", resnext, (3, 128, 128), 8),
    "unet": _recipe("Deconvolution and skips (U-Net)", unet, (3, 128, 128), 2),
    "language": _recipe("Embed, LSTM and a large softmax", language_model, (1, 1, 35), 20, _WORDS),
    "densenet": _recipe("DenseNet", densenet, (3, 32, 32), 32),
    "inverted": _recipe("Inverted residuals", inverted_residuals, (3, 160, 160), 16),
    "wide_dense": _recipe("Wide dense layers", wide_dense, (1, 28, 28), 128),
    "long_kernels": _recipe("Long 1-D kernels", long_kernels, (6, 1, 2048), 32),
}
NAMES = [*_NAMED, *(f"generated/{number}" for number in range(8))]


def recipe_of(name: str, seed: int) -> Recipe:
    return _NAMED.get(name) or _generated(seed, int(name.partition("/")[2]))


def _generated(seed: int, number: int) -> Recipe:
    """Return a random net with odd widths, and with a random size of image and of batch."""
    generator = np.random.default_rng((seed, number))
    batch = int(2 ** generator.uniform(0, 6.5))
    side = np.sqrt(generator.uniform(40_000, 120_000) / batch)
    height, width = (int(side * generator.uniform(0.8, 1.25)) for _ in range(2))
    build = partial(_random_net, int(generator.integers(1 << 31)))
    return _recipe(f"Generated, seed {seed}, net {number}", build, (3, height, width), batch)


def _random_net(seed: int, x: Top) -> Top:
    generator = np.random.default_rng(seed)

    def among(*choices: int) -> int:
        return int(generator.choice(choices))

    channels = int(generator.integers(10, 40))
    x = normalised(x, channels, among(3, 5, 7), among(1, 2))
    for _ in range(3):
        for _ in range(among(1, 2)):
            width = int(channels * generator.uniform(1, 1.7))
            match generator.integers(8):
                case 0:
                    x = rectified(x, width, among(3, 3, 5))
                case 1:
                    x = normalised(normalised(x, width), width, 3)
                case 2:
                    y = normalised(normalised(x, width, 3), channels, 3, rectifies=False)
                    x, width = _residual(x, y), channels
                case 3:
                    x = _dilated(x, width, among(2, 3, 4), normalised)
                case 4:
                    each = among(2, 4, 6, 8, 12)
                    width = max(width // each, 2) * each
                    x = normalised(normalised(x, width), width, 3, group=width // each)
                case 5:
                    x = _inverted(x, channels, width, 1, among(2, 3, 4))
                case 6:
                    growth = int(generator.integers(6, 20))
                    x, width = _dense_block(x, growth, 2), channels + 2 * growth
                case _:
                    x = _upsampled(rectified(x, width, 3, 2), width, among(2, 4))
            channels = width
        x = pooled(x, among(2, 3)) if among(0, 1) else normalised(x, channels, 3, 2)
    return _scores(x)
