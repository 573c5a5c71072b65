"""The flags of every command that reads a net: its dialect, and the user's own layers."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from ..errors import CupressoError
from ..files import read_head
from ..layers.common.python import import_if_found
from ..protos.translation import set_dialect
from .flags import Flags, flag


@dataclass(frozen=True, kw_only=True)
class ReadingFlags(Flags):
    dialect: str = flag("", "The fork of Caffe whose meanings the net's layers have.")
    layers: str = flag("", "Modules or .py files that call register_layer, separated by commas.")

    def obey(self) -> None:
        if self.dialect:
            set_dialect(*_listed(self.dialect))
        for name in _listed(self.layers):
            if name.endswith(".py"):
                _import_file(Path(name))
            else:
                _import_module(name)


def _listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _import_file(path: Path) -> None:
    """As in a script, the modules beside the file can be imported."""
    read_head(path, 0)  # raises the usual error for a missing file
    sys.path.append(str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)


def _import_module(name: str) -> None:
    if name.startswith(".") or import_if_found(name) is None:
        raise CupressoError(
            f'--layers: there is no module "{name}". Give the path of its .py file, '
            "or add its folder to PYTHONPATH."
        )
