"""Runs each page's blocks of `python` and `sh`, in order, with LeNet cut down to a few steps."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cupresso.formats.datasets.sample import mnist_sample
from cupresso.formats.images import encode_image

from support import comparisons
from support.training import ROOT

PAGES = {
    path.name: path.read_text("utf-8") for path in [*ROOT.glob("docs/*.md"), ROOT / "README.md"]
}
BLOCKS = {name: re.findall(r"(?s)```(python|sh)\n(.*?)```", text) for name, text in PAGES.items()}
del BLOCKS["adding-a-layer.md"], BLOCKS["search.md"]  # which have tests of their own


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(name for name in BLOCKS if BLOCKS[name]))
def test_the_examples_run(name, folder):
    solver = Path(comparisons.write_lenet())
    text = solver.read_text().replace("max_iter: 10000", "max_iter: 20")
    solver.write_text(text.replace("test_iter: 100", "test_iter: 1"))
    shutil.copy(ROOT / "examples/mnist/lenet.prototxt", "examples/mnist")
    Path("digit.png").write_bytes(encode_image(mnist_sample()[0][0], "png"))
    setup = (
        f"caffe train --solver={solver} && cp {solver.parent}/lenet_iter_{{20,10000}}.caffemodel"
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for kind, code in [("sh", setup), *BLOCKS[name]]:
        command = ["bash", "-ec", code] if kind == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(
            command, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert result.returncode == 0, code + result.stderr


@pytest.mark.parametrize("name", PAGES)
def test_each_link_finds_its_file_and_heading(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name]):
        path = ROOT / ("" if name == "README.md" else "docs") / (target or name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}
