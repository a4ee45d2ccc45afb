"""Turns LLVM IR into machine code in this process."""

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jops.codegen.function import END_OF_DECLARATIONS
from jops.codegen.machine import Machine

PROGRAM = "program"
"""The one name that a kernel exports."""

_lock = threading.RLock()
_libraries = itertools.count()
# Small code reaches its constants within 2 GB. JITLink maps both as one block, but LLVM's
# older linker, the only one on Windows, puts each in any gap of the address space.
_HAS_JITLINK = sys.platform != "win32"


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def _target(triple: str, cpu: str, features: str) -> Any:
    target = _llvm().Target.from_triple(triple)
    model = "small" if _HAS_JITLINK else "large"
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel=model)


def compiled(text: str, machine: Machine, assembly: bool = False) -> Any:
    """An object file for `machine`, which need not be this one, or else its assembly."""
    with _lock:
        llvm, target = _llvm(), _target(machine.triple, machine.cpu, machine.features)
        # A context never frees its constants, so each module has its own.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(target.target_data)
            module.verify()
            # Kernels are written as they should run, so they need little but registers.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(target, llvm.PipelineTuningOptions(1)))
            return target.emit_assembly(module) if assembly else target.emit_object(module)


def kept(owner: Any) -> Any:
    """XLA cannot forget a handler, and its threads may still run one as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


@functools.cache
def _linker() -> Any:
    return kept(_llvm().create_lljit_compiler(use_jit_link=_HAS_JITLINK))


def load(
    text: str, machine: Machine, exports: Sequence[str], imports: Mapping[str, int]
) -> list[int]:
    """The address of each name in `exports`."""
    with _lock:
        library = _llvm().JITLibraryBuilder().add_object_img(compiled(text, machine))
        for symbol, address in imports.items():
            library.import_symbol(symbol, address)
        for symbol in exports:
            library.export_symbol(symbol)
        linked = kept(library.add_current_process().link(_linker(), f"jops{next(_libraries)}"))
        return [linked[symbol] for symbol in exports]


def load_kernels(texts: Sequence[str], machine: Machine) -> list[int]:
    """The address of each one's `PROGRAM`. They may call only LLVM's intrinsics."""
    declarations: dict[str, None] = {}
    definitions = []
    for i, text in enumerate(texts):
        declared, _, defined = text.partition(END_OF_DECLARATIONS)
        declarations |= dict.fromkeys(declared.splitlines())
        definitions.append(defined.replace("@", f"@k{i}.").replace(f"@k{i}.llvm.", "@llvm."))
    exports = [f"k{i}.{PROGRAM}" for i in range(len(texts))]
    return load("\n".join([*declarations, *definitions]), machine, exports, {})
