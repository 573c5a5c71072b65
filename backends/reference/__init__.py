"""Plain NumPy, with no fusion: the yardstick for the other back ends and for the passes."""

from .backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
