"""The classes that a Model pickled by version 0.1.0 names can still be found."""

import pickle

import pytest

from cupresso import search  # noqa: F401


@pytest.mark.parametrize(
    ("module", "name", "present_name"),
    [
        ("formats.blobs", "StoredBlob", "StoredBlob"),
        ("formats.weights", "StoredLayer", "StoredLayer"),
        ("search.design", "Design", "Design"),
        ("search.design", "Recipe", "TrainingConfig"),
        ("search.model", "History", "History"),
        ("search.model", "Model", "Model"),
        ("search.models.cnn", "CNN", "CNN"),
        ("search.series", "Layout", "Layout"),
        ("search.targets", "Coding", "LabelEncoder"),
        ("search.task", "Task", "Task"),
        ("search.weights", "Weights", "Weights"),
    ],
)
def test_a_class_is_unpickled_by_its_former_name(module, name, present_name):
    assert pickle.loads(f"ccupresso.{module}\n{name}\n.".encode()).__name__ == present_name
