"""Reads kernel, stride and pad, which Convolution and Pooling spell in the same several ways."""

from ..backends.expr import Shape
from ..protos.fields import given_fields
from .layer import Layer


def per_axis(layer: Layer, block: str, name: str, rank: int, default: int | None) -> Shape:
    """A size for each spatial axis, from one value, one for each axis, or `_h` and `_w`."""
    param = getattr(layer.spec, block)
    given = given_fields(param)
    stem = name.removesuffix("_size")
    pair = f"{stem}_h", f"{stem}_w"
    if any(half in given for half in pair):
        if name in given:
            raise layer.error(f"give either {name} or {pair[0]} and {pair[1]}, not both.", block)
        if rank != 2:
            raise layer.error(f"{pair[0]} and {pair[1]} need 2 spatial axes, not {rank}.", block)
        sizes = [getattr(param, half) for half in pair]
    elif name in given:
        sizes = [given[name]] if isinstance(given[name], int) else list(given[name])
    elif default is not None:
        sizes = [default]
    else:
        raise layer.error(f"set {name} in {block}.", block)
    if len(sizes) not in (1, rank):
        message = f"{name} is given {len(sizes)} times, but there are {rank} spatial axes."
        raise layer.error(message, block, name)
    if name != "pad" and 0 in sizes:
        raise layer.error(f"the {stem} must be at least 1 on each axis.", block, name)
    return tuple(sizes * rank if len(sizes) == 1 else sizes)
