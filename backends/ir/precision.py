"""The precisions that a net can compute in."""

from enum import StrEnum

from ...errors import CupressoError


class Precision(StrEnum):
    FLOAT32 = "float32"
    BF16 = "bf16"  # for the operands of products, and for the activations between them

    @staticmethod
    def named(name: str, setting: str) -> "Precision":
        """Return the precision that a user has asked for through `setting`."""
        try:
            return Precision(str(name).lower())
        except ValueError:
            raise CupressoError(f'{setting} takes "float32" or "bf16", not "{name}".') from None
