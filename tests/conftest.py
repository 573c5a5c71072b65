import logging
import os
from pathlib import Path

import pytest

from support.platforms import HAS_LEVELDB_WHEEL

# Before any back end starts, and inherited by child processes: the user's cache is left alone.
os.environ["CUPRESSO_CACHE_DIR"] = str(Path(__file__).resolve().parent.parent / ".cache" / "cpu")

if side := os.environ.get("CUPRESSO_TEST_GUARD"):
    from support.guards import install

    install(side, setattr)


def pytest_collection_modifyitems(items):
    for item in items:
        if not any(
            map(item.get_closest_marker, ("caffe", "external", "install", "opencv5", "slow"))
        ):
            item.add_marker("quick")


@pytest.fixture(autouse=not HAS_LEVELDB_WHEEL)
def skip_at_leveldb(monkeypatch):
    """Where LevelDB has no wheel, a test is skipped when it comes to need it."""
    importer = "cupresso.formats.databases.leveldb_store.import_optional"
    monkeypatch.setattr(importer, lambda module, *_: pytest.importorskip(module))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory, since paths in a prototxt start from there."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def messages(caplog):
    """A function that returns what has been logged since it was last called."""
    caplog.set_level(logging.INFO, "cupresso")

    def take():
        logged = caplog.messages
        caplog.clear()
        return logged

    return take
