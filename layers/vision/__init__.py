"""Layers that work on the spatial axes, such as convolution and pooling."""
