"""Imports the optional dependencies, which are installed as extras."""

import importlib
from typing import Any

from .errors import CupressoError


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import and return `module`, or raise an error that names the extra that provides it.

    `purpose` is the subject of the message, such as "Drawing".
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise CupressoError(
            f'{purpose} needs {package}. Install Cupresso with the extra "{extra}".'
        ) from error
