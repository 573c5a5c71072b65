"""Drawings of nets, with Graphviz or as SVG."""
