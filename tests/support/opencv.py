"""Runs scripts under OpenCV 4, which the tests import, or under OpenCV 5, which lies apart."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.peers import opencv5_folder

VERSIONS = [4, pytest.param(5, marks=pytest.mark.opencv5)]


def run_python(version, *arguments):
    """Run Python with that OpenCV on its path. It must succeed."""
    paths = [str(opencv5_folder())] if version == 5 else []
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment.pop("PYTHONSAFEPATH", None)
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def run_script(version, body, given=None, launcher=()):
    """Run a script that has `cv2`, `np` and `given`, and return its variable `result`."""
    Path("given.pickle").write_bytes(pickle.dumps(given))
    Path("script.py").write_text(
        "import pickle, cv2, numpy as np\n"
        f"assert cv2.__version__.startswith('{version}.'), cv2.__version__\n"
        "given = pickle.load(open('given.pickle', 'rb'))\n"
        f"{textwrap.dedent(body)}\n"
        "with open('result.pickle', 'wb') as file: pickle.dump(result, file)\n"
    )
    run_python(version, *launcher, "script.py")
    return pickle.loads(Path("result.pickle").read_bytes())
