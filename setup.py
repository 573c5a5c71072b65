"""The repository's root is the package, which pyproject.toml alone cannot say."""

from setuptools import setup

setup(package_dir={"cupresso": "."}, packages=["cupresso"])
