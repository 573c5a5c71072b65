"""The JIT compiler, the thread pool and the memory of the CPU back end."""
