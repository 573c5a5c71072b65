"""Reads the lists of sizes that ECO's Caffe and other forks for video give a Pooling layer."""

import re
from collections.abc import Container

from .outline import layer_type, outline

_SHAPES = {"kernel_size": "kernel_shape", "stride": "stride_shape", "pad": "pad_shape"}
_LIST = re.compile(r"\b(kernel_size|stride|pad)\s*+:\s*+(?:\[|\d++[\s,;]++\1\b)")
# A size that is given twice stays an error, as in Caffe.
_AXES = 3


def respell_pooling_lists(text: str, own_types: Container[str]) -> str:
    """Write `stride: [1, 2, 2]` as `stride_shape`, and so on, keeping every line in place."""
    if not _LIST.search(text):
        return text
    pieces, done = [], 0
    for layer in outline(text).children:
        block = layer.find("pooling_param")
        if block is None or block.end is None or layer_type(layer) in own_types:
            continue
        given = {name: [x.value for x in block.children if x.name == name] for name in _SHAPES}
        for entry, stop in block.spans(len(text)):
            sizes = given.get(entry.name, [])
            if len(sizes) != _AXES or not all(map(str.isdigit, sizes)):
                continue
            pieces.append(text[done : entry.start])
            if entry is block.find(entry.name):
                pieces.append(f"{_SHAPES[entry.name]} {{ dim: [{', '.join(sizes)}] }} ")
            pieces.append("\n" * text.count("\n", entry.start, stop))
            done = stop
    return "".join([*pieces, text[done:]])
