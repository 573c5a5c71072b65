"""Each net written again by hand in plain PyTorch, which trains on one fixed batch.

The peer in torch_peer.py is built from our prototxt by our own code, which could slow it by
mistake. A twin shares none of that code, so a peer that is slower than its twin shows up.
"""

from collections.abc import Callable, Sequence

import torch
from inception import INCEPTION_STAGES
from torch import nn

Layers = list[nn.Module]


class Residual(nn.Module):
    def __init__(self, body: Layers, shortcut: Layers) -> None:
        super().__init__()
        self.shortcut, self.body = nn.Sequential(*shortcut), nn.Sequential(*body)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class Branches(nn.Module):
    def __init__(self, *branches: Layers) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(*branch) for branch in branches)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class Function(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


class BiasForEachPixel(nn.Module):
    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, side, side))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.bias


def _rectified(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> Layers:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups), nn.ReLU(True)]


def _normalised(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> Layers:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _max_pool(kernel: int = 3, stride: int = 2, pad: int = 0) -> nn.Module:
    return nn.MaxPool2d(kernel, stride, pad, ceil_mode=True)


def _average_pool() -> nn.Module:
    return nn.AvgPool2d(3, 2, ceil_mode=True)


def _maxout(pieces: int) -> nn.Module:
    return Function(lambda x: x.unflatten(1, (-1, pieces)).max(2).values)


def _lrn() -> nn.Module:
    return nn.LocalResponseNorm(5)


def _pooled_classifier(inputs: int, classes: int) -> Layers:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


def _dense_classifier(inputs: int) -> Layers:
    layers: Layers = [nn.Flatten()]
    for size in (inputs, 4096):
        layers += [nn.Linear(size, 4096), nn.ReLU(True), nn.Dropout()]
    return [*layers, nn.Linear(4096, 1000)]


def lenet() -> Layers:
    layers = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)]
    return [*layers, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(True), nn.Linear(500, 10)]


def cifar10_quick() -> Layers:
    layers = [nn.Conv2d(3, 32, 5, padding=2), _max_pool(), nn.ReLU(True)]
    layers += [*_rectified(32, 32, 5), _average_pool(), *_rectified(32, 64, 5), _average_pool()]
    return [*layers, nn.Flatten(), nn.Linear(1024, 64), nn.Linear(64, 10)]


def cifar10_full() -> Layers:
    def within_channel(x: torch.Tensor) -> torch.Tensor:
        return x * (1 + 5e-5 * nn.functional.avg_pool2d(x * x, 3, 1, 1)) ** -0.75

    layers = [nn.Conv2d(3, 32, 5, padding=2), _max_pool(), nn.ReLU(True), Function(within_channel)]
    layers += [*_rectified(32, 32, 5), _average_pool(), Function(within_channel)]
    return [*layers, *_rectified(32, 64, 5), _average_pool(), nn.Flatten(), nn.Linear(1024, 10)]


def paper_mlp() -> Layers:
    layers: Layers = [nn.Flatten(), nn.Dropout(0.2)]
    for inputs in (784, 240):
        layers += [nn.Linear(inputs, 1200), _maxout(5), nn.Dropout()]
    return [*layers, nn.Linear(240, 10)]


def paper_conv() -> Layers:
    layers: Layers = [nn.Dropout(0.2)]
    stages = (1, 8, 0, 21, 2, 4), (48, 8, 3, 9, 2, 4), (48, 5, 3, 6, 4, 2)
    for inputs, kernel, pad, side, pieces, window in stages:
        layers += [nn.Conv2d(inputs, 96, kernel, 1, pad, bias=False), BiasForEachPixel(96, side)]
        layers += [_maxout(pieces), _max_pool(window), nn.Dropout()]
    return [*layers, nn.Flatten(), nn.Linear(216, 10)]


def resnet20() -> Layers:
    layers, inputs = [*_normalised(3, 16, 3), nn.ReLU(True)], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // inputs
        body = [
            *_normalised(inputs, width, 3, stride),
            nn.ReLU(True),
            *_normalised(width, width, 3),
        ]
        layers.append(Residual(body, _normalised(inputs, width, 1, 2) if stride > 1 else []))
        inputs = width
    return [*layers, *_pooled_classifier(64, 10)]


