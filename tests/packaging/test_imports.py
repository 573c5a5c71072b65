"""Imports point only up the list of folders in docs/architecture.md."""

import ast
import re
from importlib.util import resolve_name

import pytest

from support.training import ROOT

FOLDERS = re.findall(r"(?m)^\| `(\w+)/` \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"))


def imported_by(path):
    package = ".".join(["cupresso", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_none_below_it(folder):
    assert len(FOLDERS) == 9
    later = [f"cupresso.{name}." for name in FOLDERS[FOLDERS.index(folder) + 1 :]]
    later += ["caffe."] * ("cupresso.pycaffe." in later)
    paths = [path for path in (ROOT / folder).rglob("*.py") if not path.is_symlink()]
    found = [(x.name, name) for x in paths for name in imported_by(x)]
    assert found
    assert [pair for pair in found if f"{pair[1]}.".startswith(tuple(later))] == []
