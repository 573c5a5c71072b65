"""The repository's root is the package, which pyproject.toml alone cannot say."""

import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SOURCE_FOLDERS = ["protos", "backends", "formats", "layers", "engine", "export", "search", "tools"]


class BuildWithoutSetup(build_py):
    """Keeps this file, which lies in the package's folder, out of the wheel."""

    def find_package_modules(self, package, package_dir):
        found = super().find_package_modules(package, package_dir)
        return [entry for entry in found if entry[:2] != ("cupresso", "setup")]


subpackages = [
    ".".join(("cupresso", *marker.parent.parts))
    for folder in SOURCE_FOLDERS
    for marker in sorted(Path(folder).rglob("__init__.py"))
]

# setuptools would build in build/ and pack whatever an earlier build has left there.
with tempfile.TemporaryDirectory() as scratch:
    setup(
        package_dir={"cupresso": ".", "caffe": "pycaffe"},
        packages=["cupresso", *subpackages, "caffe", "caffe.dnn", "caffe.execution", "caffe.proto"],
        cmdclass={"build_py": BuildWithoutSetup},
        options={"build": {"build_base": scratch}},
    )
