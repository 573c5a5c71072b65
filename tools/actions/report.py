"""`caffe report`: draws the curves of training logs as HTML."""

import logging
from dataclasses import dataclass

from ...errors import CupressoError
from ...export.reports.log_report import log_report
from ...formats.atomic import write_file
from ...formats.outputs import has_in_head, refuse_foreign_file
from ...formats.training_log import read_log
from ..flags import flag, parse_flags, refuse_overwriting

log = logging.getLogger(__name__)

_USAGE = """
caffe report LOG... [--output FILE.html]

Draws loss, accuracy and rate from logs of Cupresso or Caffe, as a page that needs no network.
"""


@dataclass(frozen=True)
class _Flags:
    output: str = flag("report.html", "The page to write.")


def main(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if not paths:
        raise CupressoError("Give one log or more, as `caffe train ... 2> train.log` writes them.")
    refuse_overwriting(flags.output, paths)
    is_report = has_in_head(b"Content-Security-Policy", b"<title>Training</title>")
    refuse_foreign_file(flags.output, "a page by caffe report", is_report)
    logs = {path: read_log(path) for path in paths}
    for path in (path for path in paths if not logs[path].curves):
        raise CupressoError(f"{path}: found no losses or outputs. Expected a training log.")
    write_file(flags.output, log_report(logs).encode(errors="replace"))
    log.info("Wrote %s", flags.output)
