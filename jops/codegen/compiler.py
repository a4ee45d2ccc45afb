"""Turns LLVM IR into machine code in this process."""

import ctypes
import functools
import sys
import threading
from typing import Any

from jops.codegen import runtime
from jops.codegen.machine import Machine, host

_lock = threading.RLock()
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


def _kept(owner: Any) -> Any:
    """XLA cannot forget a handler, and its threads may still run one as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


@functools.cache
def _linker() -> Any:
    return _kept(_llvm().create_lljit_compiler(use_jit_link=_HAS_JITLINK))


def _linked(name: str, code: bytes, entry: str, **imports: int) -> int:
    library = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in imports.items():
        library.import_symbol(symbol, address)
    return _kept(library.export_symbol(entry).link(_linker(), name))[entry]


@functools.cache
def _runtime() -> int:
    return _linked("runtime", compiled(str(runtime.write(host())), host()), runtime.ENTRY)


def load(name: str, text: str, entry: str, machine: Machine) -> int:
    """The address of the function `entry`, which may call the runtime."""
    with _lock:
        return _linked(name, compiled(text, machine), entry, **{runtime.ENTRY: _runtime()})
