"""A kernel's arrays and phases, and the custom call that runs them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.codegen import compiler, instances, loading, machine
from jops.codegen.control import unravel
from jops.codegen.function import Module, writing
from jops.codegen.instances import ALIGNMENT, MOST_OPERANDS, PREPARED, SHARED, WEIGHTS
from jops.codegen.storage import DTYPES, itemsize
from jops.codegen.values import FLOAT, INDEX, Index, Value
from jops.codegen.views import CHECK, View

_SCRATCH = None
"""It is a parameter of each phase, where other memory has a number among the buffers."""
# About as long as it takes to wake a thread. One of XLA's is still awake from the last kernel.
_CYCLES_PER_WORKER, _CYCLES_FOR_TWO = 60_000, 12_000


def workers_for(cycles: float) -> int:
    """How many threads a job of this many cycles on one core repays."""
    workers = max(cycles // _CYCLES_PER_WORKER, 1) + (cycles > _CYCLES_FOR_TWO)
    return int(min(workers, machine.current().workers))


class Kernel:
    """Its arrays are declared in the order of the call, and its phases in that of time.

    If it `has_fixed_weights`, the phases of `preparing` are run once, ahead of all calls.
    """

    def __init__(self, name: str, workers: int, has_fixed_weights: bool = False) -> None:
        self.name, self.workers, self._has_fixed_weights = name, workers, has_fixed_weights
        self._module = Module()
        self._inputs, self._weight_bytes = 0, 0
        self._outputs: list[jax.ShapeDtypeStruct] = []
        self._bytes: dict[int | None, int] = dict.fromkeys((SHARED, PREPARED, _SCRATCH), 0)
        self._each_call = self._part = _Part()
        self._once = _Part()

    def _buffer(self, number: int | None) -> str:
        if number is _SCRATCH:
            return "%p1"
        self._part.used.add(number)
        entry = writing().at_entry(f"getelementptr ptr, ptr %p0, i64 {number}")
        return writing().at_entry(f"load ptr, ptr {entry}")

    def input(self, shape: Sequence[int], element: str = FLOAT) -> View:
        number, self._inputs = self._inputs, self._inputs + 1
        return View.of(lambda: self._buffer(number), shape, element)

    def weights(self, shape: Sequence[int], element: str = FLOAT) -> View:
        """An input, unless they are fixed."""
        if not self._has_fixed_weights:
            return self.input(shape, element)
        self._weight_bytes = math.prod(shape) * itemsize(element)
        return View.of(lambda: self._buffer(WEIGHTS), shape, element)

    def output(self, shape: Sequence[int], element: str = FLOAT) -> View:
        number = MOST_OPERANDS + len(self._outputs)
        self._outputs.append(jax.ShapeDtypeStruct(tuple(shape), DTYPES[element]))
        return View.of(lambda: self._buffer(number), shape, element)

    def _allocate(self, space: int | None, shape: Sequence[int], element: str) -> View:
        start, size = self._bytes[space], math.prod(shape) * itemsize(element)
        self._bytes[space] += -(-size // ALIGNMENT) * ALIGNMENT

        def address() -> str:
            return writing().at_entry(
                f"getelementptr i8, ptr {self._buffer(space)}, i64 {start}"
            )

        return View.of(address, shape, element)

    def shared(self, shape: Sequence[int], element: str = FLOAT) -> View:
        """Memory that one phase writes for a later one."""
        return self._allocate(SHARED, shape, element)

    def prepared(self, shape: Sequence[int]) -> View:
        """Memory that a phase of `preparing` writes."""
        return self._allocate(PREPARED if self._has_fixed_weights else SHARED, shape, FLOAT)

    def scratch(self, shape: Sequence[int], element: str = FLOAT) -> View:
        """Memory that each worker has to itself. It starts with any contents."""
        return self._allocate(_SCRATCH, shape, element)

    def table(self, size: int) -> View:
        """Scratch for the offsets of a `Listing`."""
        return self.scratch((size,), INDEX)

    def parallel(self, *counts: int) -> Iterator[tuple[Index, ...]]:
        """A phase: a loop over a grid of items. It starts when the one before has ended."""
        name = f"phase{next(self._module.numbers)}"
        self._part.phases[name] = math.prod(counts)
        with self._module.function(name, "void", ["ptr", "ptr", INDEX]):
            yield unravel(Value("%p2", INDEX), counts)

    def preparing(self, *counts: int) -> Iterator[tuple[Index, ...]]:
        """A phase that reads only weights."""
        self._part = self._once if self._has_fixed_weights else self._each_call
        yield from self.parallel(*counts)
        self._part = self._each_call

    def finish(self) -> "Program":
        assert self._inputs + len(self._outputs) < MOST_OPERANDS
        main, module, checked = self._each_call, self._module, machine.current().checked
        workers = min(self.workers, max(main.phases.values()))
        size = self._bytes[SHARED] + workers * self._bytes[_SCRATCH] + ALIGNMENT
        results = (*self._outputs, jax.ShapeDtypeStruct((size // 4,), np.float32))
        sizes = ", ".join(f"i64 {each.size * each.dtype.itemsize}" for each in results)
        module.define(f"@sizes = internal constant [{len(results)} x i64] [{sizes}]")
        header = {
            "workers": workers,
            "shared_bytes": self._bytes[SHARED],
            "scratch_bytes": self._bytes[_SCRATCH],
            "prepared_bytes": self._bytes[PREPARED],
            "kept_bytes": self._weight_bytes * (WEIGHTS in main.used),
            "fault": "@fault" if checked else "null",
            "sizes": "@sizes",
            "preparing": len(self._once.phases),
            "count": len(main.phases),
        }
        values = [header[name] for name in instances.FIELDS]
        for name, items in (main.phases | self._once.phases).items():
            values += [f"@{name}", items]
        types = ["ptr" if isinstance(value, str) else INDEX for value in values]
        fields = ", ".join(f"{kind} {value}" for kind, value in zip(types, values, strict=True))
        module.define(f"@{compiler.PROGRAM} = constant {{{', '.join(types)}}} {{{fields}}}")
        module.define(_CHECK_ADDRESS * checked)
        return Program(
            self.name, str(module), results, frozenset(main.used), self._weight_bytes
        )


@dataclasses.dataclass
class _Part:
    """The items in each of some phases, and the numbers of the buffers that those use."""

    phases: dict[str, int] = dataclasses.field(default_factory=dict)
    used: set[int] = dataclasses.field(default_factory=set)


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
    weight_bytes: int
    """Those of its fixed weights."""

    def load(self) -> Callable[..., Sequence[jax.Array]]:
        """Starts to compile it, and gives a function of arrays that does not hold its text.

        Fixed weights are that function's second array, and must be NumPy's.
        """
        code, is_checked = loading.Code.of(self.name, self.text), machine.current().checked
        results, used, weight_bytes = self.results, self.used, self.weight_bytes

        def run(*arrays: Any) -> Sequence[jax.Array]:
            inputs = list(arrays)
            if weight_bytes:
                assert inputs[1].nbytes == weight_bytes
                instance = code.instance(inputs.pop(1))
            else:
                instance = code.alone
            # Memory that a checked kernel reads before it writes spoils its result.
            spoilt = [_spoilt(each) for each in results if is_checked]
            aliases = {len(inputs) + i: i for i in range(len(spoilt))}
            call = jax.ffi.ffi_call(code.name, results, input_output_aliases=aliases)
            # An array that is not read need not be computed.
            given = (x if i in used else np.float32(0) for i, x in enumerate(inputs))
            *outputs, _ = call(*given, *spoilt, key=np.int64(instance.key))
            return list(map(instance.kept_by, outputs)) if weight_bytes else outputs

        return run


def _spoilt(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.full(like.shape, -1, f"int{8 * like.dtype.itemsize}").view(like.dtype)
