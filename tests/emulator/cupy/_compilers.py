"""Builds kernels with g++ to run them, and with NVRTC to see that a GPU would take them."""

import fcntl
import hashlib
import re
import subprocess
from functools import cache
from pathlib import Path

from ._machine import Fault

_FOLDER = Path(__file__).resolve().parent.parent
_CACHE = _FOLDER.parent.parent / ".cache" / "emulator"

_COMMON = ["-std=c++20", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-strict-aliasing"]
_KERNEL = [
    "-nostdlib",  # which also keeps out the sanitizers' own libraries
    "-fvisibility=hidden",
    "-fno-stack-protector",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-Werror=missing-field-initializers",
    "-Werror=narrowing",
    "-Werror=return-type",
    "-Werror=uninitialized",
    "-Wno-maybe-uninitialized",  # g++ cannot see that a Reader loads either first or in each round.
]
_CHECKED = [
    "-O1",
    "-fsanitize=thread,bounds-strict,alignment,signed-integer-overflow,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "-fno-tree-sra",  # A vector stays one access, as on a card, for the count of conflicts.
    "--param=tsan-instrument-func-entry-exit=0",
]
_UNCHECKED = ["-O2", "-fpeel-loops"]

# What CuPy adds to a module's own options.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@cache
def build_scheduler():
    # A fortified longjmp refuses to switch stacks.
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition"]
    return _build_with_gcc((_FOLDER / "scheduler.cpp").read_text(), flags, [])


def build_kernel(code, name, parameter_types, checked, capability):
    arguments = ", ".join(
        f"*static_cast<{type_name}*>(arguments[{number}])"
        for number, type_name in enumerate(parameter_types)
    )
    source = f"""{(_FOLDER / "dialect.h").read_text()}
#line 1 "{name}.cu"
{code}
extern "C" __attribute__((visibility("default"), no_sanitize("thread", "undefined")))
void emulator_entry(void** arguments) {{
  {name}({arguments});
}}
"""
    flags = _KERNEL + (_CHECKED if checked else _UNCHECKED)
    flags += [f"-D__CUDA_ARCH__={capability[0]}{capability[1]}0"]
    return _build_with_gcc(source, flags, [build_scheduler()])


def check_with_nvrtc(code, options, architecture):
    """Fails unless `code` compiles with no warning and keeps its variables in registers."""
    options = [*options, *CUPY_OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v"]

    def build(path):
        path.write_text(_compile_with_nvrtc(code, options))

    log = _cached([code, options, _nvrtc_version()], ".log", build).read_text()
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    if "warning" in log or not usage:
        raise Fault(f"NVRTC complains for sm_{architecture}:\n{log}")
    if any(map(int, usage)):
        raise Fault(f"a kernel spills to local memory on sm_{architecture}:\n{log}")


def _compile_with_nvrtc(code, options):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    encoded = [option.encode() for option in options]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
    buffer = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, buffer)
    nvrtc.nvrtcDestroyProgram(program)
    log = buffer.decode().rstrip("\0")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Fault(f"NVRTC fails with {' '.join(options)}:\n{log}")
    return log


@cache
def _nvrtc_version():
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def _build_with_gcc(source, flags, libraries):
    def build(path):
        command = ["g++", *_COMMON, *flags, "-xc++", "-", "-xnone", *libraries, "-lm", "-o", path]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise Fault(f"g++ fails:\n{result.stderr}")

    return str(_cached([source, _COMMON, flags, libraries], ".so", build))


def _cached(key, suffix, build):
    """The file that `build(path)` makes. Of several processes one builds it, and the rest wait."""
    path = _CACHE / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        lock_path, unfinished = path.with_suffix(".lock"), path.with_suffix(".part")
        with open(lock_path, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                build(unfinished)
                unfinished.replace(path)
            lock_path.unlink(missing_ok=True)
    return path
