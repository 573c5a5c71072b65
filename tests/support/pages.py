"""Follows a page of the manual as a reader would: it saves the files and runs the commands.

The paragraph before a code block says what to do with it:

- If it ends in "as `PATH`:", the block is saved there.
- If it ends in "to the end of `PATH`:", the block is appended.
- If it ends in "below the line `LINE` in `PATH`:", the block is inserted.
- A block of `sh` is run. It must succeed, unless the paragraph says that it fails.
- A block of `text` shows output of the commands before it. Its numbers may differ, and "..."
  stands for any text.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Block:
    lead: str  # the paragraph before it
    language: str
    code: str


def blocks_of(page):
    parts = re.split(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text("utf-8"))
    leads = [" ".join(text.strip().split("\n\n")[-1].split()) for text in parts[:-1:3]]
    return [Block(*each) for each in zip(leads, parts[1::3], parts[2::3], strict=True)]


class Reader:
    """`output` is all that the commands have printed so far."""

    def __init__(self, folder, **variables):
        self.folder, self.output, self._latest = Path(folder), "", ""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._environment = os.environ | {"PATH": path} | variables

    def follow(self, block):
        if block.language == "sh":
            self.run(block.code, fails=" fails" in block.lead)
        elif block.language == "text":
            self._check_output(block.code)
        else:
            self._edit(block)

    def run(self, commands, fails=False):
        with tempfile.NamedTemporaryFile("r") as last_folder:
            result = subprocess.run(
                ["bash", "-ec", f"trap 'pwd > {last_folder.name}' EXIT\n{commands}"],
                cwd=self.folder,
                env=self._environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.folder = Path(last_folder.read().strip())
        assert bool(result.returncode) == fails, commands + result.stdout[-4000:]
        self._latest = result.stdout
        self.output += result.stdout

    def _check_output(self, shown):
        printed = _without_numbers(self._latest)
        for line in _without_numbers(shown).splitlines():
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(pattern, printed), f"{line!r} is not in:\n{self._latest[-4000:]}"

    def _edit(self, block):
        found = re.search(r"(as|to the end of|below the line `(.+)` in) `([^`]+)`:$", block.lead)
        assert found, f"The page does not say where this belongs:\n{block.code}"
        action, line, path = found[1], found[2], self.folder / found[3]
        if action == "as":
            text = block.code
        elif line is None:
            gap = "\n\n" if path.suffix == ".py" else "\n"
            text = path.read_text("utf-8") + gap + block.code
        else:
            before, after = path.read_text("utf-8").split(f"\n{line}\n")
            text = f"{before}\n{line}\n{block.code}{after}"
        path.write_text(text, "utf-8")


def _without_numbers(text):
    return re.sub(r"[ \t]+", " ", re.sub(r"\d[\d.,]*\d|\d", "0", text))
