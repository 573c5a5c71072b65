"""examples/crnn, on fewer strips and for fewer iterations."""

import runpy
import sys
from itertools import combinations
from pathlib import Path

import pytest

import caffe

from support.training import ROOT, assert_identical, weights_in

EXAMPLE = ROOT / "examples" / "crnn"


def test_no_digit_is_in_two_sets():
    digits = runpy.run_path(str(EXAMPLE / "make_strips.py"))["DIGITS"]
    assert len(digits) == 3
    assert not any(set(a) & set(b) for a, b in combinations(digits.values(), 2))


@pytest.mark.slow
def test_it_learns_to_read_and_resumes_exactly(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make_strips.py", "--strips=3000"])
    runpy.run_path(str(EXAMPLE / "make_strips.py"), run_name="__main__")
    Path("examples/crnn/crnn.prototxt").write_text((EXAMPLE / "crnn.prototxt").read_text())

    whole = caffe.get_solver(str(EXAMPLE / "solver.prototxt"))
    whole.step(420)
    whole.snapshot()
    whole.step(30)
    whole.net.save("whole.caffemodel")
    resumed = caffe.get_solver(str(EXAMPLE / "solver.prototxt"))
    resumed.restore("examples/crnn/crnn_iter_420.solverstate")
    resumed.step(30)
    resumed.net.save("resumed.caffemodel")
    assert_identical(weights_in("resumed.caffemodel"), weights_in("whole.caffemodel"))

    net = caffe.Net("examples/crnn/crnn.prototxt", "whole.caffemodel", caffe.TEST)
    assert net.forward()["accuracy"][0, 1].item() > 0.6
