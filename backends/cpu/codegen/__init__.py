"""The building blocks from which CPU kernels are generated as LLVM IR."""
