"""What the emulated compiler says about itself."""

from .._machine import machine as _machine


def getVersion():
    return _machine.nvrtc_major, 0
