"""What every command does around its own work: set up the log, and turn errors into exit codes."""

import logging
import sys
from collections.abc import Callable

from ..engine.log import log_to_stderr
from ..errors import CupressoError

logger = logging.getLogger(__name__)


def run_tool(main: Callable[[list[str]], None]) -> int:
    """Run `main` on the arguments. Only a fault of Cupresso's own shows a traceback."""
    log_to_stderr()
    try:
        main(sys.argv[1:])
    except CupressoError as error:
        logger.error("%s", error)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        logger.error("%s%s.", place, error.strerror or error)
    except MemoryError as error:
        logger.error("Out of memory%s.", f": {error}" if str(error) else "")
    except KeyboardInterrupt:
        return 130
    else:
        return 0
    return 1
