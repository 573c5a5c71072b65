"""Layers of nets that were converted from Darknet."""
