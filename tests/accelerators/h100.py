"""Compiles for four H100s with XLA's CUDA compiler, which needs no GPU for that."""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

CARD = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}
_NO_WORK = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)


@functools.cache
def devices():
    card = " ".join(f"{name}: {value}" for name, value in CARD.items())
    config = f'gpu_device_info {{ {card} }} platform_name: "CUDA" '
    config += 'dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H100"'
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x4"
    ).devices


class Step(NamedTuple):
    op: str
    arrays: list[tuple[str, int]]
    """The dtype and the bytes of each result."""
    rest: str


class Program:
    def __init__(self, text):
        self.text = text
        each = _INSTRUCTION.findall(text[text.index("\nENTRY") :])
        self.steps = [Step(op, _arrays(s), rest) for s, op, rest in each if op not in _NO_WORK]

    def count(self, op):
        """Wherever it is in the program, at once or as the start of an asynchronous step."""
        return len(re.findall(rf" {op}(?:-start)?\(", self.text))

    @property
    def bytes_written(self):
        return sum(size for step in self.steps for _, size in step.arrays)

    @functools.cached_property
    def convolutions(self):
        """For each call of cuDNN: whether it fuses a bias, its dtype, and whether a ReLU."""
        assert "__cudnn$conv" not in self.text, "A call that is no fusion would go uncounted."
        calls = []
        for step in self.steps:
            if name := re.search(r"kind=kCustom, calls=(%conv_[\w.]+)", step.rest):
                body = self.text.split(f"\n{name[1]} (")[1].split("\n}")[0]
                shapes = {op: shape for shape, op, _ in _INSTRUCTION.findall(body)}
                ((dtype, _),) = _arrays(shapes["convolution"])
                calls.append(("add" in shapes, dtype, "maximum" in shapes))
        return sorted(calls)


def _arrays(shapes):
    return [
        (dtype, math.prod(map(int, re.findall(r"\d+", sizes))) * _itemsize(dtype))
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", shapes)
    ]


def _itemsize(dtype):
    return 1 if dtype == "pred" else int(re.search(r"\d+", dtype)[0]) // 8


def compiled(function, parameters, x, mode="one device"):
    """In every other mode, four devices share the batch."""
    shape = {"one device": (1,), "data by model": (2, 2)}.get(mode, (4,))
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    grid = np.reshape(devices()[: math.prod(shape)], shape)
    mesh = jax.sharding.Mesh(grid, ("data", "model")[: len(shape)], (kind,) * len(shape))
    shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    if mode == "in_shardings":
        lowered = jax.jit(function, in_shardings=shardings).lower(parameters, x)
    else:
        place = lambda tree, where: jax.tree.map(lambda a: a.update(sharding=where), tree)  # noqa: E731
        lowered = jax.jit(function).lower(*map(place, (parameters, x), shardings))
    return Program(lowered.compile({"xla_gpu_autotune_level": 0}).as_text())
