"""Command-line flags in every spelling that gflags, and so Caffe, accepts.

argparse cannot stand in: it abbreviates, and has no `--noflag` or `-flag=false`.
"""

import dataclasses
import os
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .. import __version__
from ..engine import log
from ..errors import CupressoError
from ..spelling import did_you_mean

FlagsT = TypeVar("FlagsT")
ValueT = TypeVar("ValueT")

_TRUE = ("1", "t", "true", "y", "yes")
_FALSE = ("0", "f", "false", "n", "no")

# Every tool takes these, as every Caffe tool does. Most have nothing here to act on.
_COMMON: dict[str, type] = {
    **dict.fromkeys(("help", "h", "helpfull", "helpshort", "version"), bool),
    **dict.fromkeys(("logtostderr", "alsologtostderr", "colorlogtostderr", "log_prefix"), bool),
    **dict.fromkeys(("stop_logging_if_full_disk", "timestamp_in_logfile_name"), bool),
    **dict.fromkeys(("v", "minloglevel", "stderrthreshold", "max_log_size"), int),
    **dict.fromkeys(("logbuflevel", "logbufsecs"), int),
    **dict.fromkeys(("log_dir", "log_link", "vmodule"), str),
}


def flag(default: ValueT, help: str) -> ValueT:
    """Declare a field of a flags dataclass. Its type is str, int or bool, or one `| None`."""
    return dataclasses.field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Flags:
    """The base of flags that change the whole process."""

    def obey(self) -> None:
        """Called once, when the flags have been parsed."""


@dataclass(frozen=True)
class _LogFlags:
    """The common flags that --help lists."""

    minloglevel: int = flag(0, "1 hides information, 2 warnings too.")
    log_dir: str = flag("", "A folder that gets a copy of the log.")


def parse_flags(
    flags_class: type[FlagsT], argv: Sequence[str], usage: str
) -> tuple[FlagsT, list[str]]:
    """Return the flags and positional arguments. Act on --help, --version and glog's flags."""
    own = {name: _plain(hint) for name, hint in typing.get_type_hints(flags_class).items()}
    types = _COMMON | own
    values: dict[str, Any] = {}
    positionals: list[str] = []
    arguments = iter(argv)
    for argument in arguments:
        if argument == "--":
            positionals += arguments
        elif argument.startswith("-") and argument != "-":
            name, text = _split(argument, arguments, types)
            values[name] = _convert(name, text, types[name])
        else:
            positionals.append(argument)
    common = {name: value for name, value in values.items() if name not in own}
    _obey(common, describe_flags(flags_class, usage))
    flags = flags_class(**{name: values[name] for name in own if name in values})
    if isinstance(flags, Flags):
        flags.obey()
    return flags, positionals


def describe_flags(flags_class: type[Any], usage: str) -> str:
    """Return the text of --help."""
    lines = [usage.strip(), "", "Flags:"]
    own = sorted(dataclasses.fields(flags_class), key=lambda field: bool(field.kw_only))
    for field in (*own, *dataclasses.fields(_LogFlags)):
        default = "" if field.default in ("", None, False) else f" (default: {field.default})"
        lines.append(f"  --{field.name:<15} {field.metadata.get('help', '')}{default}")
    return "\n".join(lines)


def sizes_in(text: str, name: str) -> tuple[int, ...]:
    """Parse the value of a flag such as --shape=1,3,224,224."""
    words = re.split(r"\s*[,x]\s*", text.strip())
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
        raise CupressoError(f'--{name} takes sizes above 0, as in 3,224,224, got "{text}".')
    return tuple(map(int, words))


def refuse_overwriting(output: str, inputs: Sequence[str]) -> None:
    if os.path.exists(output) and any(
        os.path.exists(x) and os.path.samefile(x, output) for x in inputs
    ):
        raise CupressoError(f"{output}: this is an input too. Give the output another name.")


def _plain(hint: Any) -> type:
    """Strip `| None` from a type hint."""
    kind: type = next(arg for arg in typing.get_args(hint) or [hint] if arg is not type(None))
    return kind


def _split(argument: str, rest: Iterator[str], types: dict[str, type]) -> tuple[str, str]:
    """Return a flag's name and the text of its value, which may be the next of `rest`."""
    spelling, equals, text = argument.partition("=")
    name = spelling.removeprefix("-").removeprefix("-").replace("-", "_")
    if name not in types:
        if not equals and name.startswith("no") and types.get(name[2:]) is bool:
            return name[2:], "false"
        hint = did_you_mean(name, types).replace(' "', ' "--') or " See --help."
        raise CupressoError(f'Unknown flag "{spelling}".{hint}')
    if equals:
        return name, text
    if types[name] is bool:
        return name, "true"
    following = next(rest, None)
    if following is None:
        raise CupressoError(f"--{name} needs a value.")
    return name, following


def _convert(name: str, text: str, kind: type) -> str | int | bool:
    if kind is bool:
        if text.lower() not in _TRUE + _FALSE:
            raise CupressoError(f'--{name} takes true or false, got "{text}".')
        return text.lower() in _TRUE
    if kind is int:
        # As in gflags, a leading zero does not mean octal.
        if re.fullmatch(r"[+-]?[0-9]{1,20}|0[xX][0-9a-fA-F]+", text):
            number = int(text, 16 if "x" in text.lower() else 10)
            if -(1 << 31) <= number < 1 << 31:
                return number
        raise CupressoError(f'--{name} takes a 32-bit integer, got "{text}".')
    return text


def _obey(common: dict[str, Any], help_text: str) -> None:
    program = Path(sys.argv[0]).name
    if any(common.get(name) for name in ("help", "h", "helpfull", "helpshort")):
        print(help_text)
        raise SystemExit(1)
    if common.get("version"):
        # Scripts read Caffe's line from stdout to learn which interface they have.
        print(f"{program} version 1.0.0", flush=True)
        print(f"Cupresso {__version__}", file=sys.stderr)
        raise SystemExit(0)
    if "minloglevel" in common:
        log.set_min_level(common["minloglevel"])
    folder = common.get("log_dir", os.environ.get("GLOG_log_dir"))  # noqa: SIM112
    if folder and not common.get("logtostderr"):
        log.log_to_folder(folder, program)
