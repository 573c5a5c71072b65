"""The CUDA kernels of the primitives, with their headers."""
