"""Vector kernels, generated as LLVM IR, compiled by llvmlite and cached on disk."""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
