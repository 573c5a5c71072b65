"""Converters of the layers that forks add for faces, for regions and for Darknet's nets."""

from .graph import Graph, LayerContext, converts


@converts("Mish")
def _mish(g: Graph, site: LayerContext) -> str:
    return g.add("Mul", site.x, g.add("Tanh", g.add("Softplus", site.x)))
