"""Calls the generated kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jops.codegen import machine
from jops.codegen.kernel import Program
from jops.lowerings.target import Target
from jops.shapes.sizes import are_static


def refusal(target: Target, dtype: np.dtype, sizes: Sequence[int]) -> str | None:
    if dtype.name not in ("float32", "bfloat16", "float16"):
        return "it takes float32, bfloat16 and float16"
    return target.refusal_of_native_code or (
        None if are_static(*sizes) else "it takes fixed sizes"
    )


@functools.lru_cache(maxsize=4096)
def _loaded(write: Callable[..., Program], arguments: Any, _: machine.Machine) -> Any:
    return write(*arguments).load()


def run(
    write: Callable[..., Program], arguments: Any, *arrays: jax.Array | None
) -> list[jax.Array]:
    """Runs the kernel that `write(*arguments)` gives. Arrays that are None are left out."""
    given = (x for x in arrays if x is not None)
    wide = (x if x.dtype == np.int32 else x.astype(np.float32) for x in given)
    return list(_loaded(write, arguments, machine.current())(*wide))
