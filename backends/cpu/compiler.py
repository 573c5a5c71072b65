"""Compiles kernels to object files, keeps those on disk, and loads them into this process."""

import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from .ir import Module
from .kernel import Arguments, Kernel
from .machine import Machine

log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("CUPRESSO_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cupresso"


class Compiler:
    def __init__(self, machine: Machine) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self.machine = machine
        self._target = self._target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine())
        self._lock = lock = threading.Lock()
        if hasattr(os, "register_at_fork"):  # or a child could inherit the lock held, for ever
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )
        self._addresses: dict[tuple[Kernel, tuple[str, ...]], int] = {}
        self._salt = hashlib.sha256(f"{machine}{llvmlite.__version__}".encode())
        for source in sorted(Path(__file__).parent.glob("*.py")):
            self._salt.update(source.read_bytes())

    @property
    def kernel_count(self) -> int:
        """How many distinct kernels this process has needed."""
        return len(self._addresses)

    def address(self, kernel: Kernel, names: Sequence[str] = ()) -> int:
        """Where the code of `kernel` is, for a block of arguments in the order of `names`."""
        key = (kernel, tuple(names))
        with self._lock:
            if key not in self._addresses:
                digest = self._salt.copy()
                digest.update(repr(key).encode())
                symbol = f"{type(kernel).__name__}_{digest.hexdigest()[:32]}"
                path = cache_folder() / f"{symbol}.bin"
                binary = _read_entry(path)
                if binary is None:
                    binary = self._target.emit_object(self.optimised(kernel, names, symbol))
                    _write_entry(path, binary)
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
                self._engine.finalize_object()
                self._addresses[key] = self._engine.get_function_address(symbol)
            return self._addresses[key]

    def optimised(self, kernel: Kernel, names: Sequence[str], symbol: str) -> llvm.ModuleRef:
        source = Module(symbol)
        kernel.emit(source.main, Arguments(source.main, names), self.machine)
        module = llvm.parse_assembly(source.text())
        module.triple, module.data_layout = self.machine.triple, str(self._target.target_data)
        module.verify()
        # The kernels are vectorised and unrolled already; more of either only costs compile time.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._target, options)
        builder.getModulePassManager().run(module, builder)
        return module

    def _target_machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_triple(self.machine.triple).create_target_machine(
            cpu=self.machine.processor, features=self.machine.features, opt=2, jit=True
        )


@cache
def compiler_for(machine: Machine) -> Compiler:
    return Compiler(machine)


def _read_entry(path: Path) -> bytes | None:
    """None if missing or damaged: LLVM would abort on a broken object file, or run it."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, binary = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write_entry(path: Path, binary: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
        os.replace(file.name, path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@cache
def _warn_once(folder: Path, reason: str) -> None:
    log.warning(
        "Cannot keep compiled kernels in %s (%s), so each start compiles them again. "
        "Set CUPRESSO_CACHE_DIR to a folder that you can write to.",
        folder,
        reason,
    )
