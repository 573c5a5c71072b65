"""`caffe adopt` on a small checkout that has the layout of Caffe's."""

import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

import caffe
from cupresso.protos import dialects
from cupresso.protos.prototxt import read_net
from cupresso.tools.caffe import main

from support.commands import run_main

SCHEMA = """\
\ufeffsyntax = "proto2";  // a comment with { and ;
package caffe;
message NetParameter { repeated LayerParameter layer = 100; }
message SolverParameter {
  optional string type = 40 [default = "SGD"];
  optional string motto = 90 [default = "a // b; }"];
  /* optional int32 gone = 91; */
  optional float delta = 31 [default = 1e-8];
}
message LayerParameter {
  optional PoolParameter pooling_param = 121;
  optional WarpParameter warp_field_param = 300;
}
message PoolParameter {
  enum Method { MAX = 0; MEDIAN = 7; }
  enum Engine { DEFAULT = 0; MKL = 3; }
  optional Method pool = 1 [default = MAX];
  optional Engine engine = 2;
  optional uint32 stride = 3 [default = 2];
}
message WarpParameter { optional float amount = 1; }
"""
FILES = {
    "src/caffe/proto/caffe.proto": SCHEMA.replace("\n", "\r\n"),
    "src/caffe/layers/warp.cpp": "REGISTER_LAYER_CLASS(WarpField);\n// REGISTER_LAYER_CLASS(Old);",
    "src/caffe/layer_factory.cpp": "REGISTER_LAYER_CREATOR(Pooling, GetPoolingLayer);",
    "tools/caffe.cpp": "",
    "tools/compute_image_mean.cpp": "",
    "tools/warp_images.cpp": "",
    "examples/siamese/convert_mnist_siamese_data.cpp": "",
    "python/caffe/__init__.py": (
        "from .pycaffe import Net\nfrom ._caffe import set_mode_cpu, set_warp\n"
        "from .extra import ANSWER\nfrom . import io\n"
    ),
    "python/caffe/pycaffe.py": "from ._caffe import Net\n",
    "python/caffe/io.py": "print 'This is Python 2.'\n",
    "python/caffe/draw.py": "print 'This is Python 2.'\n",
    "python/caffe/extra.py": "from caffe import layers\nANSWER = 42\n",
    "python/caffe/imagenet/mean.npy": "",
}
SCRIPT = """
import os, sys
sys.path.insert(0, "python")
import caffe, caffe.draw, caffe.extra
from caffe.proto import caffe_pb2
assert caffe.Net.forward_all and caffe.io.Transformer and caffe_pb2.Datum
assert caffe.ANSWER == caffe.extra.ANSWER == 42 and not hasattr(caffe, "nothing")
assert os.path.exists(os.path.dirname(caffe.__file__) + "/imagenet/mean.npy")
caffe.set_warp()
"""


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "my caffe's fork"
    for name, text in FILES.items():
        write(root / name, text)
    return root


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def run(command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def test_it_only_adds_files_and_undo_removes_just_those(root):
    before = contents(root)
    assert run_main(main, "adopt", root) == run_main(main, "adopt", root) == 0
    after = contents(root)
    assert before.items() <= after.items()
    assert {path.relative_to(root).as_posix() for path in after.keys() - before if after[path]} == {
        "build/tools/caffe",
        "build/tools/caffe.bin",
        "build/tools/compute_image_mean",
        "build/tools/compute_image_mean.bin",
        "build/examples/siamese/convert_mnist_siamese_data.bin",
        "python/caffe/pycaffe/__init__.py",
        "python/caffe/pycaffe/.gitignore",
    }
    write(root / "build/tools/mine", "keep")
    assert run_main(main, "adopt", "--undo", root) == 0
    kept = {root / "build": False, root / "build/tools": False, root / "build/tools/mine": b"keep"}
    assert contents(root) == before | kept
    assert run_main(main, "adopt", "--undo", root) == 1


def test_it_lists_what_we_lack(root, capsys):
    run_main(main, "adopt", root)
    assert " ".join(capsys.readouterr().out.split()).endswith(
        "Layer types that Cupresso lacks: WarpField Fields and values that it lacks: "
        "pooling_param.pool: MEDIAN, layer.warp_field_param, solver.motto "
        "Defaults that differ, unless the dialect sets them: "
        "pooling_param.stride (2 there, 1 here) "
        "Programs that it lacks: warp_images"
    )


@pytest.mark.parametrize(
    ("path", "fact"),
    [
        ("build/tools/caffe", "has been built"),
        ("python/caffe/_caffe.so", "has been built"),
        ("build/tools/compute_image_mean", "is in the way"),
        ("build", "is in the way"),
        ("src/caffe/proto/caffe.proto", "is not Caffe's schema"),
    ],
)
def test_a_real_build_and_the_users_files_are_left_alone(root, path, fact, capsys):
    write(root / path, "theirs")
    before = contents(root)
    assert run_main(main, "adopt", root) == 1
    assert fact in capsys.readouterr().err
    assert run_main(main, "adopt", "--undo", root) == 1
    assert contents(root) == before


def test_a_project_that_holds_a_checkout_is_pointed_to_it(root, capsys):
    assert run_main(main, "adopt", root.parent) == 1
    assert f"Did you mean {root}?" in capsys.readouterr().err


def test_import_caffe_gives_ours_with_the_checkouts_own_modules_and_data(root):
    run_main(main, "adopt", root)
    error = run([sys.executable, "-c", SCRIPT], root).stderr
    assert error.endswith("caffe.set_warp is this fork's own, and Cupresso does not have it.\n")


def test_a_later_build_of_pycaffe_takes_over(root):
    run_main(main, "adopt", root)
    write(root / f"python/caffe/_caffe{EXTENSION_SUFFIXES[-1]}", "no library")
    script = "import sys; sys.path.insert(0, 'python'); import caffe"
    error = run([sys.executable, "-c", script], root).stderr
    assert 'pycaffe.py", line 1' in error
    assert "ImportError" in error


@pytest.mark.skipif(os.name == "nt", reason="The programs are shell scripts.")
def test_the_programs_run_after_the_checkout_has_moved(root):
    run_main(main, "adopt", root)
    moved = root.rename(root.with_name("moved"))
    assert (
        run(["./build/tools/caffe.bin", "--version"], moved).stdout == "caffe.bin version 1.0.0\n"
    )


def test_a_net_in_an_adopted_checkout_has_its_dialect(root, monkeypatch, request):
    seen = []
    monkeypatch.setitem(dialects.DIALECTS, "warp", {"src/caffe/layers/*.cpp": r"CLASS\(WarpF"})
    monkeypatch.setitem(dialects.MEANINGS, "ReLU", lambda layer: seen.append(layer.dialects))
    request.addfinalizer(caffe.set_dialect)
    path = root / "models/net.prototxt"
    write(path, 'layer { type: "ReLU" }')
    read_net(path)
    run_main(main, "adopt", root)
    read_net(path)
    run_main(main, "check", path, "--dialect=caffe")
    assert seen[:3] == [set(), {"warp"}, {"caffe"}]
