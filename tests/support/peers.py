"""What the marked tests need from outside. A missing one fails the test, since a skip hides it."""

import os
import subprocess
import textwrap
from pathlib import Path

import pytest


def caffe_prefix():
    """Where real Caffe is installed: bin/ holds its tools and a python that imports it."""
    return _folder("CAFFE_REFERENCE")


def external_data():
    """The folder that holds data/, corpus/, models/ and notes/."""
    return _folder("CUPRESSO_TEST_DATA")


def opencv5_folder():
    """Where `pip install --target` has put OpenCV 5."""
    return _folder("OPENCV5_FOLDER")


def run_real_caffe(tool, *arguments, cwd):
    """Run one of real Caffe's programs, which must succeed."""
    command = [caffe_prefix() / "bin" / tool, *map(str, arguments)]
    # glog would otherwise leave a file in the system's temporary folder for each run.
    environment = os.environ | {"GLOG_logtostderr": "1"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def run_real_pycaffe(script, cwd):
    return run_real_caffe("python", "-I", "-c", textwrap.dedent(script), cwd=cwd)


def _folder(variable):
    value = os.environ.get(variable)
    if not value or not Path(value).is_dir():
        pytest.fail(f"This test needs {variable} to name a folder, but it is {value!r}.")
    return Path(value).resolve()
