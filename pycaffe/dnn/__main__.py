"""`python -m caffe.dnn SCRIPT ARGS...` runs a script after `caffe.dnn.install()`."""

import argparse
import os
import runpy
import sys

from cupresso.errors import CupressoError

from .installation import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m caffe.dnn",
        description="Run a Python program whose cv2.dnn reads Caffe's models through Cupresso.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    flags = parser.parse_args()
    if not flags.command:
        parser.error("give the script to run")
    script = flags.command[0]
    if not flags.is_module and not os.path.exists(script):
        parser.error(f"there is no file {script}")
    try:
        install()
    except CupressoError as error:
        sys.exit(str(error))
    sys.argv = flags.command
    if flags.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:  # Python puts a script's own folder first.
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
