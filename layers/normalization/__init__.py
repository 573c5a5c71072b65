"""Layers that normalize or rescale their input."""
