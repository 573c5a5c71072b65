"""The scripts in examples/python, run as a user runs them, here and on real Caffe."""

import math
import os
import subprocess
import sys

import pytest

from support.peers import caffe_prefix
from support.training import ROOT


@pytest.fixture(
    params=[
        pytest.param("cupresso", marks=pytest.mark.slow),
        pytest.param("real", marks=pytest.mark.caffe),
    ]
)
def run(request, folder):
    """Gives a function that returns each printed "name: value" line of an example."""
    is_ours = request.param == "cupresso"
    python = sys.executable if is_ours else caffe_prefix() / "bin" / "python"

    def run_example(name):
        result = subprocess.run(
            [python, "-B", ROOT / "examples" / "python" / name],
            env=os.environ | {"TMPDIR": str(folder), "GLOG_logtostderr": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-3000:]
        assert not list(folder.iterdir())
        return dict(line.split(": ") for line in result.stdout.splitlines())

    return run_example


def test_fine_tuning_beats_training_from_scratch(run):
    printed = run("fine_tuning.py")
    tuned, scratch = (float(printed[f"accuracy {x}"]) for x in ("fine-tuned", "from scratch"))
    assert tuned > max(0.8, scratch + 0.02)


def test_surgery_keeps_the_scores_and_reads_the_row(run):
    printed = run("net_surgery.py")
    assert printed["the net reads"] == printed["the row shows"]
    assert float(printed["largest change in a score"]) < 1e-3


def test_training_through_the_python_layer_nears_the_least_loss(run):
    printed = {name: float(value) for name, value in run("python_layer.py").items()}
    entropy_of_targets = -0.91 * math.log(0.91) - 9 * 0.01 * math.log(0.01)
    assert printed["loss before"] == pytest.approx(math.log(10), abs=0.2)
    assert entropy_of_targets < printed["loss after"] < 0.8
    assert printed["accuracy"] > 0.94
