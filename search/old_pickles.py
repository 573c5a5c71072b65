"""Finds the classes that a Model pickled by version 0.1.0 names at their former places."""

import sys
from types import ModuleType

from ..formats.models.blobs import StoredBlob
from ..formats.models.weights import StoredLayer
from .candidate.design import Design, TrainingConfig
from .candidate.weights import Weights
from .data.series import Layout
from .data.targets import LabelEncoder

_FORMER_NAMES: dict[str, dict[str, type]] = {
    "cupresso.formats.blobs": {"StoredBlob": StoredBlob},
    "cupresso.formats.weights": {"StoredLayer": StoredLayer},
    "cupresso.search.design": {"Design": Design, "Recipe": TrainingConfig},
    "cupresso.search.series": {"Layout": Layout},
    "cupresso.search.targets": {"Coding": LabelEncoder},
    "cupresso.search.weights": {"Weights": Weights},
}


def register_former_names() -> None:
    """A pickle names Model before these classes, so the package is imported in time."""
    for name, classes in _FORMER_NAMES.items():
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update(classes)
