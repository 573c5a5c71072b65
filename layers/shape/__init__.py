"""Layers that reshape, join, split or select from blobs."""
