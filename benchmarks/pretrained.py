"""Pretrained networks from ONNX files, frozen and in int8, beside ONNX Runtime."""

import logging
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnxruntime import quantization

import jops
from benchmarks import onnx_files, timing
from benchmarks.suites import Result, raced
from benchmarks.whole_networks import in_onnx_runtime
from examples import pretrained

_CALIBRATING, _HELD_OUT, _BATCH = 64, 304, 8


def _quantized_by_runtime(model: onnx.ModelProto, batches: list[np.ndarray]) -> onnx.ModelProto:
    feeds = ({"images": x} for x in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.onnx")
        onnx.save(model, path)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            path, path, Reader(), per_channel=True, activation_type=unsigned
        )
        return onnx.load(path)


def _accuracy(logits: list[np.ndarray], expected: list[np.ndarray]) -> str:
    a, e = np.concatenate(logits), np.concatenate(expected)
    same = np.mean(a.argmax(1) == e.argmax(1))
    return f"error {np.linalg.norm(a - e) / np.linalg.norm(e):.3f}, same class {same:.1%}"


def results(only: str) -> Iterator[Result]:
    batches, held_out = (
        np.split(pretrained.crops(count, seed), count // _BATCH)
        for seed, count in enumerate((_CALIBRATING, _HELD_OUT))
    )
    for name in (each for each in pretrained.NETWORKS if re.search(only, each)):
        proto = onnx.load_from_string(pretrained.NETWORKS[name]().as_onnx())
        model, theirs = jops.compat.onnx.load(proto), _quantized_by_runtime(proto, batches)
        frozen, quantized = jops.freeze(model), jops.quantize_model(model, batches)
        expected, ours = ([np.asarray(f(x)[0]) for x in held_out] for f in (frozen, quantized))
        run = in_onnx_runtime(theirs, held_out[0]).run
        print(
            f"{name}: {quantized.report.share:.0%} of products in int8, "
            f"{_accuracy(ours, expected)}; "
            f"ONNX Runtime: {_accuracy([run(x)[0] for x in held_out], expected)}"
        )
        for x in (held_out[0][:1], held_out[0]):
            label, floats = f"{name}, batch {len(x)}", timing.compiled(frozen, jnp.asarray(x))
            yield raced(
                label,
                "frozen",
                {"jops": floats, "onnxruntime": in_onnx_runtime(proto, x)},
                1e-3,
            )
            contenders = {
                "jops": timing.compiled(quantized, jnp.asarray(x)),
                "onnxruntime": in_onnx_runtime(theirs, x),
            }
            # Their errors are reported above.
            yield raced(label, "int8", contenders | {"float32": floats}, np.inf)


def of_files(only: str) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    for name in (each for each in (*onnx_files.CLASSICS, "Piper") if re.search(only, each)):
        is_voice = name == "Piper"
        proto = onnx_files.piper_decoder() if is_voice else onnx_files.classic(name, rng)
        x = rng.standard_normal((1, 192, 120) if is_voice else (1, 3, 224, 224), np.float32)
        ours = timing.compiled(jops.freeze(jops.compat.onnx.load(proto)), jnp.asarray(x))
        yield raced(name, "frozen", {"jops": ours, "onnxruntime": in_onnx_runtime(proto, x)})
