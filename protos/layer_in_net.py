"""What a function in `dialects.MEANINGS` may look at to tell which meaning a layer has."""

import logging
from dataclasses import dataclass

from ..errors import CupressoError, about_layer
from . import caffe_pb2 as pb
from .place import SourceLocation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayerInNet:
    """A layer of a net that is being read. The layers before it have been rewritten already."""

    net: pb.NetParameter
    index: int
    place: SourceLocation
    dialects: frozenset[str]  # Empty if none was chosen. A checkout may show several.

    @property
    def spec(self) -> pb.LayerParameter:
        return self.net.layer[self.index]

    def error(self, fact: str) -> CupressoError:
        return CupressoError(self._about(fact))

    def warn(self, fact: str) -> None:
        log.warning("%s", self._about(fact))

    def needs_dialect(self, fact: str, *candidates: str) -> CupressoError:
        """The error for a layer that is ambiguous, or plainly written for another dialect."""
        choices = " or ".join(f'"{name}"' for name in candidates)
        return self.error(
            f'{fact} Choose the dialect {choices}: write dialect: "{candidates[0]}" at the top of '
            f'the net, give --dialect={candidates[0]}, call caffe.set_dialect("{candidates[0]}"), '
            "or run caffe adopt on the fork's checkout."
        )

    def _about(self, fact: str) -> str:
        return about_layer(self.place, self.spec.name, fact)
