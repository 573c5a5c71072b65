"""Every command replaces its own earlier output, and no other file."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cupresso.formats.databases.database import write_database
from cupresso.formats.databases.datum import encode_datum
from cupresso.tools import (
    caffe,
    compute_image_mean,
    draw_net,
    parse_log,
    upgrade_net_proto_binary,
    upgrade_net_proto_text,
    upgrade_solver_proto_text,
)

from support.commands import run_main
from support.old_nets import old_weights

NET = """input: "x" input_shape { dim: [1, %d] }
layer { name: "r%d" type: "ReLU" bottom: "x" top: "y" }"""
TRAINER = """max_iter: %d display: 1 lr_policy: "fixed" snapshot_after_train: false net_param {
  layer { name: "w" type: "Parameter" top: "w" loss_weight: 1 parameter_param { shape { dim: 1 } } }
}"""
LOG = """I0102 10:15:42.014172 1 solver.cpp:1] Solving net
I0102 10:15:43.014172 1 solver.cpp:1] Iteration 0, loss = %d
I0102 10:15:43.014173 1 solver.cpp:1]     Train net output #0: loss = %d
I0102 10:15:43.014174 1 solver.cpp:1] Iteration 0, lr = 0.01
"""


def write_inputs(number):
    Path("net").write_text(NET % (number, number))
    Path("log").write_text(LOG % (number, number))
    Path("solver").write_text(f"max_iter: {number}")
    Path("trainer").write_text(TRAINER % number)
    Path("weights").write_bytes(old_weights(1)[0])
    shutil.rmtree("db", ignore_errors=True)
    write_database("db", [(b"0", encode_datum(np.full((1, 2, 2), number, np.uint8), 0))])


def picture(kind):
    Image.new("RGB", (4, 4)).save(content := io.BytesIO(), kind)
    return content.getvalue()


@pytest.mark.parametrize(
    ("tool", "arguments", "output", "foreign"),
    [
        (caffe, "draw net", "net.svg", b'<svg xmlns="http://www.w3.org/2000/svg" />'),
        (caffe, "report log", "report.html", b"<!doctype html><title>Training</title>"),
        (caffe, "export --model=net --output=a.onnx", "a.onnx", b"\x08\x08\x12\x07pytorch"),
        (caffe, "train --solver=trainer --metrics=metrics", "metrics", b"my notes"),
        (compute_image_mean, "db mean", "mean", old_weights(1)[0]),
        (parse_log, "log .", "log.train", b"cat.png 1"),
        (draw_net, "net a.raw", "a.raw", b"my notes"),
        (draw_net, "net a.svg", "a.svg", b'<?xml version="1.0"?><svg />'),
        *((draw_net, f"net a.{x}", f"a.{x}", picture(x)) for x in ("png", "jpeg", "pdf")),
        (upgrade_net_proto_text, "net new", "new", b'name: "mine"  # tuned\n'),
        (upgrade_solver_proto_text, "solver new", "new", b"base_lr: 0.1  # tuned\n"),
        (upgrade_net_proto_binary, "weights new", "new", old_weights(0)[0]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_command_replaces_only_its_own_output(folder, capsys, tool, arguments, output, foreign):
    if tool is draw_net and not shutil.which("dot"):
        pytest.skip("Graphviz is not installed.")
    Path(output).touch()
    contents = set()
    for number in (1, 2):
        write_inputs(number)
        assert run_main(tool.main, *arguments.split()) == 0
        contents.add(Path(output).read_bytes())
    assert len(contents) == (1 if tool is upgrade_net_proto_binary else 2)
    Path(output).write_bytes(foreign)
    assert run_main(tool.main, *arguments.split()) == 1
    assert f"{output} already exists" in capsys.readouterr().err
    assert Path(output).read_bytes() == foreign


@pytest.mark.parametrize(
    ("tool", "given", "output"),
    [
        (compute_image_mean, "db", "db/data.mdb"),
        (upgrade_net_proto_text, "net", "./net"),
        (upgrade_net_proto_binary, "weights", "weights"),
    ],
)
def test_no_input_is_replaced(folder, tool, given, output):
    write_inputs(1)
    content = Path(output).read_bytes()
    assert run_main(tool.main, given, output) == 1
    assert Path(output).read_bytes() == content
