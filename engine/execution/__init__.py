"""Runs nets: the one executor, and what it compiles requests into."""
