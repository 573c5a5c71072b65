"""The ways to write Maxout or LRN in PyTorch differ severalfold in speed. This tries them.

The first way of each list is the one for `torch.compile`. A choice by timing could differ from run
to run, and would then miss its cache.
"""

import time
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import nn

from cupresso.protos import caffe_pb2 as pb

# Each takes (rows, pieces, rest) to (rows, rest), in any shape that holds those in order.
_WAYS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda x: x.amax(1),
    lambda x: x.max(1).values,
    lambda x: reduce(torch.maximum, x.unbind(1)),
    lambda x: nn.functional.max_pool2d(x[:, None], (x.shape[1], 1)),
    lambda x: nn.functional.max_pool2d(x[None], (x.shape[1], 1)),
    lambda x: nn.functional.max_pool2d(x[:, None].permute(0, 3, 2, 1), (x.shape[1], 1)).permute(
        0, 3, 2, 1
    ),
]


class Maxout(nn.Module):
    def __init__(self, pieces: int, way: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._pieces, self._way = pieces, way

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_contiguous():
            y = self._way(x.view(-1, self._pieces, x[0, 0].numel()))
            return y.reshape(len(x), -1, *x.shape[2:])
        y = self._way(x.movedim(1, -1).view(-1, self._pieces, 1))
        return y.reshape(len(x), *x.shape[2:], -1).movedim(-1, 1)


class _Lrn(nn.Module):
    def __init__(self, param: pb.LRNParameter, mean: Callable[[torch.Tensor], torch.Tensor]):
        super().__init__()
        self._alpha, self._beta, self._k, self._mean = param.alpha, param.beta, param.k, mean

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        energy = self._mean(x * x).mul_(self._alpha).add_(self._k)
        return x * energy.log().mul_(-self._beta).exp_()  # quicker than pow


def maxouts(pieces: int) -> list[nn.Module]:
    return [Maxout(pieces, way) for way in _WAYS]


def lrns(x: torch.Tensor, param: pb.LRNParameter) -> list[nn.Module]:
    size, channels, functional = param.local_size, x.shape[1], nn.functional
    if param.norm_region == param.WITHIN_CHANNEL:
        box = torch.full((channels, 1, size, size), 1 / size**2, device=x.device)
        return [
            _Lrn(param, lambda y: functional.conv2d(y, box, padding=size // 2, groups=channels)),
            _Lrn(param, lambda y: functional.avg_pool2d(y, size, 1, size // 2)),
        ]
    band = torch.full((channels, channels), 1 / size, device=x.device)
    band = band.triu(-(size // 2)).tril(size // 2)[:, :, None, None]
    built_in = nn.LocalResponseNorm(size, param.alpha, param.beta, param.k)
    return [_Lrn(param, lambda y: functional.conv2d(y, band)), built_in]


def fastest(ways: Sequence[nn.Module], x: torch.Tensor) -> nn.Module:
    """Return the fastest way for inputs with the shape, layout and device of `x`."""
    x.requires_grad_()

    def seconds(way: nn.Module) -> float:
        dy, laps = torch.ones_like(way(x)), []
        while len(laps) < 5 and sum(laps) < 0.2:
            start = time.perf_counter()
            torch.autograd.grad(way(x), x, dy)
            torch.get_device_module(x.device).synchronize()
            laps.append(time.perf_counter() - start)
        return min(laps)

    return min(ways, key=seconds)
