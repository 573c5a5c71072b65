"""Finds a layer's class by the type that a prototxt gives it."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar

from ... import layers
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
    """Import every module under `layers/`, and return the classes that they register."""
    for module in pkgutil.walk_packages(layers.__path__, f"{layers.__name__}."):
        importlib.import_module(module.name)
    return _classes
