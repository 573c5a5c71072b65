"""Writes layers.md, beside this file, from the registry and the schema: `make docs`."""

import inspect
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from cupresso.layers.core.fillers import KINDS
from cupresso.layers.core.layer import Count, Layer
from cupresso.layers.core.registry import layer_types
from cupresso.protos import caffe_pb2 as pb

PAGE = Path(__file__).with_name("layers.md")

_INTRODUCTION = """\
# Layers

<!-- `make docs` generates this page from the layers' docstrings and caffe.proto. -->

This page lists every layer type, including those of forks. Each runs on all back ends. A layer's
inputs are called bottoms, and its outputs tops. Shapes are in Caffe's order: batch (N), channels
(C), then height (H) and width (W). T counts the steps of a sequence.

A repeated option may be given several times. A blank default means that the option has none, so it
is either required or has no effect until it is set.

See also: [options of every layer](#options-of-every-layer), [fillers](#fillers),
[adding a layer](adding-a-layer.md)."""

_FILLERS = {
    "constant": "`value` everywhere. This is the default, so weights with no filler start at 0.",
    "uniform": "Uniform between `min` and `max`.",
    "gaussian": "Normal. With `sparse`, each value is kept with probability sparse / shape[0].",
    "positive_unitball": "Uniform, then scaled so that each slice along axis 0 sums to 1.",
    "xavier": "Uniform within ±sqrt(3 / n).",
    "msra": "Normal, with a standard deviation of sqrt(2 / n).",
    "dirac": "Filter i copies input channel i, and any further filters are as for xavier.",
    "whitening": "Filters that [whiten](training.md#whitening) a convolution's input.",
    "orthogonal": "A random matrix of shape[0] rows, whose rows or else columns are orthonormal.",
    "bilinear": "Square kernels with which a Deconvolution interpolates bilinearly.",
}
_FAN = (
    "For `xavier` and `msra`, n is the blob's size over shape[0] (`FAN_IN`), its size over shape[1]"
    "\n(`FAN_OUT`), or the mean of the two (`AVERAGE`)."
)
_LINKS = {
    "FillerParameter": "[filler](#fillers)",
    "ParamSpec": "[ParamSpec](#paramspec)",
    "NetStateRule": "[NetStateRule](#netstaterule)",
    "BlobShape": "`{ dim: ... }`",
}


def catalogue() -> str:
    layers = sorted(layer_types().items(), key=lambda item: item[0].lower())
    # A link finds its heading without regard to case, so Lstm needs another than LSTM.
    twins = {name for (before, _), (name, _) in pairwise(layers) if before.lower() == name.lower()}
    titles = {name: f"{name} layer" if name in twins else name for name, _ in layers}
    index = [
        (
            f"[{name}](#{titles[name].lower().replace(' ', '-')})",
            _count(kind.bottom_count),
            _count(kind.top_count),
            _gist(kind),
        )
        for name, kind in layers
    ]
    parts = [_INTRODUCTION, _table(("Layer", "Bottoms", "Tops", "What it does"), index)]
    for name, kind in layers:
        parts += _entry(titles[name], kind)
    return "\n\n".join([*parts, *_common_options(), *_fillers()]) + "\n"


def _entry(title: str, kind: type[Layer]) -> list[str]:
    ports = f"Bottoms: {_count(kind.bottom_count)}. Tops: {_count(kind.top_count)}."
    if kind.is_loss:
        ports += " The first top has a `loss_weight` of 1."
    blocks: Any = pb.LayerParameter.DESCRIPTOR.fields_by_name
    tables = [_options(f"In `{x}`", blocks[x].message_type.fields) for x in kind.settings]
    return [f"## {title}", _description(kind), ports, *tables]


def _common_options() -> list[str]:
    fields = pb.LayerParameter.DESCRIPTOR.fields
    return [
        "## Options of every layer",
        _options("In `layer`", [field for field in fields if not field.name.endswith("_param")]),
        "### ParamSpec",
        "One for each parameter, in order. Parameters with the same `name` are shared.",
        _options("In `param`", pb.ParamSpec.DESCRIPTOR.fields),
        "### NetStateRule",
        "A rule matches if all of its conditions hold. Of several rules, one match is enough.",
        _options("In `include` or `exclude`", pb.NetStateRule.DESCRIPTOR.fields),
    ]


def _fillers() -> list[str]:
    rows = [
        (f"`{name}`", _FILLERS[name], ", ".join(f"`{option}`" for option in kind.settings))
        for name, kind in KINDS.items()
    ]
    options = _options("In a filler", pb.FillerParameter.DESCRIPTOR.fields)
    return ["## Fillers", _table(("Type", "Initial values", "Settings"), rows), _FAN, options]


def _description(kind: type[Layer]) -> str:
    """Return the layer's docstring, with Markdown's special characters escaped."""
    if not kind.__doc__:
        raise ValueError(f"{kind.__name__} needs a docstring, which is its catalogue entry")
    text = inspect.cleandoc(kind.__doc__)
    return re.sub(r"(`[^`]*`)|[*<|]", lambda found: found[1] or f"\\{found[0]}", text)


def _gist(kind: type[Layer]) -> str:
    paragraph = " ".join(_description(kind).split("\n\n")[0].split())
    return re.split(r"(?<=[^.]\.) (?=[A-Z`])", paragraph)[0]


def _count(count: Count) -> str:
    return {"0": "none", "at least 0": "any number"}.get(str(count), str(count))


def _options(heading: str, fields: Iterable[Any]) -> str:
    rows = [(f"`{field.name}`", _type(field), _default(field)) for field in fields]
    return _table((heading, "Type", "Default"), rows)


def _type(field: Any) -> str:
    if field.enum_type:
        name = ", ".join(f"`{value.name}`" for value in field.enum_type.values)
    elif field.message_type:
        name = _LINKS.get(field.message_type.name, field.message_type.name)
    else:
        scalars = ("float", "bool", "string", "int32", "uint32")
        name = {getattr(field, f"TYPE_{x.upper()}"): x for x in scalars}[field.type]
    # Of all values of a field, only that of a repeated one is a list, in any version of protobuf.
    return f"repeated {name}" if isinstance(field.default_value, list) else name


def _default(field: Any) -> str:
    if not field.has_default_value:
        return ""
    value = field.default_value
    if field.enum_type:
        return f"`{field.enum_type.values_by_number[value].name}`"
    if isinstance(value, bool):
        return str(value).lower()
    return f'"{value}"' if isinstance(value, str) else f"{value:g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    PAGE.write_text(catalogue(), encoding="utf-8")
