import re
import shlex
import shutil
import subprocess
import sys

import pytest

from cupresso.backends.ir import expr, tensor
from cupresso.backends.ir.program import Program

from support.pages import Reader, blocks_of
from support.training import ROOT

PAGE = ROOT / "docs" / "adding-a-layer.md"


def files_that_list_every_layer(root):
    """A new layer can fail only these test files, its own and those of the schema."""
    pattern = re.compile(r"layer_types\b|layer_type_list|NEW_LAYER_CASES|catalogue\b")
    files = sorted(root.glob("tests/**/test_*.py"))
    return [str(x.relative_to(root)) for x in files if pattern.search(x.read_text("utf-8"))]


@pytest.mark.slow
def test_following_the_page_passes_the_checks(tmp_path):
    """Runs the Makefile's own targets in a copy of the tree, with this environment's packages."""
    root = tmp_path / "cupresso"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, root / name)
    (root / ".venv").symlink_to(sys.prefix)
    (tmp_path / "caffe").symlink_to(root / "pycaffe")
    files = files_that_list_every_layer(root)
    assert "tests/export/onnx/test_onnx.py" in files
    files += ["tests/protos/test_schema.py", "tests/layers/normalization/test_unit_length.py"]
    flags = f"-v -k 'UnitLength or not test_a_layer_converts' {' '.join(files)}"
    made = [".venv/installed", ".venv/installed-test", ".venv/installed-dev", "all"]
    make = ["make", *(f"--assume-old={x}" for x in made), "WORKERS=0", f"PYTEST_FLAGS={flags}"]
    make.append("MARKERS=quick")  # The make that runs this test exports other markers.

    reader = Reader(root, PYTHONPATH=str(tmp_path), MAKEFLAGS="")
    for block in blocks_of(PAGE):
        if block.language == "sh":
            reader.run(block.code.replace("make", shlex.join(make)))
        else:
            reader.follow(block)
    for test in ("a_layer_converts", "gradients_match_finite_differences", "back_ends_agree"):
        assert re.search(rf"test_{test}\[UnitLength.* PASSED", reader.output)
    assert "## UnitLength" in (root / "docs" / "layers.md").read_text("utf-8")


def test_the_functions_and_files_that_it_names_exist():
    page = PAGE.read_text("utf-8")
    tables = page[page.index("| In `backends/ir/expr.py`") : page.index("| Primitive")]
    functions = set(re.findall(r"`(\w+)`", tables)) - {"abs"}
    assert "where" in functions
    assert functions <= {*dir(expr), *dir(tensor)}
    assert set(re.findall(r"`ops\.(\w+)`", page)) <= set(dir(Program))
    files = set(re.findall(r"`(\w+\.py)`", page))
    assert files <= {path.name for path in (ROOT / "layers").rglob("*.py")}
