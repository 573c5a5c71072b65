"""The `caffe` command."""

import importlib
import logging

from ..errors import CupressoError
from ..spelling import did_you_mean
from .actions.caffe_flags import CaffeFlags
from .entry import run_tool
from .flags import describe_flags, parse_flags

log = logging.getLogger(__name__)

# Each is a module of the folder `actions`, with `run(flags)` and the FLAGS it reads.
_ACTIONS = {
    "train": "train or fine-tune a net",
    "test": "score a net",
    "time": "time each layer's forward and backward pass",
    "device_query": "describe a GPU",
    "demo": "train a small maxout net on a sample of MNIST",
}
# These are not Caffe's, and have flags of their own. Their modules have `main(argv)`.
_OWN_ACTIONS = {
    "adopt": "make an unbuilt checkout of Caffe, or of a fork, run on Cupresso",
    "search": "find and train a net for time series",
    "predict": "classify images, detect objects or label time series",
    "check": "show a net's or a solver's shapes, costs and likely mistakes",
    "draw": "draw a net as SVG",
    "report": "draw the curves of training logs as HTML",
    "export": "convert a trained net to ONNX",
}
_USAGE = "caffe <action> <flags>\n\nActions:\n" + "\n".join(
    f"  {action:14}{purpose}" for action, purpose in (_ACTIONS | _OWN_ACTIONS).items()
)


def main() -> int:
    return run_tool(_dispatch)


def _dispatch(argv: list[str]) -> None:
    if argv and argv[0] in _OWN_ACTIONS:
        importlib.import_module(f".actions.{argv[0]}", __package__).main(argv[1:])
        return
    flags, words = parse_flags(CaffeFlags, argv, _USAGE)
    if not words:
        print(describe_flags(CaffeFlags, _USAGE))
        return
    action, *external = words
    if action not in _ACTIONS:
        known = _ACTIONS | _OWN_ACTIONS
        hint = did_you_mean(action, known) or f" Use one of {', '.join(known)}."
        raise CupressoError(f'Unknown action "{action}".{hint}')
    if external:
        raise CupressoError(
            f'"{external[0]}" follows no flag. Write it as in --solver={external[0]}'
        )
    module = importlib.import_module(f".actions.{action}", __package__)
    for name in flags.changed():
        if name not in module.FLAGS:
            log.warning("--%s has no effect on caffe %s.", name, action)
    module.run(flags)
