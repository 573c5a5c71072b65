"""What the programs in an adopted checkout's build folder run. The first argument is their path."""

import sys
from pathlib import Path

from ...protos.checkout import adopted_checkout
from ...protos.translation import use_checkout
from .build_files import tool_main


def main() -> int | str:
    del sys.argv[0]
    program = Path(sys.argv[0]).resolve()  # A link to it may lie anywhere, under any name.
    if root := adopted_checkout(sys.argv[0]) or adopted_checkout(program):
        use_checkout(root)
    tool = tool_main(program.stem)
    return tool() if tool else f"{program}: Cupresso has no such tool. Run caffe adopt again."


if __name__ == "__main__":
    sys.exit(main())
