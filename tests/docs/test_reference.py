"""The reference names the whole public API, and its docstrings describe their arguments."""

import inspect
import pkgutil
import re

import pytest

import caffe
from cupresso import search

from support.training import ROOT

TEXT = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/reference/*.md")))
ENTRIES = {name: pkgutil.resolve_name(name) for name in re.findall(r"(?m)^::: (.*)", TEXT)}


@pytest.mark.parametrize("package", [caffe, search], ids=lambda package: package.__name__)
def test_every_public_function_and_class_is_in_the_reference(package):
    docstrings = " ".join(inspect.getdoc(entry) for entry in ENTRIES.values())
    for name in package.__all__:
        value = getattr(package, name)
        if callable(value) and value not in ENTRIES.values() and name != "dnn_Layer":
            assert re.search(rf"[`.]{name}`", TEXT + docstrings), name


@pytest.mark.parametrize("name", [name for name in ENTRIES if callable(ENTRIES[name])])
def test_a_list_of_arguments_is_complete(name):
    entry = ENTRIES[name]
    assert entry.__doc__
    methods = [x for x in vars(entry).values() if inspect.isfunction(x)]
    for function in [entry, *methods]:
        if listed := re.search(r"(?s)Args:\n(.*?)(\n\n|$)", inspect.getdoc(function) or ""):
            signed = function.__init__ if inspect.isclass(function) else function
            expected = set(inspect.signature(signed).parameters) - {"self"}
            assert set(re.findall(r"(?m)^    \**(\w+):", listed[1])) == expected, function
