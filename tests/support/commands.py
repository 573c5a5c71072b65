"""Run a command's `main` inside the test process, which is far quicker than starting Python."""

import logging
import sys
from unittest import mock


def run_main(main, *arguments):
    """The exit code. The package's logger is left as it was found."""
    logger = logging.getLogger("cupresso")
    handlers, level = logger.handlers, logger.level
    logger.handlers = []  # as in a new process, whether or not another test has imported caffe
    try:
        with mock.patch.object(sys, "argv", ["tool", *map(str, arguments)]):
            return main()
    except SystemExit as stop:
        return stop.code
    finally:
        for handler in logger.handlers:
            handler.close()
        logger.handlers = handlers
        logger.setLevel(level)
