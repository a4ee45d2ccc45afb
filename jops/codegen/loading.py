"""Makes kernels known to XLA at once, while other threads compile them and pack their weights.

XLA waits for an instance when it has all but finished compiling the program that calls it.
"""

import collections
import ctypes
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import c_int64
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jops.codegen import compiler, ffi, instances, machine, runtime

_lock = threading.RLock()
_codes: dict[str, "Code"] = {}
_waiting: dict[machine.Machine, list[tuple[str, Future[int]]]] = collections.defaultdict(list)
_compiling = threading.Lock()
_instances: weakref.WeakValueDictionary[int, "Instance"] = weakref.WeakValueDictionary()
# A finalizer may take this lock on any thread, so its holder waits for nothing else.
_finding = threading.RLock()
_addresses: dict[int, int] = {}


@functools.cache
def _runtime() -> dict[str, Any]:
    """The functions of `runtime` and `instances`, by their names."""
    type_id = compiler.kept(c_int64())
    # A callback with Python code in it would raise a pending KeyboardInterrupt into XLA.
    find = compiler.kept(ctypes.CFUNCTYPE(ctypes.c_void_p, c_int64)(_addresses.get))
    imports = {instances.TYPE_ID: ctypes.addressof(type_id), instances.FIND: _address_of(find)}
    arities = {"create": 0, "start": 3, "release": 1, "instantiate": 1, "execute": 1}
    text, names = str(runtime.write(machine.host())), [f"jops_{name}" for name in arities]
    addresses = compiler.load(text, machine.host(), names, imports)
    functions = {
        name: ctypes.CFUNCTYPE(c_int64, *[c_int64] * count)(address)
        for (name, count), address in zip(arities.items(), addresses, strict=True)
    }
    info = ffi.TypeInfo(ctypes.sizeof(ffi.TypeInfo), None, _address_of(functions["release"]))
    parts: Any = {"type_id": type_id, "type_info": compiler.kept(info)}
    parts = {key: jax.ffi.pycapsule(ctypes.pointer(each)) for key, each in parts.items()}
    jax.ffi.register_ffi_type("jops_instance", parts, platform="cpu")
    return functions


def _address_of(function: Any) -> Any:
    return ctypes.cast(function, ctypes.c_void_p).value


def _in_background(function: Callable[..., None], *arguments: Any) -> None:
    # An executor would refuse work once the main thread has ended, though others go on.
    threading.Thread(target=function, args=arguments, name="jops", daemon=False).start()


def _compile_waiting(target: machine.Machine) -> None:
    """All at once, since each call into LLVM is followed by a wait for Python's lock."""
    with _compiling:
        with _lock:
            waiting = _waiting.pop(target, [])
        if not waiting:
            return
        texts, futures = zip(*waiting, strict=True)
        try:
            addresses = compiler.load_kernels(texts, target)
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, address in zip(futures, addresses, strict=True):
                future.set_result(address)


class Code:
    """A kernel under its name. `program` is the address of its `instances.Program`."""

    def __init__(self, name: str, text: str, target: machine.Machine) -> None:
        self.name = name
        self.program: Future[int] = Future()
        stages = ("instantiate", "execute")
        handlers: Any = {stage: jax.ffi.pycapsule(_runtime()[stage]) for stage in stages}
        jax.ffi.register_ffi_target(name, handlers, platform="cpu")
        _waiting[target].append((text, self.program))
        _in_background(_compile_waiting, target)

    @classmethod
    def of(cls, kind: str, text: str) -> "Code":
        target = machine.current()
        # JAX's persistent cache keeps the name, so the name must stand for the code.
        identity = f"{text}{target.triple}{target.cpu}{target.features}"
        name = f"jops_{kind}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
        with _lock:
            if name not in _codes:
                _codes[name] = cls(name, text, target)
            return _codes[name]

    @functools.cached_property
    def alone(self) -> "Instance":
        """With no fixed weights."""
        return self.instance(None)

    def instance(self, weights: np.ndarray | None) -> "Instance":
        identity = hashlib.sha256(self.name.encode())
        if weights is not None:
            # The caller is free to change its array while this one is being packed.
            flat = weights.flatten() if weights.flags.writeable else weights.ravel()
            weights = flat.view(np.uint8)
            identity.update(weights.data)
        key = int.from_bytes(identity.digest()[:8], signed=True)
        with _lock:
            instance = _instances[key] = _instances.get(key) or Instance(key, self, weights)
        return instance


class Instance:
    """XLA can find it by its `key` for as long as this object lives."""

    def __init__(self, key: int, code: Code, weights: np.ndarray | None) -> None:
        self.key, self._address = key, _runtime()["create"]()
        weakref.finalize(self, _forget, key, self._address).atexit = False
        _in_background(self._start, code, weights)
        with _finding:
            _addresses[key] = self._address

    def _start(self, code: Code, weights: np.ndarray | None) -> None:
        program, address = instances.FAILED, 0 if weights is None else weights.ctypes.data
        try:
            program = code.program.result()
        finally:
            _runtime()["start"](self._address, program, address)

    def kept_by(self, x: jax.Array) -> jax.Array:
        """`x`, in a program that keeps this object until it has been compiled."""
        # JAX's caches would keep a parameter that is not callable after the program has gone.
        return _keep_p.bind(x, owner=lambda: self)


def _forget(key: int, address: int) -> None:
    with _finding:
        if _addresses.get(key) == address:
            del _addresses[key]
    _runtime()["release"](address)


def _keep(ctx: mlir.LoweringRuleContext, x: Any, owner: Callable[[], Instance]) -> list[Any]:
    ctx.module_context.add_keepalive(owner())
    # `custom_partitioning` compiles this module, but drops what it was asked to keep.
    if "tmp_xla_computation" in str(ctx.module_context.module.operation.attributes["sym_name"]):
        compiler.kept(owner())
    return [x]


_keep_p = Primitive("jops_keep")
_keep_p.def_impl(lambda x, owner: x)
_keep_p.def_abstract_eval(lambda x, owner: x)
mlir.register_lowering(_keep_p, _keep)
