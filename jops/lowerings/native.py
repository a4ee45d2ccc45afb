"""Calls the generated kernels."""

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
    return write(*arguments).load()


def run(write: Callable[..., Program], arguments: Any, *arrays: Any) -> list[jax.Array]:
    """Runs the kernel that `write(*arguments)` gives. Arrays that are None are left out."""
    kernel = _loaded(write, arguments, machine.current())
    return list(kernel(*(x for x in arrays if x is not None)))
