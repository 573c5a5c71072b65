"""Well-known architectures, from the tables of their papers. Each is a function of its input."""

from collections.abc import Callable
from itertools import count
from typing import Any

from inception import INCEPTION_STAGES

from caffe import NetSpec, layers, params
from caffe.net_spec import Top
from cupresso.protos import caffe_pb2 as pb

_FILLED: dict[str, Any] = {"weight_filler": {"type": "msra"}}


def _convolution(x: Top, outputs: int, kernel: int = 1, stride: int = 1, **others: Any) -> Top:
    settings = {"num_output": outputs, "kernel_size": kernel, "stride": stride, "pad": kernel // 2}
    return layers.Convolution(x, **settings | others, **_FILLED)


def _rectified(x: Top, *sizes: int, **others: Any) -> Top:
    return layers.ReLU(_convolution(x, *sizes, **others), in_place=True)


def _normalised(x: Top, *sizes: int, rectifies: bool = True, **others: Any) -> Top:
    y = layers.BatchNorm(_convolution(x, *sizes, bias_term=False, **others), in_place=True)
    y = layers.Scale(y, bias_term=True, in_place=True)
    return layers.ReLU(y, in_place=True) if rectifies else y


def _pooled(x: Top, kernel: int = 3, stride: int = 2, pad: int = 0) -> Top:
    return layers.Pooling(x, pool=params.Pooling.MAX, kernel_size=kernel, stride=stride, pad=pad)


def _averaged(x: Top) -> Top:
    return layers.Pooling(x, pool=params.Pooling.AVE, global_pooling=True)


def _dense(x: Top, outputs: int) -> Top:
    return layers.InnerProduct(x, num_output=outputs, **_FILLED)


def _contrasted(x: Top) -> Top:
    return layers.LRN(x, local_size=5, alpha=1e-4, beta=0.75)


def squeezenet(x: Top) -> Top:
    """Build SqueezeNet 1.1."""
    x = _rectified(x, 64, 3, 2, pad=0)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = _pooled(x)
        for width in stage:
            x = _rectified(x, width)
            x = layers.Concat(_rectified(x, 4 * width), _rectified(x, 4 * width, 3))
    return _averaged(_rectified(layers.Dropout(x, in_place=True), 1000))


def googlenet(x: Top) -> Top:
    x = _contrasted(_pooled(_rectified(x, 64, 7, 2)))
    x = _contrasted(_rectified(_rectified(x, 64), 192, 3))
    for stage in INCEPTION_STAGES:
        x = _pooled(x)
        for ones, before_threes, threes, before_fives, fives, pooled in stage:
            x = layers.Concat(
                _rectified(x, ones),
                _rectified(_rectified(x, before_threes), threes, 3),
                _rectified(_rectified(x, before_fives), fives, 5),
                _rectified(_pooled(x, 3, 1, 1), pooled),
            )
    return _dense(layers.Dropout(_averaged(x), dropout_ratio=0.4, in_place=True), 1000)


def resnet50(x: Top) -> Top:
    x = _pooled(_normalised(x, 64, 7, 2))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            skip = x if block else _normalised(x, 4 * width, 1, stride, rectifies=False)
            y = _normalised(_normalised(x, width, 1, stride), width, 3)
            y = _normalised(y, 4 * width, rectifies=False)
            x = layers.ReLU(layers.Eltwise(skip, y), in_place=True)
    return _dense(_averaged(x), 1000)


def resnet20(x: Top) -> Top:
    """Build ResNet-20 for CIFAR-10, with a projection where the size changes."""
    x = _normalised(x, 16, 3)
    for width in (16, 32, 64):
        for block in range(3):
            stride = 2 if block == 0 and width > 16 else 1
            skip = x if stride == 1 else _normalised(x, width, 1, stride, rectifies=False)
            y = _normalised(_normalised(x, width, 3, stride), width, 3, rectifies=False)
            x = layers.ReLU(layers.Eltwise(skip, y), in_place=True)
    return _dense(_averaged(x), 10)


def small_fcn(x: Top) -> Top:
    """Five convolutions that give a score to each patch of an image."""
    for width, stride in ((8, 2), (16, 2), (16, 1), (16, 1)):
        x = _rectified(x, width, 3, stride)
    return _convolution(x, 2)


def small_mlp(x: Top) -> Top:
    return _dense(layers.ReLU(_dense(x, 40), in_place=True), 2)


def _classifier(x: Top) -> Top:
    for _ in range(2):
        x = layers.Dropout(layers.ReLU(_dense(x, 4096), in_place=True), in_place=True)
    return _dense(x, 1000)


def alexnet(x: Top) -> Top:
    x = _pooled(_contrasted(_rectified(x, 96, 11, 4, pad=0)))
    x = _pooled(_contrasted(_rectified(x, 256, 5, group=2)))
    x = _rectified(_rectified(_rectified(x, 384, 3), 384, 3, group=2), 256, 3, group=2)
    return _classifier(_pooled(x))


def vgg16(x: Top) -> Top:
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            x = _rectified(x, width, 3)
        x = _pooled(x, 2)
    return _classifier(x)


def lstm(x: Top, steps: int = 100, batch: int = 32) -> Top:
    """Each row of an image is a step, and the last one's output is classified."""
    x = layers.Permute(x, order=[2, 0, 1, 3])
    first, later = (
        layers.DummyData(shape={"dim": [rows, batch]}, data_filler={"value": value})
        for rows, value in ((1, 0), (steps - 1, 1))
    )
    goes_on = layers.Concat(first, later, axis=0)
    for _ in range(2):
        settings = {"num_output": 256, "weight_filler": {"type": "xavier"}}
        x = layers.LSTM(x, goes_on, recurrent_param=settings)
    _, last = layers.Slice(x, axis=0, slice_point=steps - 1, ntop=2)
    return _dense(layers.Reshape(last, shape={"dim": [batch, -1]}), 10)


def _mobilenet_features(x: Top, thinning: int = 1) -> list[Top]:
    """`thinning` divides the number of channels of every layer."""
    features, channels = [_normalised(x, 32 // thinning, 3, 2)], 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if outputs > max(channels, 64) else 1
        y = _normalised(features[-1], channels // thinning, 3, stride, group=channels // thinning)
        features.append(_normalised(y, outputs // thinning))
        channels = outputs
    return features


def mobilenet(x: Top) -> Top:
    return _dense(_averaged(_mobilenet_features(x)[-1]), 1000)


def mobilenet_ssd_heads(x: Top, classes: int, thinning: int = 1) -> tuple[Top, Top, Top]:
    """Return the offsets, the scores and the prior boxes."""
    features = _mobilenet_features(x, thinning)[11::2]
    for width in (full // thinning for full in (256, 128, 128, 64)):
        features.append(_normalised(_normalised(features[-1], width), 2 * width, 3, 2))

    def head(each: int) -> Top:
        maps = [_convolution(y, each * (6 if n else 3)) for n, y in enumerate(features)]
        return layers.Concat(*(layers.Flatten(layers.Permute(y, order=[0, 2, 3, 1])) for y in maps))

    priors = []
    for y, size in zip(features, count(60, 45)):
        larger = {"max_size": size + 45, "aspect_ratio": [2, 3]} if priors else {"aspect_ratio": 2}
        settings = {"min_size": size, "clip": False, "variance": [0.1, 0.1, 0.2, 0.2], **larger}
        priors.append(layers.PriorBox(y, x, prior_box_param=settings))
    return head(4), head(classes), layers.Concat(*priors, axis=2)


def mobilenet_ssd(x: Top, classes: int = 21, thinning: int = 1) -> Top:
    offsets, scores, priors = mobilenet_ssd_heads(x, classes, thinning)
    scores = layers.Softmax(layers.Reshape(scores, shape={"dim": [0, -1, classes]}), axis=2)
    settings = {"num_classes": classes, "share_location": True, "background_label_id": 0}
    settings |= {
        "code_type": params.PriorBox.CENTER_SIZE,
        "keep_top_k": 100,
        "confidence_threshold": 0.25,
    }
    settings["nms_param"] = {"nms_threshold": 0.45, "top_k": 100}
    bottoms = offsets, layers.Flatten(scores), priors
    return layers.DetectionOutput(*bottoms, detection_output_param=settings)


def deep_resnet(images: tuple[int, ...], blocks: int) -> pb.NetParameter:
    """Return a training net on noise, of narrow bottleneck blocks of 13 layers each."""
    spec = NetSpec()
    spec["block0"], spec["label"] = layers.DummyData(
        shape=[{"dim": images}, {"dim": images[:1]}],
        data_filler=[{"type": "gaussian"}, {"type": "constant"}],
        ntop=2,
    )
    for block in range(blocks):
        x = y = spec[f"block{block}"]
        for width, kernel in ((8, 1), (8, 3), (images[1], 1)):
            y = layers.Scale(layers.BatchNorm(y), bias_term=True, in_place=True)
            y = _convolution(layers.ReLU(y, in_place=True), width, kernel, bias_term=False)
        spec[f"block{block + 1}"] = layers.Eltwise(x, y)
    scores = _dense(_averaged(spec[f"block{blocks}"]), 10)
    spec["loss"] = layers.SoftmaxWithLoss(scores, spec["label"])
    return spec.to_proto()


# Each net comes with the side length of its input images.
FOR_INFERENCE: dict[str, tuple[Callable[[Top], Top], int]] = {
    "squeezenet": (lambda x: layers.Softmax(squeezenet(x)), 227),
    "mobilenet_ssd": (mobilenet_ssd, 300),
    "googlenet": (lambda x: layers.Softmax(googlenet(x)), 224),
    "resnet50": (lambda x: layers.Softmax(resnet50(x)), 224),
}
