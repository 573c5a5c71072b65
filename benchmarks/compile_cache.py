"""Keeps what `torch.compile` has compiled, which takes minutes for some nets, from run to run."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

from driver import Settings

from cupresso.protos import caffe_pb2 as pb

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def variables() -> dict[str, str]:
    """Return the environment variables of a process that uses the cache."""
    return {_VARIABLE: str(_folder())}


def marker(net: pb.NetParameter, shape: list[int], bf16: bool, settings: Settings) -> Path:
    """Return the file that exists once the cache has that net. Its data's source is no matter."""
    facts = version("torch"), settings.threads, settings.avx2, bf16, shape
    layers = [layer for layer in net.layer if layer.type != "Data"]
    text = "".join(map(str, (facts, *layers)))
    return _folder() / f"{hashlib.sha256(text.encode()).hexdigest()}.compiled"


def _folder() -> Path:
    return Path(os.environ.get(_VARIABLE) or Path.home() / ".cache" / "cupresso-inductor")
