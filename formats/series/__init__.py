"""Files of time series."""

from .series import read_series

__all__ = ["read_series"]
