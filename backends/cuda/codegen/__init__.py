"""The building blocks from which the source of CUDA kernels is generated."""
