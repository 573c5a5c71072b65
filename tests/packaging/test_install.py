import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree as it stands, with what an old build might leave in it."""
    copy = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "Test", cwd=copy)
    (copy / "build/lib/cupresso").mkdir(parents=True)
    (copy / "build/lib/cupresso/stale.py").touch()
    return copy


def build_wheel(source, folder, *options):
    run(sys.executable, "-Pm", "build", *options, "--outdir", folder, source, cwd=folder)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build_wheel(source, tmp_path_factory.mktemp("wheel"), "--wheel")


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_wheel_holds_all_of_the_source_and_nothing_else(source, wheel):
    folders = ["protos", "backends", "formats", "layers", "engine", "export", "search", "tools"]
    patterns = [f"{folder}/**/*.*" for folder in folders]
    patterns += ["*.py", "py.typed", "data/mnist/*.gz", "data/mnist/*.md", "examples/mnist/demo_*"]
    files = {path.relative_to(source) for pattern in patterns for path in source.glob(pattern)}
    expected = {f"cupresso/{path.as_posix()}" for path in files - {Path("setup.py")}}
    pycaffe = source / "pycaffe"
    expected |= {f"caffe/{path.relative_to(pycaffe).as_posix()}" for path in pycaffe.rglob("*.*")}
    assert members(wheel) == expected
    assert "caffe/py.typed" in expected


def test_source_distribution_builds_the_same_wheel(source, wheel, tmp_path):
    assert members(build_wheel(source, tmp_path)) == members(wheel)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_runs_the_demo_outside_the_checkout(source, wheel, tmp_path, route):
    run(sys.executable, "-Pm", "venv", "env", cwd=tmp_path)
    requirement = wheel if route == "wheel" else f"git+{source.as_uri()}"
    run("env/bin/python", "-m", "pip", "install", requirement, cwd=tmp_path)

    (record,) = tmp_path.glob("env/lib/*/site-packages/cupresso-*.dist-info/RECORD")
    installed = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert installed == {"caffe", "cupresso", record.parent.name, ".."}  # ".." has the commands.
    script = f"import sys; sys.path.insert(0, '{source}/python'); import caffe, caffe.draw"
    text = run(
        "env/bin/python", "-c", f"{script}; print(caffe.layers.ReLU().to_proto())", cwd=tmp_path
    )
    assert 'type: "ReLU"' in text

    output = run("env/bin/caffe", "demo", cwd=tmp_path)
    assert float(re.search(r"test accuracy = ([\d.]+)", output)[1]) >= 0.95


def test_a_program_frozen_by_pyinstaller_needs_no_flag(wheel, tmp_path):
    run(sys.executable, "-Pm", "venv", "env", cwd=tmp_path)
    run("env/bin/python", "-m", "pip", "install", wheel, "pyinstaller>=6", cwd=tmp_path)
    (tmp_path / "app.py").write_text(
        "import caffe\n"
        "net = caffe.dnn.readNetFromCaffe(b'''input: 'x' input_shape { dim: 2 }\n"
        "    layer { name: 'y' type: 'ReLU' bottom: 'x' top: 'y' }''')\n"
        "net.setInput([-1, 2])\n"
        "print(net.forward().tolist(), len(caffe.layer_type_list()))\n"
    )
    run("env/bin/pyinstaller", "app.py", cwd=tmp_path)
    expected = run("env/bin/python", "app.py", cwd=tmp_path)
    assert expected.startswith("[0.0, 2.0] ")
    assert run("dist/app/app", cwd=tmp_path) == expected
    backends = tmp_path / "dist/app/_internal/cupresso/backends"
    assert list(backends.rglob("gemm.cuh"))
    assert list(backends.rglob("compiler.py"))
