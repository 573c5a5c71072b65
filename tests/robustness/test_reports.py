"""The cases that Caffe's users have reported. Each kind has a test of our own elsewhere too."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.peers import external_data

pytestmark = pytest.mark.external

# The case, its script's argument, and what it must print.
CASES = [
    ("backward-all-zero", "", "force_backward"),
    ("blob-over-int-max", "", 'layer "data": a blob of shape (50000, 3, 128, 128)'),
    ("depthwise", "Convolution", "(2, 1, 3, 3) [9. 9.]"),
    ("depthwise", "ConvolutionDepthwise", "(2, 1, 3, 3) [9. 9.]"),
    ("depthwise", "DepthwiseConvolution", "(2, 1, 3, 3) [9. 9.]"),
    ("errors-abort-python", "", '"a" has (1, 2) and "b" has (1, 3).\nalive'),
    ("gbk-comment-windows-path", "gbk", "gbk ['data']"),
    ("gbk-comment-windows-path", "path", 'path.prototxt:1: layer "d": a backslash'),
    ("inplace-breaks-gradient", "", "{0}\nanalytic {0}".format("[-0.026 -0.084  0.172 -0.062]")),
    ("label-out-of-range", "", 'layer "loss": label 7 is out of range for 3 classes'),
    ("maxout", "slice", "[3. 5.]"),
    ("maxout", "num_output", "[5. 3.]"),
    ("maxout", "chgroup_sz", "[5. 3.]"),
    ("mean-shape", "", "[-5.]"),
    ("nvcaffe-batchnorm", "", "5\n"),
    ("outputs-are-views", "", "[[6. 6.]] [[3.0, 3.0], [6.0, 6.0]]"),
    ("pool-floor", "default", "(1, 1, 3, 3)"),
    ("pool-floor", "ceil_mode", "(1, 1, 2, 2)"),
    ("pool-floor", "round_mode", "(1, 1, 2, 2)"),
    ("resume-loses-data-position", "", "uninterrupted 2.0 resumed 2.0"),
    ("snapshot-dir-missing", "", "Optimization Done."),
    ("ssd-permute", "", "(1, 1, 3, 2) [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]"),
    ("utf8-bom", "", "(1, 2)"),
    ("weights-not-a-model", "html", "it is an HTML page"),
    ("weights-not-a-model", "lfs", "it is a Git LFS pointer"),
    ("weights-not-a-model", "empty", "it is empty"),
    ("weights-silently-ignored", "", "these weights match no layer"),
]


@pytest.mark.parametrize(("case", "argument", "expected"), CASES)
def test_a_reported_case_has_its_right_result(case, argument, expected, folder, monkeypatch):
    for path in (external_data() / "reports" / case).iterdir():
        shutil.copyfile(path, path.name)
    command = [Path(sys.executable).with_name("caffe"), "train", "--solver=solver.prototxt"]
    if Path("repro.py").exists():
        monkeypatch.setenv("GLOG_minloglevel", "1")
        command = [sys.executable, "repro.py", argument]
    result = subprocess.run(command, capture_output=True, text=True)
    assert expected in result.stdout or (expected in result.stderr and len(expected) > 9)
    assert result.returncode in (0, 1)
