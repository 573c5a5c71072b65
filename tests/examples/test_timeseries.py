import re
import subprocess
import sys

import pytest

from support.training import ROOT

pytestmark = pytest.mark.slow


def accuracy_of(*command):
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"test accuracy = (\S+)", output)[1])


def test_the_script_in_mcflys_style_does_far_better_than_chance():
    assert accuracy_of(sys.executable, ROOT / "examples/timeseries/like_mcfly.py") > 0.4


def test_the_command_does_far_better_than_chance_on_the_embedded_set(tmp_path):
    data = ROOT / "data/timeseries/PickupGestureWiimoteZ"
    flags = f"--train={data}_TRAIN.ts", f"--test={data}_TEST.ts", f"--output={tmp_path}"
    flags += "--trials=1", "--families=LITE", "--ensemble=1"
    assert accuracy_of(ROOT / ".venv/bin/caffe", "search", *flags) > 0.4


def test_the_example_in_the_docs_runs(folder, capsys):
    page = (ROOT / "docs/search.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert capsys.readouterr().out.endswith("['slow' 'fast']\n")
