"""Compiles a kernel as CuPy would, and reads its machine code with nvdisasm."""

import hashlib
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import files, version
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

from cupresso.backends.cuda.backend import COMPILER_OPTIONS

CACHE = Path(__file__).resolve().parent.parent / ".cache" / "gpu-inspect"
_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
_SHARED_KIB = {80: 164, 90: 228}  # of a multiprocessor, which has 2,048 threads on both
ARCHITECTURES = tuple(_SHARED_KIB)
# The statements that compute a formula's functions, as opposed to fetching its operands.
_FORMULA = re.compile(r"const \w+ value\d+ = (?!reader|loaded|gather|position|result)")
# The compiler may give the loop's own tests a line of the formula, so these never count as its own.
_BOOKKEEPING = "ISETP.NE"


class Instruction(NamedTuple):
    opcode: str  # with its suffixes, as in LDG.E.128
    is_formula: bool
    target: int | None  # of a branch


class Span(tuple[Instruction, ...]):
    """Successive instructions. All count, even those that a predicate or a branch skips."""

    def count_of(self, *families: str) -> int:
        return sum(x.opcode.split(".")[0] in families for x in self)

    @property
    def overhead(self) -> int:
        return sum(not x.is_formula for x in self)

    def has_wide(self, *families: str) -> bool:
        return Span(x for x in self if ".128" in x.opcode).count_of(*families) > 0

    def mix(self, most: int = 6) -> str:
        counts = Counter(x.opcode.split(".")[0] for x in self).most_common(most)
        return " ".join(f"{name} {count}" for name, count in counts)

    def load_widths(self) -> str:
        loads = (x.opcode for x in self if x.opcode.startswith("LDG."))
        copies = (x.opcode for x in self if x.opcode.startswith("LDGSTS"))
        counts = Counter([*map(_bits, loads), *(f"{_bits(x)} async" for x in copies)])
        return ", ".join(f"{count} x {width}" for width, count in sorted(counts.items()))


@dataclass(frozen=True)
class MachineCode:
    architecture: int
    instructions: Span
    registers: int
    shared_bytes: int
    spilled_bytes: int

    @cached_property
    def loops(self) -> list[Span]:
        """Return the body of each backward branch, the shortest first."""
        ends = {
            x.target: n
            for n, x in enumerate(self.instructions)
            if x.target is not None and x.target < n
        }
        return sorted((Span(self.instructions[a : z + 1]) for a, z in ends.items()), key=len)

    @cached_property
    def main_loop(self) -> Span:
        """Return the loop with the most products, or else the shortest that moves global memory."""
        products = max(self.loops, key=lambda x: x.count_of("HMMA", "FFMA"), default=Span())
        if products.count_of("BAR") and products.count_of("HMMA", "FFMA") >= 16:
            return products
        return next((x for x in self.loops if x.count_of("LDG", "STG")), Span())

    @cached_property
    def narrow_stores(self) -> Span:
        """Return the end of a map, which a thread reaches only in place of its 128-bit stores."""
        code = self.instructions
        last = max((n for n, x in enumerate(code) if x.opcode == "STG.E.128"), default=len(code))
        start = next((n + 1 for n in range(last, len(code)) if code[n].opcode == "EXIT"), len(code))
        returns = any(x.target is not None and x.target < start for x in code[start:])
        return Span() if returns else Span(code[start:])

    def occupancy(self, threads: int) -> float:
        """Return the share of a multiprocessor's threads that can be resident."""
        by_registers = 65536 // (-(-self.registers // 8) * 8 * threads)
        by_memory = _SHARED_KIB[self.architecture] * 1024 // (self.shared_bytes + 1024)
        return min(by_registers, by_memory, 32, 2048 // threads) * threads / 2048


def machine_code(source: str, architecture: int) -> MachineCode:
    options = [*COMPILER_OPTIONS, *_CUPY_OPTIONS, f"-arch=sm_{architecture}"]
    options += ["-lineinfo", "--ptxas-options=-v"]
    key = source, options, nvrtc.nvrtcVersion()[1:], version("nvidia-cuda-nvdisasm")
    path = CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    if not path.exists():
        cubin, log = _compile(source, options)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps([log, _disassemble(cubin)]))
        path.with_suffix(".part").replace(path)
    log, listing = json.loads(path.read_text())

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, log)))

    usage = total(r"(\d+) registers"), total(r"(\d+) bytes smem"), total(r"(\d+) bytes stack")
    return MachineCode(architecture, parse(listing, source), *usage)


def parse(listing: Iterable[str], source: str) -> Span:
    """Return the instructions, without padding and the slow paths of division and roots."""
    formula = {n for n, line in enumerate(source.splitlines(), 1) if _FORMULA.search(line)}
    found, labels, lines, is_new = list[tuple[str, bool, str]](), dict[str, int](), set[int](), True
    for text in listing:
        if text.startswith("//##"):  # There is one for each level of inlining.
            lines = set() if is_new else lines
            lines.update(map(int, re.findall(r'kernel\.cu", line (\d+)', text)))
            is_new = False
        elif text.startswith("$") and text.endswith(":"):
            break
        elif text.endswith(":"):
            labels[text[:-1]] = len(found)
        elif match := re.match(r"/\*\w+\*/\s+(?:@\S+\s+)?([\w.]+)(?:.*`\((\S+)\))?", text):
            is_new = True
            if match[1] != "NOP":
                label = match[2] if match[1].startswith("BRA") else ""
                is_own = not (formula.isdisjoint(lines) or match[1].startswith(_BOOKKEEPING))
                found.append((match[1], is_own, label))
    return Span(Instruction(opcode, own, labels.get(label)) for opcode, own, label in found)


def _bits(opcode: str) -> str:
    return next(iter(re.findall(r"\.[US]?(8|16|64|128)\b", opcode)), "32")


def _compile(source: str, options: Sequence[str]) -> tuple[bytearray, str]:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC fails:\n{log.decode()}")
    nvrtc.nvrtcGetCUBIN(program, cubin := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    return cubin, log.decode()


def _disassemble(cubin: bytearray) -> list[str]:
    (program,) = (x.locate() for x in files("nvidia-cuda-nvdisasm") or () if x.stem == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(program), "--print-code", "--print-line-info-inline", "--no-dataflow"]
        listing = subprocess.check_output([*command, file.name], text=True)
    return [" ".join(line.split()) for line in listing.splitlines()]