def resnet50() -> Layers:
    layers, inputs = [*_normalised(3, 64, 7, 2), nn.ReLU(True), _max_pool()], 64
    for width in [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3:
        stride, outputs = 2 if inputs == 2 * width else 1, 4 * width
        body = [*_normalised(inputs, width, 1, stride), nn.ReLU(True)]
        body += [*_normalised(width, width, 3), nn.ReLU(True), *_normalised(width, outputs)]
        shortcut = [] if inputs == outputs else _normalised(inputs, outputs, 1, stride)
        layers.append(Residual(body, shortcut))
        inputs = outputs
    return [*layers, *_pooled_classifier(2048, 1000)]


def vgg16() -> Layers:
    layers, inputs = [], 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += _rectified(inputs, width, 3)
            inputs = width
        layers.append(nn.MaxPool2d(2))
    return [*layers, *_dense_classifier(512 * 7 * 7)]


def alexnet() -> Layers:
    layers = [nn.Conv2d(3, 96, 11, 4), nn.ReLU(True), _lrn(), _max_pool()]
    layers += [*_rectified(96, 256, 5, groups=2), _lrn(), _max_pool(), *_rectified(256, 384, 3)]
    layers += [*_rectified(384, 384, 3, groups=2), *_rectified(384, 256, 3, groups=2), _max_pool()]
    return [*layers, *_dense_classifier(256 * 6 * 6)]


def googlenet() -> Layers:
    layers = [*_rectified(3, 64, 7, 2), _max_pool(), _lrn()]
    layers += [*_rectified(64, 64), *_rectified(64, 192, 3), _lrn()]
    inputs = 192
    for stage in INCEPTION_STAGES:
        layers.append(_max_pool())
        for ones, before_threes, threes, before_fives, fives, pooled in stage:
            block = Branches(
                _rectified(inputs, ones),
                _rectified(inputs, before_threes) + _rectified(before_threes, threes, 3),
                _rectified(inputs, before_fives) + _rectified(before_fives, fives, 5),
                [_max_pool(3, 1, 1), *_rectified(inputs, pooled)],
            )
            layers.append(block)
            inputs = ones + threes + fives + pooled
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.4), nn.Linear(1024, 1000)]


def mobilenet() -> Layers:
    layers, inputs = [*_normalised(3, 32, 3, 2), nn.ReLU(True)], 32
    for outputs in (64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024):
        stride = 2 if 32 < inputs < outputs else 1
        layers += [*_normalised(inputs, inputs, 3, stride, inputs), nn.ReLU(True)]
        layers += [*_normalised(inputs, outputs), nn.ReLU(True)]
        inputs = outputs
    return [*layers, *_pooled_classifier(1024, 1000)]


def cifar10_fast() -> Layers:
    layers: Layers = [nn.Conv2d(3, 24, 2), nn.GELU()]
    layers[0].weight.requires_grad_(False)
    for inputs, outputs in ((24, 64), (64, 256), (256, 256)):
        first, second = _normalised(inputs, outputs, 3), _normalised(outputs, outputs, 3)
        for norm in (first[1], second[1]):  # These learn a bias, but no gain.
            del norm.weight
            norm.register_buffer("weight", torch.ones(outputs))
        layers += [first[0], nn.MaxPool2d(2), first[1], nn.GELU(), *second, nn.GELU()]
    return [*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False)]


def lstm() -> Layers:
    rows_as_steps = Function(lambda x: x[:, 0].transpose(0, 1).contiguous())
    last_output = Function(lambda result: result[0][-1])
    return [rows_as_steps, nn.LSTM(256, 256, 2), last_output, nn.Linear(256, 10)]


def model_for(name: str) -> nn.Module:
    return nn.Sequential(*globals()[name]()).to(memory_format=torch.channels_last)


def step(name: str, batch: Sequence[int], bf16: bool = False) -> Callable[[], None]:
    """Return a step of fused SGD on one batch of that shape."""
    model = model_for(name)
    images = torch.rand(*batch).to(memory_format=torch.channels_last)
    labels = torch.randint(10, batch[:1])
    is_maxout = name.startswith("paper")  # The paper has limits on norms in place of weight decay.
    decay = 0 if is_maxout else 1e-4
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=decay, fused=True)
    limited = [x.weight for x in model if is_maxout and isinstance(x, nn.Linear | nn.Conv2d)]

    def train() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            for weights in limited:
                weights.renorm_(2, 0, 1.9)

    return train
