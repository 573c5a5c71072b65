"""Follows each tutorial to the letter, and checks that its model has learnt its task."""

import os
import re
import shutil

import pytest

from support.pages import Reader, blocks_of
from support.peers import opencv5_folder
from support.platforms import posix_only
from support.training import ROOT


def follow(name, folder, **variables):
    reader = Reader(folder, **variables)
    for block in blocks_of(ROOT / "docs" / "tutorials" / name):
        reader.follow(block)
    return reader.output


def last_accuracy(output):
    return float(re.findall(r"accuracy = ([\d.]+)", output)[-1])


@pytest.mark.slow
def test_from_images_to_a_prediction(tmp_path):
    assert last_accuracy(follow("images.md", tmp_path)) > 0.9


@pytest.mark.opencv5
def test_from_an_old_project_to_a_running_one(tmp_path):
    leftovers = shutil.ignore_patterns("build", "*_lmdb", "*_iter_*", "*-ubyte")
    for name in ("examples/old_project", "data/mnist"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=leftovers)
    path = os.pathsep.join(filter(None, [str(opencv5_folder()), os.environ.get("PYTHONPATH")]))
    output = follow("old-project.md", tmp_path, PYTHONPATH=path)
    assert re.findall(r"The digit is (\d)", output) == ["7"] * 3


@pytest.mark.slow
def test_from_a_recording_to_a_deployed_model(tmp_path):
    assert last_accuracy(follow("sensor.md", tmp_path)) > 0.9


@posix_only("bash")
def test_a_reader_notices_what_a_page_gets_wrong(tmp_path):
    page, reader = tmp_path / "page.md", Reader(tmp_path)
    page.write_text(
        "Run:\n\n```sh\necho loss 0.25 here\n```\n\n```text\nloss 3 ...e\n```\n\n"
        "```text\naccuracy 3\n```\n\nThis fails:\n\n```sh\ntrue\n```\n\n"
        "Run:\n\n```sh\nfalse\ntrue\n```\n\nLook:\n\n```python\npass\n```\n"
    )
    command, output, *mistakes = blocks_of(page)
    reader.follow(command)
    reader.follow(output)
    assert len(mistakes) == 4
    for block in mistakes:
        with pytest.raises(AssertionError):
            reader.follow(block)
