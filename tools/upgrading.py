"""What the three upgrade tools share: two file names, one to read and one to write."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import CupressoError
from ..files import StrPath
from ..formats.atomic import write_file
from ..formats.outputs import refuse_foreign_file
from .entry import run_tool
from .flags import parse_flags, refuse_overwriting

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _NoFlags:
    pass


def run_upgrade(
    tool: str, product: str, upgraded: Callable[[str], bytes], is_text: bool = True
) -> int:
    """Run an upgrade tool. `upgraded` returns a file's new content. `product` is for the log."""
    usage = f"Usage: {tool} OLD_FILE NEW_FILE"

    def upgrade(argv: list[str]) -> None:
        _, paths = parse_flags(_NoFlags, argv, usage)
        if len(paths) != 2:
            raise CupressoError(f"Expected 2 arguments, got {len(paths)}. {usage}")
        content = upgraded(paths[0])
        refuse_overwriting(paths[1], paths[:1])

        def is_own(path: StrPath) -> bool:
            """Accept text in exactly protobuf's layout, or a binary file equal to the new one."""
            expected = upgraded(str(path)) if is_text else content
            return Path(path).read_bytes() == expected

        refuse_foreign_file(paths[1], f"an earlier output of {tool}", is_own)
        write_file(paths[1], content)
        logger.info("Wrote upgraded %s to %s", product, paths[1])

    return run_tool(upgrade)
