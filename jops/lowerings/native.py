"""Calls the generated kernels."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jops.codegen import machine
from jops.codegen.kernel import Program
from jops.lowerings.formulas import FLOATS
from jops.lowerings.target import Target
from jops.shapes.sizes import are_static


def refusal(target: Target, dtype: np.dtype, sizes: Sequence[int]) -> str | None:
    """For a kernel that takes floats."""
    if dtype not in FLOATS:
        return "it takes float32, bfloat16 and float16"
    if reason := target.refusal_of_native_code:
        return reason
    if machine.current().is_x86 and "-f16c" in machine.current().features:
        return "it needs a processor with F16C"
    return None if are_static(*sizes) else "it takes fixed sizes"


@functools.lru_cache(maxsize=4096)
def _loaded(write: Callable[..., Program], arguments: Any, _: machine.Machine) -> Any:
    program = write(*arguments)
    return program.load(), program.preparation and jax.jit(program.preparation.load())


def run(write: Callable[..., Program], arguments: Any, *arrays: Any) -> list[jax.Array]:
    """Runs the kernel that `write(*arguments)` gives. Arrays that are None are left out.

    If the kernel has a preparation, its second array must be NumPy's.
    """
    kernel, prepare = _loaded(write, arguments, machine.current())
    prepared = _at_once(prepare, np.float32(0), arrays[1]) if prepare else ()
    return list(kernel(*(x for x in arrays if x is not None), *prepared))


def _at_once(function: Callable[..., Any], *arrays: Any) -> Any:
    def run() -> Any:
        return jax.device_get(
            function(*jax.device_put(arrays, jax.local_devices(backend="cpu")[0]))
        )

    # A new thread is outside the traces and the meshes of this one.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
