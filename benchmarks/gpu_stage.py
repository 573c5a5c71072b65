"""Runs one stage of gpu_check.py. Usage: gpu_stage.py MODULE:FUNCTION JSON_ARGUMENTS FILE

The function's first argument is `note`, whose keywords go to FILE at once. A stage has passed
unless it notes another `status`. Its `summary` is shown on the terminal.
"""

import faulthandler
import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cupresso.errors import CupressoError

Findings = dict[str, Any]
Note = Callable[..., None]


def read_findings(path: Path) -> Findings:
    """Return the latest value of each keyword, with NaN as text. A truncated line is skipped."""
    *lines, _ = path.read_text().split("\n")
    return {
        name: value
        for line in lines
        for name, value in json.loads(line, parse_constant=str).items()
    }


def main() -> None:
    function, arguments, path = sys.argv[1:]
    faulthandler.enable()
    with open(path, "a") as file:

        def note(**findings: Any) -> None:
            print(json.dumps(findings), file=file, flush=True)

        try:
            pkgutil.resolve_name(function)(note, *json.loads(arguments))
        except CupressoError as error:
            note(status="failed", summary=str(error))


if __name__ == "__main__":
    main()
