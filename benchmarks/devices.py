"""One training step with its batch split, on the same cores as one device has to itself.

JAX fixes its devices when it starts, so each arrangement runs in processes of its own.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.suites import Result

ARRANGEMENTS = {  # processes, devices in each, mode
    "one device": (1, 1, "Auto"),
    "two devices, automatic": (1, 2, "Auto"),
    "two devices, explicit": (1, 2, "Explicit"),
    "two processes": (2, 1, "Auto"),
}


def results(only: str) -> Iterator[Result]:
    for network in (name for name in ("ResNet-18", "MobileNetV2") if re.search(only, name)):
        for label, (count, *others) in ARRANGEMENTS.items():
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            command = [
                sys.executable,
                "-m",
                __name__,
                network,
                *map(str, (port, count, *others)),
            ]
            processes = [
                subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True)
                for rank in range(count)
            ]
            first, *_ = (process.communicate()[0] for process in processes)
            seconds = json.loads(first.splitlines()[-1])
            yield Result(f"{network}, {label}", "training", seconds, {}, {})


def _step(name: str, port: str, count: int, devices: int, mode: str, rank: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank::count])
    import jax
    import numpy as np

    import jops
    from benchmarks.networks import NETWORKS

    jax.config.update("jax_num_cpu_devices", devices)
    if count > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            count,
            rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    model, x = NETWORKS[name].module(training=True), NETWORKS[name].inputs()
    variables = jax.device_get(NETWORKS[name].variables())
    mesh = jax.sharding.Mesh(jax.devices(), "data", (getattr(jax.sharding.AxisType, mode),))

    def placed(array: np.ndarray, *spec: str) -> jax.Array:
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def loss(variables: dict, x: jax.Array) -> jax.Array:
        y, _ = jops.accelerate(model.apply)(variables, x, mutable=["batch_stats"])
        return (y * y).mean()

    arguments, times = (jax.tree.map(placed, variables), placed(np.asarray(x), "data")), []
    step = jax.jit(jax.grad(loss))
    for _ in range(9):
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        times.append(time.perf_counter() - start)
    print(json.dumps({"jops": float(np.median(times[2:]))}))


if __name__ == "__main__":
    name, port, count, devices, mode, rank = sys.argv[1:]
    _step(name, port, int(count), int(devices), mode, int(rank))
