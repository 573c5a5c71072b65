"""Finds a layer's class by the type that a prototxt gives it."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

from .layer import Layer

LayerT = TypeVar("LayerT", bound=type[Layer])

_classes: dict[str, type[Layer]] = {}


def register(name: str) -> Callable[[LayerT], LayerT]:
    def add(layer_class: LayerT) -> LayerT:
        _classes[name] = layer_class
        return layer_class

    return add


@cache
def layer_types() -> Mapping[str, type[Layer]]:
    """A file in this folder needs no other mention for its layers to be found."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f".{module.name}", __package__)
    return _classes
