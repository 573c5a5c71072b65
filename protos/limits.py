"""Refuses a prototxt that is past a limit, without the time that parsing it would take."""

import re
from itertools import islice

import numpy as np

from ..errors import CupressoError
from .outline import COMMENT, MAX_DEPTH, STRING

MAX_BYTES = 32 << 20
MAX_LAYERS = 50_000

_NOT_SYNTAX = re.compile(rf"{COMMENT}|{STRING}")
_LAYER = re.compile(r"layers?[\s:]*+[{<]")
_STEPS = bytes.maketrans(b"{<}>", b"\x01\x01\xff\xff")
_NOT_BRACES = bytes(set(range(256)) - set(b"{<}>"))
_CHUNK = 1 << 18


def check_limits(text: str, name: str) -> None:
    if len(text) > MAX_BYTES:
        raise CupressoError(f"{name}: the text is larger than the limit of {MAX_BYTES >> 20} MiB.")
    depth = layers = start = 0
    while start < len(text):  # Check whole lines in chunks, and stop at the first excess.
        stop = text.find("\n", start + _CHUNK) + 1 or len(text)
        syntax, start = text[start:stop], stop
        if any(mark in syntax for mark in "#\"'"):
            syntax = _NOT_SYNTAX.sub("", syntax)
        layers += len(list(islice(_LAYER.finditer(syntax), MAX_LAYERS + 1)))
        if layers > MAX_LAYERS:
            raise CupressoError(f"{name}: there are more layers than the limit of {MAX_LAYERS:,}.")
        steps = np.frombuffer(
            syntax.encode(errors="replace").translate(_STEPS, _NOT_BRACES), np.int8
        )
        depths = depth + np.cumsum(steps, dtype=np.int32)
        if depths.max(initial=0) > MAX_DEPTH:
            raise CupressoError(
                f"{name}: blocks are nested deeper than the limit of {MAX_DEPTH}. "
                "Are closing braces missing?"
            )
        depth += int(steps.sum(dtype=np.int32))
