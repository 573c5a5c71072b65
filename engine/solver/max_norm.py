"""`max_norm` in a layer's `param`: a limit on the length of each output's incoming weights."""

from ...backends.ir.expr import Expr, sqrt, where
from ...backends.ir.program import Program
from ...layers.core.blob import Blob
from ...layers.core.layer import FanIn
from ..net.net import Net


class NormLimits:
    """Enforces each layer's limit. Layers that share a parameter may group it differently."""

    def __init__(self, net: Net) -> None:
        self._limits: dict[tuple[Blob, FanIn], float] = {}
        for layer in net.layers:
            for index, (spec, blob) in enumerate(zip(layer.spec.param, layer.blobs, strict=False)):
                if not spec.max_norm >= 0:
                    message = f"max_norm is {spec.max_norm:g}, but must be above 0, or 0 for none."
                    raise layer.error(message, "param")
                if spec.max_norm and not blob.owner.lr_mult:
                    layer.warn("max_norm has no effect on a parameter with lr_mult: 0.", "param")
                elif spec.max_norm:
                    key = blob.owner, layer.fan_in(index)
                    self._limits[key] = min(spec.max_norm, self._limits.get(key, spec.max_norm))

    def record(self, ops: Program, no_error: Expr) -> None:
        for (blob, fan_in), limit in self._limits.items():
            weights = ops.reshape(blob.data, fan_in.shape)
            norms = sqrt(ops.sum(weights * weights, fan_in.axes))
            factors = ops.map(where(no_error & (norms > limit), limit / norms, 1))
            ops.assign(weights, weights * factors)
