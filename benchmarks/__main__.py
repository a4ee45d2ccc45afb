"""Times jops, stock JAX and PyTorch in one run, and checks that their results agree."""

import argparse
import dataclasses
import os
import pathlib
import re
import sys
from typing import Any

from jops.codegen import machine

SUITES = (
    "common",
    "real",
    "random",
    "long",
    "training",
    "frozen",
    "pretrained",
    "files",
    "interfaces",
    "eager",
    "resampling",
    "exports",
    "devices",
)
# In seconds, for the slower library. A shorter call measures little but Python.
_SHORTEST_EAGER_CALL = 1e-3
# glibc otherwise returns large buffers to the kernel, and faults them in on each call.
KEEP_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
}
HOLD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument("--only", default="", help="run only the cases whose names match this")
    parser.add_argument("--seed", type=int, default=0, help="of the random layers")
    parser.add_argument(
        "--larger",
        type=int,
        default=1,
        help="multiplies the batch of each layer and trained network, to fill a GPU",
    )
    parser.add_argument("--allocator", choices=("keep", "default"), default="default")
    parser.add_argument("--avx2", action="store_true", help="use no wider vectors than those")
    parser.add_argument(
        "--quick", action="store_true", help="race networks without stock JAX and torch.compile"
    )
    parser.add_argument("--chart", type=pathlib.Path, help="a picture to write")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite: {min(unknown)}")
    settings = KEEP_MEMORY if options.allocator == "keep" else {}
    settings = settings | (HOLD_TO_AVX2 if options.avx2 else {})
    if not settings.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)
    target = machine.host()
    if options.avx2:
        target = dataclasses.replace(target, cpu="skylake", features="", lanes=8, registers=16)
    with machine.writing_for(target):
        run(options)


def run(options: argparse.Namespace) -> None:
    # Imported only now, since the process may have been restarted.
    import jax
    import torch

    from benchmarks import (
        catalog,
        devices,
        exports,
        interfaces,
        networks,
        pretrained,
        report,
        resampling,
        suites,
        whole_networks,
    )

    torch.backends.cudnn.benchmark = True

    def chosen(name: str) -> bool:
        return bool(re.search(options.only, name))

    def larger(case: Any) -> Any:
        batch, *rest = case.shape
        return dataclasses.replace(case, shape=(batch * options.larger, *rest))

    def layers(every: list) -> object:
        return suites.of_layers(larger(layer) for layer in every if chosen(layer.name))

    some = {name: larger(each) for name, each in networks.NETWORKS.items() if chosen(name)}
    races = (race for race in interfaces.RACES if chosen(race.__name__))
    results = {
        "common": layers(catalog.COMMON),
        "real": layers(catalog.FROM_NETWORKS),
        "random": layers(catalog.random_layers(options.seed)),
        "long": layers(catalog.LONG_KERNELS),
        "training": whole_networks.training(some, not options.quick, not options.quick),
        "frozen": whole_networks.inference(some, not options.quick),
        "pretrained": pretrained.results(options.only),
        "files": pretrained.of_files(options.only),
        "resampling": resampling.results(options.only),
        "exports": exports.results(options.only),
        "devices": devices.results(options.only),
        "eager": (
            result
            for result in interfaces.eager_calls(catalog.FROM_NETWORKS, stock=False)
            if max(result.seconds.values()) > _SHORTEST_EAGER_CALL
        ),
        "interfaces": (result for race in races for result in race()),
    }
    print(
        f"jax {jax.__version__}, PyTorch {torch.__version__}, {jax.devices()[0].device_kind}, "
        f"{os.cpu_count()} cores, allocator: {options.allocator}, seed: {options.seed}"
        + ", held to AVX2"
        * options.avx2
    )
    finished: dict[str, list] = {name: [] for name in options.suites or SUITES}
    for name, so_far in finished.items():
        print(f"\n## {name}\n\n{report.HEADER}")
        for result in results[name]:
            so_far.append(result)
            print(report.line(result), flush=True)
        print(report.means(so_far))
    untuned = [*finished.get("real", ()), *finished.get("random", ())]
    if untuned:
        print(f"\n## real and random, by family\n\n{report.families(untuned)}")
    if options.chart:
        report.chart(finished, options.chart)


if __name__ == "__main__":
    main()
