"""Layers that turn the responses of fixed kernels to a time series into features."""
