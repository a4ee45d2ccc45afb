"""Races of whole networks: training beside PyTorch, and inference beside ONNX Runtime."""

import functools
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
import torch

import jops
from benchmarks import layers, timing
from benchmarks.networks import Network
from benchmarks.suites import Result, raced

# In seconds. A virtual machine takes back the memory that one library has freed, and the next
# library's first steps are then up to three times as slow as those of a training loop.
_WARM_UP = 0.6


def training(
    networks: Mapping[str, Network], torch_compile: bool, stock: bool
) -> Iterator[Result]:
    for name, network in networks.items():
        x, variables, model = network.inputs(), network.variables(), network.module(True)
        parameters, structure = jax.tree.flatten(variables["params"])

        def step(
            apply: Any, dy: Any, x: Any, *weights: Any, v: Any = variables, s: Any = structure
        ) -> Any:
            def run(*weights: Any) -> Any:
                return apply({**v, "params": s.unflatten(weights)}, x, mutable=["batch_stats"])

            y, pullback, statistics = jax.vjp(run, *weights, has_aux=True)
            return (y, *pullback(dy)), statistics

        dy = layers.random_like_result(
            np.random.default_rng(1), network.module(False).apply, variables, x
        )
        applies = {"jops": jops.accelerate(model.apply)} | (
            {"stock": model.apply} if stock else {}
        )
        contenders = {}
        for label, apply in applies.items():
            jax.clear_caches()  # Or the second to compile would find the first one's traces.
            contenders[label] = timing.compiled(
                functools.partial(step, apply), dy, x, *parameters
            )
            contenders[label].to_numpy = lambda result: list(map(np.asarray, result[0]))
        eager = network.in_torch(True)
        for label, function in {"eager": eager, "compiled": torch.compile(eager)}.items():
            if label == "eager" or torch_compile:
                formats = layers.torch_contenders(
                    function, [x, *parameters], dy, input_grad=False
                )
                # The compiler picks a memory format by itself.
                chosen = list(formats.items())[-1 if label == "compiled" else 0 :]
                contenders |= {f"{key} {label}": each for key, each in chosen}
        # A ReLU that rounds the other way changes a whole path of the gradient.
        yield raced(name, "training", contenders, 1e-1, _WARM_UP)
        torch.compiler.reset()


def as_onnx(network: Network, variables: Any, x: jax.Array) -> onnx.ModelProto:
    weights = [layers.to_torch(w, True, False) for w in jax.tree.leaves(variables["params"])]

    class Module(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return network.in_torch(False)(x, *weights)

    stored = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        inputs: Any = (layers.to_torch(x, False, False),)
        torch.onnx.export(Module(), inputs, stored, input_names=["x"], dynamo=False)
    return onnx.load_from_string(stored.getvalue())


def in_onnx_runtime(model: onnx.ModelProto, x: np.ndarray) -> timing.Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return timing.Contender(lambda x=x: session.run(None, {session.get_inputs()[0].name: x}))


def inference(networks: Mapping[str, Network], stock: bool) -> Iterator[Result]:
    for name, network in networks.items():
        if "no norms" in name:
            continue
        variables = network.variables()
        apply = functools.partial(network.module(False).apply, variables)
        # A volume is already as large as a batch of images.
        for batch in (1, 2) if len(network.shape) == 5 else (1, 8):
            x = network.inputs(batch)
            contenders = {"jops": timing.compiled(jops.freeze(apply), x)}
            if stock:
                jax.clear_caches()
                contenders["stock"] = timing.compiled(network.module(False).apply, variables, x)
            first = np.ascontiguousarray(layers.channels_first(np.asarray(x)))
            peer = in_onnx_runtime(as_onnx(network, variables, x), first)
            peer.to_numpy = lambda results: [np.moveaxis(results[0], 1, -1)]
            yield raced(
                f"{name}, batch {batch}", "frozen", contenders | {"onnxruntime": peer}, 1e-3
            )
