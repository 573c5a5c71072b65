import re
import sys

import numpy as np
import pytest

import caffe
from cupresso.backends.ir import expr, tensor
from cupresso.backends.ir.program import Program
from cupresso.layers.core import registry

from support.nets import input_layers, normal
from support.training import ROOT

PAGE = (ROOT / "docs" / "adding-a-layer.md").read_text(encoding="utf-8")
LAYER, TESTS, PYTHON_LAYER, PROTOTXT = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
*QUICK, ON_THE_EMULATOR = re.findall(r"def (test_\w+)", TESTS)


@pytest.mark.parametrize("name", [*QUICK, pytest.param(ON_THE_EMULATOR, marks=pytest.mark.slow)])
def test_the_layer_passes_its_tests(name, monkeypatch):
    monkeypatch.setitem(registry._classes, "UnitLength", None)  # so that it is gone afterwards
    exec(
        LAYER,
        {
            "__name__": "cupresso.layers.normalization.unit_length",
            "__package__": "cupresso.layers.normalization",
        },
    )
    scope = {}
    exec(TESTS, scope)
    scope[name]()


def test_the_python_layer_computes_softsign_and_its_slope(folder, monkeypatch):
    (folder / "softsign.py").write_text(PYTHON_LAYER)
    (folder / "net.prototxt").write_text(
        f"force_backward: true {input_layers({'x': (2, 3)})} {PROTOTXT}"
    )
    monkeypatch.syspath_prepend(folder)
    net, x = caffe.Net("net.prototxt", caffe.TEST), normal(2, 3).astype(float)
    del sys.modules["softsign"]

    def softsign(x):
        return x / (1 + abs(x))

    slope = (softsign(x + 1e-6) - softsign(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(net.forward(x=x)["y"], softsign(x), 1e-5)
    np.testing.assert_allclose(net.backward(y=np.ones((2, 3)))["x"], slope, 1e-5)


def test_the_functions_and_files_that_it_names_exist():
    tables = PAGE[PAGE.index("| In `backends/ir/expr.py`") : PAGE.index("| Primitive")]
    functions = set(re.findall(r"`(\w+)`", tables)) - {"abs"}
    assert "where" in functions
    assert functions <= {*dir(expr), *dir(tensor)}
    assert set(re.findall(r"`ops\.(\w+)`", PAGE)) <= set(dir(Program))
    files = set(re.findall(r"`(\w+\.py)`", PAGE)) - {"softsign.py"}
    assert files <= {path.name for path in (ROOT / "layers").rglob("*.py")}
