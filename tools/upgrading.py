"""What the three upgrade tools share: two file names, one to read and one to write."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import CupressoError
from ..formats.atomic import write_file
from .entry import run_tool
from .flags import parse_flags

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _NoFlags:
    pass


def run_upgrade(tool: str, product: str, upgraded: Callable[[str], bytes]) -> int:
    """`upgraded` gives the new content of the file that it is named. `product` is for the log."""
    usage = f"Usage: {tool} OLD_FILE NEW_FILE"

    def upgrade(argv: list[str]) -> None:
        _, paths = parse_flags(_NoFlags, argv, usage)
        if len(paths) != 2:
            raise CupressoError(f"Expected 2 arguments, got {len(paths)}. {usage}")
        write_file(paths[1], upgraded(paths[0]))
        logger.info("Wrote upgraded %s to %s", product, paths[1])

    return run_tool(upgrade)
