"""Finds a layer's class by the type that a prototxt gives it."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TypeVar

from ... import layers
from .layer import Layer

LayerT = TypeVar("LayerT", bound=type[Layer])

_SELDOM_DEPLOYED = ("data", "forks", "loss", "recurrent")

_classes: dict[str, type[Layer]] = {}


def register(name: str) -> Callable[[LayerT], LayerT]:
    def add(layer_class: LayerT) -> LayerT:
        _classes[name] = layer_class
        return layer_class

    return add


class _Registry(Mapping[str, type[Layer]]):
    """Looking a type up imports only as many folders as it takes, which keeps start-up short."""

    def __getitem__(self, name: str) -> type[Layer]:
        for folder in _folders():
            if name in _classes:
                break
            _import_folder(folder)
        return _classes[name]

    def __iter__(self) -> Iterator[str]:
        for folder in _folders():
            _import_folder(folder)
        return iter(_classes)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def layer_types() -> Mapping[str, type[Layer]]:
    """Return the classes that the modules anywhere under `layers/` register."""
    return _Registry()


@cache
def _folders() -> list[str]:
    names = [module.name for module in pkgutil.iter_modules(layers.__path__)]
    return sorted(names, key=lambda name: name in _SELDOM_DEPLOYED)


@cache
def _import_folder(name: str) -> None:
    folder = importlib.import_module(f"{layers.__name__}.{name}")
    for module in pkgutil.walk_packages(getattr(folder, "__path__", []), f"{folder.__name__}."):
        importlib.import_module(module.name)
