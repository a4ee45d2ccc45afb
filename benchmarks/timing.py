"""Times several contenders side by side, and checks that they agree."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

_ROUNDS = 4
_SECONDS_PER_ROUND = 0.03
_SAMPLES_PER_ROUND = 3
# A contender that takes longer than this over all rounds gets fewer of them.
_SECONDS_PER_CONTENDER = 2.0
# Long enough for the idle threads of the last contender to stop spinning.
_PAUSE = 0.015
# By default, both libraries round the factors of a GPU's float32 convolution to 11 bits.
_TF32_TOLERANCE = 2e-3


@dataclasses.dataclass
class Contender:
    """`run` finishes all its work; `to_numpy` puts its results in a common layout."""

    run: Callable[..., Any]
    to_numpy: Callable[[Any], list[np.ndarray]] = lambda result: [
        np.asarray(each, np.float32) for each in jax.tree.leaves(result)
    ]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    seconds: float = float("inf")


def compiled(function: Callable[..., Any], *arguments: Any) -> Contender:
    start = time.perf_counter()
    executable = jax.jit(function).lower(*arguments).compile()
    return Contender(
        lambda: jax.block_until_ready(executable(*arguments)),
        compile_seconds=time.perf_counter() - start,
        temporary_bytes=executable.memory_analysis().temp_size_in_bytes,
    )


def eager(function: Callable[..., Any], *arguments: Any) -> Contender:
    return Contender(lambda: jax.block_until_ready(function(*arguments)))


def _check(contenders: Mapping[str, Contender], tolerance: float) -> None:
    if jax.default_backend() == "gpu":
        tolerance = max(tolerance, _TF32_TOLERANCE)
    results = {name: each.to_numpy(each.run()) for name, each in contenders.items()}
    *_, (reference, expected) = results.items()
    # Some gradients are zero but for rounding, such as a bias's before a batch norm.
    floor = 1e-3 * max(map(np.linalg.norm, expected))
    for name, actual in results.items():
        for a, e in zip(actual, expected, strict=True):
            error = np.linalg.norm(a - e) / max(np.linalg.norm(e), floor)
            if not error <= tolerance:
                raise AssertionError(f"{name} differs from {reference} by {error:.1e}")


def race(
    contenders: Mapping[str, Contender], tolerance: float = 1e-4, warm_up: float = 0
) -> None:
    """Sets each contender's `seconds` to the median of its best round.

    The contenders take turns, so that a slow spell of the machine hits them alike. A turn
    starts with `warm_up` seconds of calls that do not count.
    """
    _check(contenders, tolerance)
    spent = dict.fromkeys(contenders, 0.0)
    for _ in range(_ROUNDS):
        for name, contender in contenders.items():
            if spent[name] > _SECONDS_PER_CONTENDER:
                continue
            time.sleep(_PAUSE)
            start = time.perf_counter()
            while time.perf_counter() - start < warm_up:
                contender.run()
            times: list[float] = []
            while sum(times) < _SECONDS_PER_ROUND or (
                len(times) < _SAMPLES_PER_ROUND and sum(times) < _SECONDS_PER_CONTENDER
            ):
                start = time.perf_counter()
                contender.run()
                times.append(time.perf_counter() - start)
            spent[name] += sum(times)
            contender.seconds = min(contender.seconds, float(np.median(times)))
