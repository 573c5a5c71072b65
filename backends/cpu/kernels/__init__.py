"""The CPU kernels of the primitives."""
