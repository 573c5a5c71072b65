"""HTML reports of training logs and of searches."""
