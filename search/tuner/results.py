"""mcfly's results file: a JSON list with an object for each candidate."""

import json
import os
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

import numpy as np

from ...errors import CupressoError
from ...export.reports.search_report import search_report
from ...files import StrPath, read_file
from ...formats.atomic import write_file
from ...formats.outputs import has_in_head, refuse_foreign_file
from ..model import History

Result = dict[str, Any]
_MAX_BYTES = 64 << 20
_MAX_DEPTH = 8


def result_of(
    model_type: str, hyperparameters: Mapping[str, Any], history: History, is_finite: bool = True
) -> Result:
    result = {**hyperparameters, "metrics": history.history, "modeltype": model_type}
    return dict(plain(result if is_finite else result | {"status": "diverged"}))


def read_results(path: StrPath) -> list[Result]:
    try:
        results = json.loads(read_file(path, _MAX_BYTES).strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise CupressoError(f"{path}: expected search results in JSON, but: {error}.") from error
    if not isinstance(results, list) or not all(isinstance(each, dict) for each in results):
        raise CupressoError(f"{path}: expected search results, a JSON list of objects.")
    return results


def write_results(path: StrPath, results: Sequence[Result]) -> None:
    write_file(path, json.dumps(plain(results), indent=1).encode())


def append_results(path: StrPath, results: Sequence[Result]) -> None:
    write_results(path, [*(read_results(path) if os.path.exists(path) else []), *results])


def write_report(results_path: StrPath, html_path: StrPath) -> None:
    """Draw the results of a search as one HTML page that needs no network.

    Args:
        results_path: A JSON file of results, from Cupresso or from mcfly.
        html_path: The page to write.

    Raises:
        CupressoError: The results cannot be read, or `html_path` is another kind of file.
    """
    refuse_foreign_report(html_path)
    write_file(html_path, search_report(plain(read_results(results_path))).encode())


def refuse_foreign_report(path: StrPath) -> None:
    is_report = has_in_head(b"Content-Security-Policy", b"<title>Architecture search</title>")
    refuse_foreign_file(path, "the report of a search", is_report)


def refuse_foreign_results(path: StrPath) -> None:
    """Refuse to replace any file but the results of `tune`, which alone have the key "chosen"."""
    refuse_foreign_file(
        path,
        "the results of caffe search",
        lambda path: all(result.keys() >= {"modeltype", "chosen"} for result in read_results(path)),
    )


def plain(value: Any, depth: int = 0) -> Any:
    """Convert `value` to standard JSON types. NaN and infinity become null."""
    if depth > _MAX_DEPTH:
        raise CupressoError(f"Search results are nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, depth + 1) for each in value]
    if isinstance(value, float) and not isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else repr(value)
