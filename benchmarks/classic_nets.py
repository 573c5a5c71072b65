"""Well-known architectures, from the tables of their papers. Each is a function of its input."""

from collections.abc import Callable
from itertools import count
from typing import Any

from inception import INCEPTION_STAGES

from caffe import NetSpec, layers, params
from caffe.net_spec import Top
from cupresso.protos import caffe_pb2 as pb

FILLED: dict[str, Any] = {"weight_filler": {"type": "msra"}}


def convolution(x: Top, outputs: int, kernel: int = 1, stride: int = 1, **others: Any) -> Top:
    settings = {"num_output": outputs, "kernel_size": kernel, "stride": stride, "pad": kernel // 2}
    return layers.Convolution(x, **settings | others, **FILLED)


def rectified(x: Top, *sizes: int, **others: Any) -> Top:
    return layers.ReLU(convolution(x, *sizes, **others), in_place=True)


def normalised(x: Top, *sizes: int, rectifies: bool = True, **others: Any) -> Top:
    y = layers.BatchNorm(convolution(x, *sizes, bias_term=False, **others), in_place=True)
    y = layers.Scale(y, bias_term=True, in_place=True)
    return layers.ReLU(y, in_place=True) if rectifies else y


def pooled(x: Top, kernel: int = 3, stride: int = 2, pad: int = 0) -> Top:
    return layers.Pooling(x, pool=params.Pooling.MAX, kernel_size=kernel, stride=stride, pad=pad)


def averaged(x: Top) -> Top:
    return layers.Pooling(x, pool=params.Pooling.AVE, global_pooling=True)


def dense(x: Top, outputs: int) -> Top:
    return layers.InnerProduct(x, num_output=outputs, **FILLED)


def _contrasted(x: Top) -> Top:
    return layers.LRN(x, local_size=5, alpha=1e-4, beta=0.75)


def squeezenet(x: Top) -> Top:
    """Build SqueezeNet 1.1."""
    x = rectified(x, 64, 3, 2, pad=0)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = pooled(x)
        for width in stage:
            x = rectified(x, width)
            x = layers.Concat(rectified(x, 4 * width), rectified(x, 4 * width, 3))
    return averaged(rectified(layers.Dropout(x, in_place=True), 1000))


def googlenet(x: Top) -> Top:
    x = _contrasted(pooled(rectified(x, 64, 7, 2)))
    x = _contrasted(rectified(rectified(x, 64), 192, 3))
    for stage in INCEPTION_STAGES:
        x = pooled(x)
        for ones, before_threes, threes, before_fives, fives, projected in stage:
            x = layers.Concat(
                rectified(x, ones),
                rectified(rectified(x, before_threes), threes, 3),
                rectified(rectified(x, before_fives), fives, 5),
                rectified(pooled(x, 3, 1, 1), projected),
            )
    return dense(layers.Dropout(averaged(x), dropout_ratio=0.4, in_place=True), 1000)


def resnet50(x: Top) -> Top:
    x = pooled(normalised(x, 64, 7, 2))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            skip = x if block else normalised(x, 4 * width, 1, stride, rectifies=False)
            y = normalised(normalised(x, width, 1, stride), width, 3)
            y = normalised(y, 4 * width, rectifies=False)
            x = layers.ReLU(layers.Eltwise(skip, y), in_place=True)
    return dense(averaged(x), 1000)


def resnet20(x: Top) -> Top:
    """Build ResNet-20 for CIFAR-10, with a projection where the size changes."""
    x = normalised(x, 16, 3)
    for width in (16, 32, 64):
        for block in range(3):
            stride = 2 if block == 0 and width > 16 else 1
            skip = x if stride == 1 else normalised(x, width, 1, stride, rectifies=False)
            y = normalised(normalised(x, width, 3, stride), width, 3, rectifies=False)
            x = layers.ReLU(layers.Eltwise(skip, y), in_place=True)
    return dense(averaged(x), 10)


def small_fcn(x: Top) -> Top:
    """Five convolutions that give a score to each patch of an image."""
    for width, stride in ((8, 2), (16, 2), (16, 1), (16, 1)):
        x = rectified(x, width, 3, stride)
    return convolution(x, 2)


def small_mlp(x: Top) -> Top:
    return dense(layers.ReLU(dense(x, 40), in_place=True), 2)


def _classifier(x: Top) -> Top:
    for _ in range(2):
        x = layers.Dropout(layers.ReLU(dense(x, 4096), in_place=True), in_place=True)
    return dense(x, 1000)


def alexnet(x: Top) -> Top:
    x = pooled(_contrasted(rectified(x, 96, 11, 4, pad=0)))
    x = pooled(_contrasted(rectified(x, 256, 5, group=2)))
    x = rectified(rectified(rectified(x, 384, 3), 384, 3, group=2), 256, 3, group=2)
    return _classifier(pooled(x))


def vgg16(x: Top) -> Top:
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            x = rectified(x, width, 3)
        x = pooled(x, 2)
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
    return dense(layers.Reshape(last, shape={"dim": [batch, -1]}), 10)


def _mobilenet_features(x: Top, thinning: int = 1) -> list[Top]:
    """`thinning` divides the number of channels of every layer."""
    features, channels = [normalised(x, 32 // thinning, 3, 2)], 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if outputs > max(channels, 64) else 1
        y = normalised(features[-1], channels // thinning, 3, stride, group=channels // thinning)
        features.append(normalised(y, outputs // thinning))
        channels = outputs
    return features


def mobilenet(x: Top) -> Top:
    return dense(averaged(_mobilenet_features(x)[-1]), 1000)


def mobilenet_ssd_heads(x: Top, classes: int, thinning: int = 1) -> tuple[Top, Top, Top]:
    """Return the offsets, the scores and the prior boxes."""
    features = _mobilenet_features(x, thinning)[11::2]
    for width in (full // thinning for full in (256, 128, 128, 64)):
        features.append(normalised(normalised(features[-1], width), 2 * width, 3, 2))

    def head(each: int) -> Top:
        maps = [convolution(y, each * (6 if n else 3)) for n, y in enumerate(features)]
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
            y = convolution(layers.ReLU(y, in_place=True), width, kernel, bias_term=False)
        spec[f"block{block + 1}"] = layers.Eltwise(x, y)
    scores = dense(averaged(spec[f"block{blocks}"]), 10)
    spec["loss"] = layers.SoftmaxWithLoss(scores, spec["label"])
    return spec.to_proto()


# Each net comes with the side length of its input images.
FOR_INFERENCE: dict[str, tuple[Callable[[Top], Top], int]] = {
    "squeezenet": (lambda x: layers.Softmax(squeezenet(x)), 227),
    "mobilenet_ssd": (mobilenet_ssd, 300),
    "googlenet": (lambda x: layers.Softmax(googlenet(x)), 224),
    "resnet50": (lambda x: layers.Softmax(resnet50(x)), 224),
}
