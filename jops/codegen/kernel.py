"""A kernel's arrays and phases, and the custom call that runs them."""

import ctypes
import dataclasses
import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jops.codegen import compiler, machine, runtime
from jops.codegen.control import unravel
from jops.codegen.function import Module, writing
from jops.codegen.storage import DTYPES, itemsize
from jops.codegen.values import FLOAT, INDEX, Index, Value
from jops.codegen.views import CHECK, View

_HANDLER = "jops_handler"
# About as long as it takes to wake a thread. One of XLA's is still awake from the last kernel.
_CYCLES_PER_WORKER, _CYCLES_FOR_TWO = 60_000, 12_000

_registered: set[str] = set()
_registering = threading.Lock()


def workers_for(cycles: float) -> int:
    """How many threads a job of this many cycles on one core repays."""
    workers = max(cycles // _CYCLES_PER_WORKER, 1) + (cycles > _CYCLES_FOR_TWO)
    return int(min(workers, machine.current().workers))


class Kernel:
    """Its arrays are declared in the order of the call, and its phases in that of time.

    With `is_prepared`, the phases of `preparing` are a program of their own, which is
    run once. Its results are this one's last inputs.
    """

    def __init__(self, name: str, workers: int, is_prepared: bool = False) -> None:
        self.name, self.workers = name, workers
        self._main = self._part = _Part(name)
        self._preparation = _Part(f"{name}_preparation") if is_prepared else None
        self._inputs = 0
        self._bytes = {"shared": 0, "scratch": 0}

    def _buffer(self, number: int) -> str:
        self._part.used.add(number)
        entry = writing().at_entry(f"getelementptr ptr, ptr %p0, i64 {number}")
        return writing().at_entry(f"load ptr, ptr {entry}")

    def input(self, shape: Sequence[int], element: str = FLOAT) -> View:
        number, self._inputs = self._inputs, self._inputs + 1
        return View.of(lambda: self._buffer(number), shape, element)

    def output(self, shape: Sequence[int], element: str = FLOAT) -> View:
        number = self._main.add_output(shape, element)
        return View.of(lambda: self._buffer(number), shape, element)

    def _allocate(self, space: str, shape: Sequence[int], element: str) -> View:
        start, size = self._bytes[space], math.prod(shape) * itemsize(element)
        self._bytes[space] += -(-size // runtime.ALIGNMENT) * runtime.ALIGNMENT

        def address() -> str:
            base = "%p1" if space == "scratch" else self._buffer(runtime.SHARED)
            return writing().at_entry(f"getelementptr i8, ptr {base}, i64 {start}")

        return View.of(address, shape, element)

    def shared(self, shape: Sequence[int], element: str = FLOAT) -> View:
        """Memory that one phase writes for a later one."""
        return self._allocate("shared", shape, element)

    def prepared(self, shape: Sequence[int]) -> View:
        """Memory that a phase of `preparing` writes. Declare it after all inputs."""
        if not self._preparation:
            return self.shared(shape)
        written, read = self._preparation.add_output(shape, FLOAT), self._inputs
        self._inputs += 1
        return View.of(
            lambda: self._buffer(read if self._part is self._main else written), shape, FLOAT
        )

    def scratch(self, shape: Sequence[int], element: str = FLOAT) -> View:
        """Memory that each worker has to itself. It starts with any contents."""
        return self._allocate("scratch", shape, element)

    def table(self, size: int) -> View:
        """Scratch for the offsets of a `Listing`."""
        return self.scratch((size,), INDEX)

    def parallel(self, *counts: int) -> Iterator[tuple[Index, ...]]:
        """A phase: a loop over a grid of items. It starts when the one before has ended."""
        part = self._part
        with part.module.function(f"phase{len(part.items)}", "void", ["ptr", "ptr", INDEX]):
            part.items.append(math.prod(counts))
            yield unravel(Value("%p2", INDEX), counts)

    def preparing(self, *counts: int) -> Iterator[tuple[Index, ...]]:
        """A phase that reads only weights."""
        self._part = self._preparation or self._main
        yield from self.parallel(*counts)
        self._part = self._main

    def finish(self) -> "Program":
        program, first = self._program(self._main), self._preparation
        if first and first.items:
            return dataclasses.replace(program, preparation=self._program(first))
        return program

    def _program(self, part: "_Part") -> "Program":
        assert self._inputs + len(part.outputs) < runtime.MOST_OPERANDS
        workers, checked = min(self.workers, max(part.items)), machine.current().checked
        shared, scratch = self._bytes["shared"], self._bytes["scratch"]
        size = shared + workers * scratch + runtime.ALIGNMENT
        results = (*part.outputs, jax.ShapeDtypeStruct((size // 4,), np.float32))
        sizes = ", ".join(f"i64 {each.size * each.dtype.itemsize}" for each in results)
        part.module.define(f"@sizes = internal constant [{len(results)} x i64] [{sizes}]")
        fields = [f"i64 {n}" for n in (workers, shared, scratch)]
        fields += [
            "ptr @fault" if checked else "ptr null",
            "ptr @sizes",
            f"i64 {len(part.items)}",
        ]
        fields += [f for i, n in enumerate(part.items) for f in (f"ptr @phase{i}", f"i64 {n}")]
        types = ", ".join(field.split()[0] for field in fields)
        part.module.define(f"@program = internal constant {{{types}}} {{{', '.join(fields)}}}")
        part.module.define(_CALL_RUNTIME + _CHECK_ADDRESS * checked)
        return Program(part.name, str(part.module), results, frozenset(part.used))


class _Part:
    """What is being written of one program."""

    def __init__(self, name: str) -> None:
        self.name, self.module = name, Module()
        self.outputs: list[jax.ShapeDtypeStruct] = []
        self.items: list[int] = []
        self.used: set[int] = set()

    def add_output(self, shape: Sequence[int], element: str) -> int:
        self.outputs.append(jax.ShapeDtypeStruct(tuple(shape), DTYPES[element]))
        return runtime.MOST_OPERANDS + len(self.outputs) - 1


_CALL_RUNTIME = f"""
declare ptr @{runtime.ENTRY}(ptr, ptr)
define ptr @{_HANDLER}(ptr %frame) nounwind {{
  %error = call ptr @{runtime.ENTRY}(ptr %frame, ptr @program)
  ret ptr %error
}}"""
# An access that is out of bounds sets the flag, and goes to spare memory instead.
_CHECK_ADDRESS = f"""
@fault = internal global i64 0
@spare = internal global [64 x i64] zeroinitializer
define internal ptr @{CHECK}(ptr %at, i64 %bytes, ptr %base, i64 %size) nounwind {{
  %address = ptrtoint ptr %at to i64
  %first = ptrtoint ptr %base to i64
  %start = sub i64 %address, %first
  %end = add i64 %start, %bytes
  %early = icmp slt i64 %start, 0
  %late = icmp sgt i64 %end, %size
  %outside = or i1 %early, %late
  %touches = icmp sgt i64 %bytes, 0
  %wrong = and i1 %outside, %touches
  br i1 %wrong, label %refuse, label %allow
allow:
  ret ptr %at
refuse:
  store i64 1, ptr @fault
  ret ptr @spare
}}"""


@dataclasses.dataclass(frozen=True)
class Program:
    """A written kernel. Its last result is its workspace, which XLA counts and reuses."""

    name: str
    text: str
    results: tuple[jax.ShapeDtypeStruct, ...]
    used: frozenset[int]
    """The numbers of the inputs that it reads, among others."""
    preparation: "Program | None" = None

    def load(self) -> Callable[..., Sequence[jax.Array]]:
        """Compiles it, and gives a function of arrays that holds no more than its name."""
        target, results, used = machine.current(), self.results, self.used
        # JAX's persistent cache keeps the name, so the name must stand for the code.
        identity = f"{self.text}{target.triple}{target.cpu}{target.features}"
        name = f"jops_{self.name}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
        with _registering:
            if name not in _registered:
                address = compiler.load(name, self.text, _HANDLER, target)
                handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
                _registered.add(name)

        def run(*inputs: jax.Array) -> Sequence[jax.Array]:
            # Memory that a checked kernel reads before it writes spoils its result.
            spoilt = [_spoilt(each) for each in results if target.checked]
            aliases = {len(inputs) + i: i for i in range(len(spoilt))}
            call = jax.ffi.ffi_call(name, results, input_output_aliases=aliases)
            # An array that is not read need not be computed, or stored with the program.
            given = (x if i in used else np.float32(0) for i, x in enumerate(inputs))
            # XLA reads a constant an element at a time, and the more slowly for each axis.
            flat = (x.ravel() if isinstance(x, np.ndarray) else x for x in given)
            return call(*flat, *spoilt)[:-1]

        return run


def _spoilt(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.full(like.shape, -1, f"int{8 * like.dtype.itemsize}").view(like.dtype)
