"""Plain NumPy with no fusion, against which the other back ends and the passes are tested."""

from .backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
