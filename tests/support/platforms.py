"""What some tests need of the operating system."""

import os
import platform
import sys

import pytest

IS_WINDOWS = os.name == "nt"
# pyproject.toml has the same condition, for the extra "test".
HAS_LEVELDB_WHEEL = sys.version_info >= (3, 12) or (
    sys.platform == "linux" and platform.machine() == "x86_64"
)


def posix_only(what):
    """Return a mark that skips a test on Windows, which lacks `what`."""
    return pytest.mark.skipif(IS_WINDOWS, reason=f"needs {what}, which Windows lacks")
