"""Fixed kernels with pooled statistics, and a linear head that is fitted in closed form."""
