"""Nets, solvers and snapshots: from prototxt to plans, and from plans to a training run."""
