"""Winograd convolution on the CPU."""
