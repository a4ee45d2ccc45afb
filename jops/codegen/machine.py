"""The processor that kernels are written for."""

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """
    Attributes:
        triple: LLVM's name for the architecture and the system.
        cpu: LLVM's name for the model.
        features: LLVM's list of the instruction sets that it has or lacks.
        lanes: The float32 values in a vector.
        registers: The vector registers.
        workers: The most threads that one kernel uses.
        checked: Whether every load and store tests its address, which is for tests.
    """

    triple: str
    cpu: str
    features: str
    lanes: int
    registers: int
    workers: int
    checked: bool = False

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple


_chosen: contextvars.ContextVar[Machine | None] = contextvars.ContextVar(
    "machine", default=None
)


@functools.cache
def host() -> Machine:
    import llvmlite.binding as llvm

    features, triple = llvm.get_host_cpu_features(), llvm.get_process_triple()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    affinity = getattr(os, "sched_getaffinity", None)
    return Machine(
        triple=triple,
        cpu=llvm.get_host_cpu_name(),
        features=features.flatten(),
        lanes=lanes,
        registers=16 if triple.startswith("x86") and lanes < 16 else 32,
        workers=len(affinity(0)) if affinity else os.cpu_count() or 1,
    )


def current() -> Machine:
    return _chosen.get() or host()


@contextlib.contextmanager
def writing_for(machine: Machine) -> Iterator[None]:
    """Tests and benchmarks stand in for other processors with this."""
    token = _chosen.set(machine)
    try:
        yield
    finally:
        _chosen.reset(token)
