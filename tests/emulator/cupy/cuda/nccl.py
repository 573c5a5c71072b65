"""NCCL as CuPy shows it when the library is not installed."""

import warnings as _warnings

available = False
_warnings.warn("\nnccl library could not be loaded.\n", stacklevel=1)
