"""Compiles kernels to object files, keeps those on disk, and loads them into this process."""

import hashlib
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from ...cache import read_entry, write_entry
from ..codegen.kernel import Arguments, Kernel
from ..codegen.llvm_ir import Module
from ..machine import Machine

# Kernels take their formulas and geometry from the rest of `backends`, and from nowhere else.
_SOURCES = Path(__file__).parents[2]


class Compiler:
    def __init__(self, machine: Machine) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self.machine = machine
        self._target = self._target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine())
        self._lock = lock = threading.Lock()
        if hasattr(os, "register_at_fork"):  # A child must not inherit a held lock.
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )
        self._addresses: dict[tuple[Kernel, tuple[str, ...], tuple[str, ...]], int] = {}
        self._salt = hashlib.sha256(f"{machine}{llvmlite.__version__}".encode())
        for source in sorted(_SOURCES.rglob("*.py")):
            self._salt.update(source.read_bytes())

    @property
    def kernel_count(self) -> int:
        """Return how many distinct kernels this process has needed."""
        return len(self._addresses)

    def address(
        self, kernel: Kernel, names: Sequence[str] = (), bfloat16: Sequence[str] = ()
    ) -> int:
        """Return the address of the kernel's code, for arguments in the order of `names`."""
        key = (kernel, tuple(names), tuple(bfloat16))
        with self._lock:
            if key not in self._addresses:
                digest = self._salt.copy()
                digest.update(repr(key).encode())
                symbol = f"{type(kernel).__name__}_{digest.hexdigest()[:32]}"
                binary = read_entry(symbol)
                if binary is None:
                    binary = self._target.emit_object(
                        self.optimised(kernel, names, symbol, bfloat16)
                    )
                    write_entry(symbol, binary)
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
                self._engine.finalize_object()
                self._addresses[key] = self._engine.get_function_address(symbol)
            return self._addresses[key]

    def optimised(
        self, kernel: Kernel, names: Sequence[str], symbol: str, bfloat16: Sequence[str] = ()
    ) -> llvm.ModuleRef:
        source = Module(symbol, self.machine.has_bfloat16)
        kernel.emit(source.main, Arguments(source.main, names, bfloat16), self.machine)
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
