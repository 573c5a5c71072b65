"""`caffe predict`"""

import json
import sys
from dataclasses import dataclass

from ..errors import CupressoError
from ..formats.series import read_series
from ..formats.series_table import TableHints
from ..search.model import load_model
from ..search.series import as_series
from .flags import flag, parse_flags

_USAGE = """
caffe predict --model DIR FILE...

Prints a line for each series in the files: its class, or its predicted values.
"""


@dataclass(frozen=True)
class _Flags:
    model: str = flag("", "The folder that `caffe search` has written.")
    json: bool = flag(False, "Print a JSON object on each line, with each class's probability.")
    label_column: str = flag(
        "", "In a table: a column to leave out; its name, first, last or none."
    )
    gpu: int | None = flag(None, "The number of a GPU to run on.")


def main(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if not flags.model or not paths:
        raise CupressoError("Give --model, a folder from `caffe search`, and a file of series.")
    model = load_model(flags.model)
    model.gpu, layout, labels = flags.gpu, model.design.layout, model.labels
    for path in paths:
        file = read_series(path, TableHints(flags.label_column, "", model.columns, layout.steps))
        outputs = model.predict(as_series(file.series, path).fitted_to(layout, path))
        for row in outputs:
            values = [float(f"{value:.7g}") for value in row]
            if not labels:
                print(json.dumps({"values": values}) if flags.json else " ".join(map(str, values)))
            elif flags.json:
                chances = dict(zip(map(str, labels), values, strict=True))
                print(json.dumps({"label": labels[row.argmax()], "probabilities": chances}))
            else:
                print(_printable(labels[row.argmax()]))


def _printable(label: object) -> str:
    """On one line, and in any locale."""
    text, encoding = " ".join(str(label).splitlines()), sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
