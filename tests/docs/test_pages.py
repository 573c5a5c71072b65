"""Runs each page's blocks of `python` and `sh`, in order, with LeNet cut down to a few steps."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from cupresso.formats.datasets.sample import mnist_sample
from cupresso.formats.images import encode_image

from support import comparisons
from support.pages import Reader, blocks_of
from support.training import ROOT

PAGES = sorted(
    x.relative_to(ROOT).as_posix() for x in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
TESTED_APART = ("docs/adding-a-layer.md", "docs/search.md", "docs/tutorials/")
EXAMPLES = {
    name: [block for block in blocks_of(ROOT / name) if block.language in ("python", "sh")]
    for name in PAGES
    if not name.startswith(TESTED_APART)
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name]])
def test_the_examples_run(name, folder):
    solver = Path(comparisons.write_lenet())
    text = solver.read_text().replace("max_iter: 10000", "max_iter: 20")
    solver.write_text(text.replace("test_iter: 100", "test_iter: 1"))
    shutil.copy(ROOT / "examples/mnist/lenet.prototxt", "examples/mnist")
    Path("digit.png").write_bytes(encode_image(mnist_sample()[0][0], "png"))
    reader = Reader(folder)
    reader.run(f"caffe train --solver={solver}")
    reader.run(f"cp {solver.parent}/lenet_iter_{{20,10000}}.caffemodel")
    for block in EXAMPLES[name]:
        reader.run(
            block.code if block.language == "sh" else shlex.join(["python", "-c", block.code])
        )


@pytest.mark.parametrize("name", PAGES)
def test_each_link_finds_its_file_and_heading(name):
    page = ROOT / name
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}
