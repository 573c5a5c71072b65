"""Layers of the R-CNN family that its first forks lack: ROIAlign and hard example mining."""
