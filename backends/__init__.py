"""Tensors, the primitives, the passes that make a plan of them, and the back ends that run it."""
