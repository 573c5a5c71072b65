"""Gives CuPy a folder for compiled kernels, without which it cannot even be imported."""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

from ...cache import cache_folder

log = logging.getLogger(__name__)

_VARIABLE = "CUPY_CACHE_DIR"


def choose_kernel_cache() -> None:
    """Keep CuPy's own folder if it can be written. Otherwise use ours, or a temporary one.

    The home folder is often read-only in containers and on clusters.
    """
    usual = Path(os.environ.get(_VARIABLE) or os.path.expanduser("~/.cupy/kernel_cache"))
    for folder in (usual, cache_folder() / "cupy"):
        if _can_write_in(folder):
            os.environ[_VARIABLE] = str(folder)
            return
    os.environ[_VARIABLE] = temporary = tempfile.mkdtemp(prefix="cupresso-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    log.warning(
        "Cannot keep compiled GPU kernels in %s, so each start compiles them again. "
        "Set %s to a folder that you can write to.",
        usual,
        _VARIABLE,
    )


def _can_write_in(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
