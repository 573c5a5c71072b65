"""`make gpu-check`, with the emulator for a card and PyTorch, if installed, on the CPU."""

import importlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from cupresso.backends.reference import ReferenceBackend

from support.gpu import emulated_environment
from support.training import ROOT, small_net, solver_text, write_noise

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def check(*arguments, environment):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_with_no_gpu_it_fails_and_says_why(folder):
    result = check(environment=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OUT": str(folder)})
    report = json.loads((folder / "gpu-check.json").read_text())
    assert (result.returncode, report["status"], [*report["stages"]]) == (1, "failed", ["machine"])
    reason = report["stages"]["machine"]["summary"]
    assert "CuPy" in reason or "driver" in reason
    assert reason in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("ending", "limit", "summary"),
    [
        ("os._exit(3)", 60, "crashed with exit status 3"),
        pytest.param("time.sleep(60)", 5, "stopped at its limit", marks=pytest.mark.slow),
    ],
)
def test_a_stage_that_dies_keeps_what_it_learnt(
    ending, limit, summary, module, folder, monkeypatch
):
    script = f"import os, time\ndef run(note): note(half=1); print('oh', flush=True); {ending}"
    (folder / "doomed.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    gpu_check = module("gpu_check")
    findings = gpu_check.run_stage(gpu_check.Stage("it", "doomed:run", [], limit), folder)
    assert (findings["status"], findings["half"], findings["output"]) == ("failed", 1, ["oh"])
    assert findings["summary"].startswith(summary)


@pytest.mark.parametrize(
    ("factor", "status"), [(1, "passed"), (1.001, "failed"), ("nan", "failed")]
)
def test_a_card_that_gives_other_numbers_fails(factor, status, module, folder, monkeypatch):
    class Card(ReferenceBackend):
        def read(self, tensor, out=None):
            array = super().read(tensor, out)
            return array * float(factor) if tensor.rank == 4 else array

    write_noise("db")
    (folder / "net.prototxt").write_text(small_net())
    (folder / "solver.prototxt").write_text(solver_text())
    agreement, findings = module("gpu_agreement"), {}
    monkeypatch.setattr(agreement, "CudaBackend", Card)
    monkeypatch.setattr(agreement, "CpuBackend", lambda threads: ReferenceBackend())
    agreement.compare(findings.update, "solver.prototxt", 3)
    assert findings["status"] == status


@pytest.mark.slow
def test_every_stage_passes_on_the_emulator(folder):
    options = "--batch 2 --steps 3 --timed-steps 1 --rounds 1 --torch-device cpu --jobs 2 --slack 9"
    result = check(
        "results.json",
        *options.split(),
        *("--recipes", "lenet", "cifar10_quick"),
        "--tests=test_plan.py or test_relu.py or test_update_rules.py",
        environment=emulated_environment(checked=False),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    stages = json.loads((folder / "results.json").read_text())["stages"]
    assert "Emulated GPU" in stages["machine"]["card"]
    for suite in ("conformance", "layer", "engine"):
        tests = stages[f"{suite} tests"]
        assert tests["counts"] == {"passed": tests["selected"]}
    for name in ("lenet", "cifar10_quick"):
        beside, ours, theirs = (
            stages[f"{name} {x}"] for x in ("beside cpu", "times", "in PyTorch")
        )
        assert 0 < beside["errors"]["gradients_at_worst"] < 1e-2
        assert ours["first_loss"] == beside["losses"][0]["gpu"]
        assert ours["milliseconds"]["whole step"] > 0
        assert ours["slowest"][0]["microseconds"] > ours["slowest"][-1]["microseconds"]
        if find_spec("torch"):
            assert theirs["first_loss"] == pytest.approx(ours["first_loss"], rel=1e-5)
            ratio = min(theirs["milliseconds"].values()) / ours["milliseconds"]["whole step"]
            assert stages[f"{name} over PyTorch"]["ratios"] == {"eager": ratio}
        else:
            assert theirs["status"] == "skipped"
