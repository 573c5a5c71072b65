"""What the emulated devices say about themselves."""

from .._machine import current as _current
from .._machine import machine as _machine

# Each attribute's code in CUDA, and its value here.
_ATTRIBUTES = {
    "MaxThreadsPerBlock": (1, 1024),
    "MaxBlockDimX": (2, 1024),
    "MaxBlockDimY": (3, 1),
    "MaxBlockDimZ": (4, 1),
    "MaxGridDimX": (5, 2**31 - 1),
    "MaxGridDimY": (6, 1),
    "MaxGridDimZ": (7, 1),
    "MaxSharedMemoryPerBlock": (8, 49152),
    "TotalConstantMemory": (9, 65536),
    "WarpSize": (10, 32),
    "MaxPitch": (11, 2**31 - 1),
    "MaxRegistersPerBlock": (12, 65536),
    "ClockRate": (13, 1000),
    "TextureAlignment": (14, 512),
    "MultiProcessorCount": (16, 1),
    "KernelExecTimeout": (17, 0),
    "AsyncEngineCount": (40, 1),
}
globals().update({f"cudaDevAttr{name}": code for name, (code, _) in _ATTRIBUTES.items()})


def getDeviceCount():
    return _machine.devices


def getDevice():
    return _current.device


def getDeviceProperties(device):
    major, minor = _machine.capability
    memory = _machine.capacity
    return {"name": b"Emulated GPU", "major": major, "minor": minor, "totalGlobalMem": memory}


def driverGetVersion():
    return _machine.driver_version


def deviceGetAttribute(attrib, device):
    return dict(_ATTRIBUTES.values())[attrib]


def memGetInfo():
    return _machine.free, _machine.capacity
