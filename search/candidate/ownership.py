"""Decides which files in a model's folder Cupresso has written, and so may replace."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...errors import CupressoError
from ...files import StrPath, read_file, read_head, unreadable
from ...formats.outputs import refuse_foreign_file
from ...protos.limits import MAX_BYTES

MODEL_FILES = FACTS, NET, WEIGHTS = "model.json", "net.prototxt", "weights.caffemodel"
TRAINING_FILES = "train_test.prototxt", "solver.prototxt", "data.txt", "data.h5"


def earlier_facts(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's model.json, or {} if it is not a saved model's."""
    try:
        facts = json.loads(read_file(folder / FACTS, MAX_BYTES))
    except (CupressoError, ValueError, RecursionError):
        return {}
    is_model = isinstance(facts, dict) and facts.keys() >= {"version", "layout", "recipe"}
    return facts if is_model and isinstance(facts.get("checksums", {}), dict) else {}


def checksum(path: StrPath) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from error


def refuse_foreign_files(folder: Path, names: Iterable[str]) -> None:
    """Raise an error unless each of these files is missing, or unchanged since it was saved."""
    facts = earlier_facts(folder)

    def is_own(path: StrPath) -> bool:
        name = Path(path).name
        if not facts or name == FACTS:
            return bool(facts)
        if "checksums" in facts:
            return bool(facts["checksums"].get(name) == checksum(path))
        # The first release kept no checksums. Its list of data shows that it wrote the rest.
        return name in MODEL_FILES or read_head(folder / "data.txt", 8192).endswith(b"data.h5\n")

    for name in names:
        refuse_foreign_file(folder / name, "an unchanged file of a saved model", is_own)
