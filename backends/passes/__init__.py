"""The passes over a program: fusion, constant folding and memory planning."""
