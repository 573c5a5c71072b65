"""The one call of the driver's own interface."""

from .._machine import current as _current


def ctxGetCurrent():
    """Return 0 until this thread has used a device."""
    return _current.device + 1 if _current.has_context else 0
