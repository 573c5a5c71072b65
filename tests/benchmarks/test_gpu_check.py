"""`make gpu-check`, with the emulator for a card and PyTorch, if installed, on the CPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec

import pytest
from packaging.requirements import Requirement

from cupresso.backends.reference import ReferenceBackend

from support.gpu import emulated_environment
from support.training import ROOT, small_net, solver_text, write_noise

BENCHMARKS = ROOT / "benchmarks"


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
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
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
    monkeypatch.setattr(agreement, "CudaBackend", lambda uses_tf32: Card())
    monkeypatch.setattr(agreement, "CpuBackend", lambda threads: ReferenceBackend())
    agreement.compare(findings.update, "solver.prototxt", 3, False)
    assert findings["status"] == status


def test_each_stage_keeps_its_tiles_to_itself(module, folder, monkeypatch):
    (folder / "tuner.py").write_text(
        "from cupresso.backends import cache\n"
        "def run(note): note(found=bool(cache.read_entry('tile'))); cache.write_entry('tile', b'1')"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(folder / "users"))
    gpu_check = module("gpu_check")
    for name in ("first", "second"):
        findings = gpu_check.run_stage(gpu_check.Stage(name, "tuner:run", [], 60), folder)
        assert findings["found"] is False
    assert not (folder / "users").exists()


@pytest.mark.parametrize(
    ("loss", "tf32", "status"),
    [
        (2.0, False, "passed"),
        (2.002, False, "failed"),
        (2.002, True, "passed"),
        ("NaN", True, "failed"),
    ],
)
def test_a_first_loss_unlike_pytorchs_fails(loss, tf32, status, module):
    stages = {
        "resnet50 times": {"first_loss": loss, "milliseconds": {"whole step": 10}},
        "resnet50 in PyTorch": {
            "first_loss": 2.001,
            "milliseconds": {"eager, a": 9, "eager, b": 5},
        },
        "resnet50 in PyTorch, same precision": {"first_loss": 2, "milliseconds": {"eager, a": 20}},
    }
    findings = module("gpu_check").compare_with_pytorch("resnet50", stages, tf32)
    assert findings["status"] == status
    if status == "passed":
        assert findings["summary"] == "eager 0.50x, MISSES 1x; eager, same precision 2.00x"


def test_a_library_that_is_too_old_is_named(module, monkeypatch):
    machine = module("gpu_machine")
    monkeypatch.setattr(machine, "version", lambda name: "0.44" if name == "llvmlite" else "999")
    (reason,) = machine.unmet_requirements()
    assert re.fullmatch(r"llvmlite>=\S+ is needed, but 0\.44 is installed", reason)


def test_no_extra_forces_cuda_13_on_a_machine_with_cuda_12():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = {"cuda-bindings": "12.9", "cuda-toolkit": "12.9"}
    for extra in ("test", "cuda12"):
        for requirement in map(Requirement, project["optional-dependencies"][extra]):
            assert not re.fullmatch("nvidia-cuda-(nvrtc|runtime)|.*13x?", requirement.name)
            assert (
                requirement.name not in versions
                or versions[requirement.name] in requirement.specifier
            )


def dry_run(target, cuda):
    if shutil.which("make") is None:
        pytest.skip("make is not installed")
    command = ["make", "--dry-run", "--always-make", target, f"CUDA={cuda}"]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def test_pytorch_stays_out_of_an_environment_with_cuda_12():
    assert '".[bench,cuda13]"' in dry_run("bench", "cuda13")
    (install,) = (line for line in dry_run("bench", "cuda12").splitlines() if "[bench" in line)
    assert install.startswith(".venv/bench/") and "cuda12" not in install


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "status"), [("cv2", "passed"), ("typo", "failed")])
def test_only_a_missing_peer_excuses_a_file_of_tests(missing, status, module, folder, monkeypatch):
    (folder / "cv2.py").write_text(f"raise ModuleNotFoundError(\"No module named '{missing}'\")")
    monkeypatch.setenv("PYTHONPATH", emulated_environment()["PYTHONPATH"])
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    gpu_check = module("gpu_check")
    stage = gpu_check.Stage("it", "gpu_tests:run", ["layer", "test_relu.py"], 300)
    findings = gpu_check.run_stage(stage, folder)
    assert findings["status"] == status
    files = findings["left_out" if status == "passed" else "failures"]
    assert "tests/layers/test_forks.py" in files
    assert next(iter(files)) in findings["summary"]


@pytest.mark.slow
def test_every_stage_passes_on_the_emulator(folder):
    options = "--batch 2 --steps 3 --timed-steps 1 --rounds 1 --torch-device cpu --jobs 2 --slack 9"
    result = check(
        "results.json",
        *options.split(),
        *("--recipes", "lenet", "cifar10_quick"),
        "--tests=test_plan.py or test_relu.py or test_update_rules.py or test_tf32",
        environment=emulated_environment(checked=False),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    stages = json.loads((folder / "results.json").read_text())["stages"]
    assert "Emulated GPU" in stages["machine"]["card"]
    for suite in ("conformance", "kernel", "layer", "engine"):
        tests = stages[f"{suite} tests"]
        assert tests["counts"] == {"passed": tests["selected"]}
    for name in ("lenet", "cifar10_quick"):
        beside, ours, theirs = (
            stages[f"{name} {x}"] for x in ("beside cpu", "times", "in PyTorch")
        )
        assert 0 < beside["errors"]["gradients_at_worst"] < 1e-2
        assert stages[f"{name} beside cpu, TF32"]["errors"]["gradients_at_worst"] > 1e-4
        assert ours["first_loss"] == beside["losses"][0]["gpu"]
        assert ours["milliseconds"]["whole step"] > 0
        assert ours["slowest"][0]["microseconds"] > ours["slowest"][-1]["microseconds"]
        if find_spec("torch"):
            assert theirs["first_loss"] == pytest.approx(ours["first_loss"], rel=1e-5)
            ratio = min(theirs["milliseconds"].values()) / ours["milliseconds"]["whole step"]
            assert stages[f"{name} over PyTorch"]["ratios"]["eager"] == ratio
            assert theirs["convolves_in_tf32"]
            assert not stages[f"{name} in PyTorch, same precision"]["convolves_in_tf32"]
        else:
            assert theirs["status"] == "skipped"
