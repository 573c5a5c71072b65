"""Layers of object detectors such as SSD and Faster R-CNN."""
