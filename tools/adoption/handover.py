"""Puts our `caffe` package in the place of an adopted checkout's, while that is being imported.

An import gives whatever is in `sys.modules` when it ends. The rest of the checkout's __init__.py
still runs, and its relative imports find our modules first and then the checkout's own.
"""

import ast
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import cupresso

from ...errors import CupressoError
from ...protos.translation import use_checkout


def hand_over(added_file: str) -> None:
    """`added_file` is python/caffe/pycaffe/__init__.py, which `caffe adopt` wrote."""
    folder = Path(added_file).resolve().parents[1]
    if any((folder / f"_caffe{suffix}").exists() for suffix in EXTENSION_SUFFIXES):
        _load("caffe.pycaffe", folder / "pycaffe.py")  # The checkout has been built since.
        return
    theirs = sys.modules["caffe"]
    del sys.modules["caffe.pycaffe"]
    ours = _load("caffe", _our_folder() / "__init__.py")
    ours.__path__.append(str(folder))
    ours.__file__ = theirs.__file__  # Scripts look for the ImageNet mean beside it.
    vars(ours)["__getattr__"] = theirs.__getattribute__
    for module, name in missing_names(folder):
        setattr(sys.modules[module], name, _refusal(name))
    use_checkout(folder.parents[1])


def missing_names(folder: Path) -> list[tuple[str, str]]:
    """Return each module and name that the __init__.py in `folder` imports but we lack."""
    missing = []
    for node in ast.walk(ast.parse((folder / "__init__.py").read_bytes())):
        if not isinstance(node, ast.ImportFrom) or node.level != 1 or not node.module:
            continue
        if module := sys.modules.get(f"caffe.{node.module}"):
            names = [alias.name for alias in node.names if alias.name != "*"]
            missing += [(module.__name__, name) for name in names if not hasattr(module, name)]
    return missing


def _our_folder() -> Path:
    """It is pycaffe/ in a clone of Cupresso, and caffe/ in an installation."""
    package = Path(cupresso.__file__).parent
    return package / "pycaffe" if (package / "pycaffe").is_dir() else package.with_name("caffe")


def _load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _refusal(name: str) -> Callable[..., NoReturn]:
    """So a script fails only if it uses what the fork has added, and not at `import caffe`."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise CupressoError(f"caffe.{name} is this fork's own, and Cupresso does not have it.")

    return refuse
