import importlib

import pytest

from support.training import ROOT


@pytest.fixture
def module(monkeypatch):
    """A function that imports a module of the benchmarks, which are scripts and no package."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module
