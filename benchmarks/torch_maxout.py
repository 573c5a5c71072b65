"""PyTorch has no Maxout, and the ways to write one differ severalfold in speed. This tries them."""

import time
from collections.abc import Callable
from functools import reduce

import torch
from torch import nn

# Each takes (rows, pieces, rest) to (rows, rest), in any shape that holds those in order.
_WAYS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda x: x.max(1).values,
    lambda x: x.amax(1),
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


def fastest_maxout(x: torch.Tensor, pieces: int) -> Maxout:
    """For inputs with the shape, the layout and the device of `x`."""
    x.requires_grad_()

    def seconds(maxout: Maxout) -> float:
        dy, laps = torch.ones_like(maxout(x)), []
        for _ in range(5):
            start = time.perf_counter()
            torch.autograd.grad(maxout(x), x, dy)
            torch.get_device_module(x.device).synchronize()
            laps.append(time.perf_counter() - start)
        return min(laps)

    return min((Maxout(pieces, way) for way in _WAYS), key=seconds)
