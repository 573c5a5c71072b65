"""A search's report: one HTML page with Plotly, the page's script and the results inside it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .charts import fill_page


@dataclass(frozen=True)
class Confusion:
    title: str
    labels: Sequence[str]
    counts: Sequence[Sequence[int]]  # (true class, predicted class, how often)

    @staticmethod
    def of(title: str, labels: Sequence[Any], true: ArrayLike, predicted: ArrayLike) -> "Confusion":
        """Count the pairs. A true class below 0 was not seen in training, and is left out."""
        pairs = np.column_stack([true, predicted]).astype(int)
        counts = np.column_stack(np.unique(pairs[pairs[:, 0] >= 0], axis=0, return_counts=True))
        return Confusion(title, list(map(str, labels)), counts.tolist())


def search_report(
    results: Sequence[Mapping[str, Any]],
    headlines: Sequence[str] = (),
    confusion: Confusion | None = None,
    notes: Sequence[str] = (),
) -> str:
    data = {
        "results": results,
        "headlines": headlines,
        "notes": notes,
        "confusion": confusion and asdict(confusion),
    }
    return fill_page(__file__, data, "search")
