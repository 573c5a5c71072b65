"""Summaries and lint checks of nets and solvers, which need no data."""
