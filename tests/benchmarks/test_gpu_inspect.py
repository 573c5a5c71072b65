"""`make gpu-inspect`: how it reads machine code, and the targets that need only a plan."""

import importlib

import pytest

from cupresso.backends.cuda.kernels import primitives
from cupresso.backends.ir.expr import maximum
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor

from support.training import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def inspect(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    return importlib.import_module("gpu_inspect")


def test_a_formula_is_told_from_the_rest_of_its_loop(inspect):
    ops = Program()
    ops.map(maximum(Tensor.dense((2**16, 64)) * Tensor.dense((64,)), 0))
    (launch,) = primitives.launches(ops.operations[0])
    loop = inspect.machine_code(launch.source, 80).main_loop
    own = [each.opcode.split(".")[0] for each in loop if each.is_formula]
    assert sorted(own) == sorted(["FMUL", "FSETP", "FSEL"] * 4)
    assert loop.load_widths() == "2 x 128"


@pytest.mark.parametrize(
    ("uses_tf32", "opcode", "count"), [(False, "FFMA", 1024), (True, "HMMA", 64)]
)
def test_the_main_loop_of_a_product_is_one_step(inspect, uses_tf32, opcode, count):
    ops = Program()
    ops.matmul(Tensor.dense((256, 64)), Tensor.dense((64, 128)))
    (product,) = primitives.lower(ops.operations[0], uses_tf32)
    loop = inspect.machine_code(primitives.launches(product)[0].source, 90).main_loop
    assert (loop.count_of(opcode), loop.count_of("BAR")) == (count, 1)
    assert loop.load_widths().endswith(" x 128 async")


def test_the_plans_meet_their_targets(inspect, tmp_path):
    small, large = (inspect.step_of("resnet50", tmp_path, batch) for batch in (16, 128))
    figures = inspect.plan_figures(small, large, inspect.step_of("lstm", tmp_path))
    assert [str(figure) for figure in figures if not figure.is_met] == []


@pytest.mark.parametrize(("value", "status"), [(5, 0), (5.1, 1)])
def test_a_missed_target_is_the_exit_status(inspect, monkeypatch, capsys, value, status):
    monkeypatch.setattr(inspect, "measure", lambda *_: [inspect.Figure("a count", value, 5)])
    monkeypatch.setattr("sys.argv", ["gpu_inspect.py"])
    monkeypatch.setattr("logging.disable", lambda level: None)
    with pytest.raises(SystemExit) as ending:
        inspect.main()
    assert (ending.value.code, "MISSED" in capsys.readouterr().out) == (status, status == 1)
