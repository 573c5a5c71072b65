import logging
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest

from cupresso.errors import CupressoError
from cupresso.tools.entry import run_tool
from cupresso.tools.flags import flag, parse_flags

from support.commands import run_main
from support.platforms import IS_WINDOWS

logger = logging.getLogger("cupresso.test")

PREFIX = r"\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] "


@dataclass(frozen=True)
class Flags:
    solver: str = flag("", "The solver.")
    iterations: int = flag(50, "How many.")
    sigint_effect: str | None = flag(None, "What Ctrl-C does.")
    cpu: bool = flag(False, "Use the CPU.")


def talk(argv):
    parse_flags(Flags, argv, "Usage: tool")
    logger.info("note")
    logger.warning("doubt")


def run(action, *arguments):
    return run_main(lambda: run_tool(action), *arguments)


@pytest.mark.parametrize(
    ("line", "flags", "positionals"),
    [
        ("train --solver=a=b", Flags(solver="a=b"), ["train"]),
        ("-solver a train -iterations=010", Flags(solver="a", iterations=10), ["train"]),
        ("--solver -x --iterations -3", Flags(solver="-x", iterations=-3), []),
        ("--iterations=1 --iterations=0x10", Flags(iterations=16), []),
        ("--sigint-effect stop", Flags(sigint_effect="stop"), []),
        ("--cpu false", Flags(cpu=True), ["false"]),
        ("--cpu --nocpu", Flags(), []),
        ("-cpu=YES", Flags(cpu=True), []),
        ("--cpu --cpu=false", Flags(), []),
        ("- a -- --cpu", Flags(), ["-", "a", "--cpu"]),
        ("-v 2 -logtostderr --noalsologtostderr -stderrthreshold=0 a", Flags(), ["a"]),
    ],
)
def test_gflags_spellings(line, flags, positionals):
    assert parse_flags(Flags, line.split(), "") == (flags, positionals)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--solvr=a", 'Unknown flag "--solvr". Did you mean "--solver"?'),
        ("-iter 3", 'Unknown flag "-iter". Did you mean "--iterations"?'),
        ("--nosolver", "Unknown flag"),
        ("--iterations=1.5", '--iterations takes a 32-bit integer, got "1.5".'),
        ("--iterations=2147483648", "32-bit integer"),
        ("--cpu=maybe", "true or false"),
        ("--solver", "--solver needs a value."),
    ],
)
def test_a_bad_flag_is_one_error_line_and_exit_1(capsys, line, expected):
    assert run(talk, *line.split()) == 1
    (logged,) = capsys.readouterr().err.splitlines()
    assert re.match("E" + PREFIX, logged) and expected in logged


def test_help_lists_the_flags_and_exits_1(capsys):
    assert run(talk, "-help") == 1
    assert re.search(r"(?s)^Usage: tool.*How many\. \(default: 50\)", capsys.readouterr().out)


def test_version_is_that_of_caffes_interface(capsys):
    assert run(talk, "--version") == 0
    assert capsys.readouterr().out == "tool version 1.0.0\n"


def test_log_has_glogs_prefix_and_stays_off_stdout(capsys):
    assert run(talk) == 0
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch(f"I{PREFIX}note\nW{PREFIX}doubt\n", err)


@pytest.mark.parametrize(
    ("variable", "arguments", "letters"),
    [("1", [], "W"), ("3", [], ""), ("2", ["-minloglevel=0"], "IW"), ("3", ["--typo"], "E")],
)
def test_minloglevel_hides_all_but_errors(capsys, monkeypatch, variable, arguments, letters):
    monkeypatch.setenv("GLOG_minloglevel", variable)
    run(talk, *arguments)
    assert "".join(line[0] for line in capsys.readouterr().err.splitlines()) == letters


def test_log_dir_gets_a_copy_of_the_log(capsys, tmp_path):
    run(talk, f"-log_dir={tmp_path}")
    (file,) = tmp_path.glob("tool.*.log.INFO.*")
    assert file.read_text() == capsys.readouterr().err != ""
    assert IS_WINDOWS or (tmp_path / "tool.INFO").samefile(file)


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (CupressoError("50% wrong."), 1, "50% wrong."),
        (PermissionError(13, "Permission denied", "file"), 1, "file: Permission denied."),
        (MemoryError(), 1, "Out of memory."),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_become_exit_codes_with_no_traceback(capsys, error, code, line):
    def fail(argv):
        raise error

    assert run(fail) == code
    assert re.sub("E" + PREFIX, "", capsys.readouterr().err).strip() == line


def test_a_terminal_gets_a_bar_that_clears_for_each_log_line():
    termios = pytest.importorskip("termios")
    script = (
        "import logging; from cupresso.engine.log import *; log_to_stderr()\n"
        "with progress_bar(10, initial=4): logging.getLogger('cupresso').info('note')"
    )
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([sys.executable, "-Pc", script], stderr=terminal, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert re.search(r"(?s)4/10.*\rI\d{4} [^\r]*note\r\n.*4/10", shown)
