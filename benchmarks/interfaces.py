"""Races through the other ways of calling jops."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

import jops
from benchmarks import layers, quantized, timing
from benchmarks.layers import Layer, channels_first, training_step
from benchmarks.suites import Result, forward_and_training, raced
from jops.compat import torch as torch_frontend

LAYERS = [
    Layer("3x3", "conv", (6, 30, 30, 96), 3, 96),
    Layer("depthwise", "conv", (6, 30, 30, 160), 3, 160, groups=160),
    Layer("transposed", "transposed", (6, 15, 15, 96), 4, 48, stride=2),
    Layer("max", "max", (6, 60, 60, 48), 3, stride=2),
]
TINY = [
    Layer("tiny 3x3", "conv", (1, 8, 8, 4), 3, 4),
    Layer("tiny max", "max", (1, 8, 8, 4), 2, stride=2),
]


def _operands(layer: Layer) -> list[jax.Array]:
    return layer.operands(np.random.default_rng(0))


def _cotangent(function: Callable[..., Any], *operands: Any) -> jax.Array:
    return layers.random_like_result(np.random.default_rng(1), function, *operands)


def _as_torch_orders(contenders: dict[str, timing.Contender]) -> dict[str, timing.Contender]:
    for contender in contenders.values():
        contender.to_numpy = lambda results: [each.detach().cpu().numpy() for each in results]
    return contenders


def channels_first_layers() -> Iterator[Result]:
    for layer in LAYERS:
        last = _operands(layer)
        operands = [channels_first(x, i > 0) for i, x in enumerate(last)]
        dy = _cotangent(layer.jops, *last)
        functions = {
            "jops": functools.partial(layer.jops, layout="NCHW"),
            "stock": functools.partial(layer.stock, channels_first=True),
        }
        contenders = {
            k: timing.compiled(training_step(f), channels_first(dy), *operands)
            for k, f in functions.items()
        }
        label, plain = next(iter(layers.torch_contenders(layer.torch, last, dy).items()))
        contenders |= _as_torch_orders({label: plain})
        yield raced(f"channels first, {layer.name}", "training", contenders)


def eager_calls(
    catalog: Iterable[Layer] = (*TINY, *LAYERS), stock: bool = True
) -> Iterator[Result]:
    for layer in catalog:
        operands, functions = (
            _operands(layer),
            {"jops": layer.jops} | ({"stock": layer.stock} if stock else {}),
        )
        for dy in (None, _cotangent(layer.jops, *operands)):
            contenders = {
                k: timing.eager(f, *operands)
                if dy is None
                else timing.eager(training_step(f), dy, *operands)
                for k, f in functions.items()
            }
            contenders |= layers.torch_contenders(layer.torch, operands, dy)
            yield raced(
                f"eager, {layer.name}", "forward" if dy is None else "training", contenders
            )


def per_example_gradients() -> Iterator[Result]:
    def each(vjp: Any, function: Any, w: Any) -> Any:
        return lambda x, dy: vjp(lambda w: function(x[None], w), w)[1](dy[None])[0]

    def in_jax(function: Any, x: Any, dy: Any, w: Any) -> Any:
        return jax.vmap(each(jax.vjp, function, w))(x, dy)

    for layer in LAYERS[:3]:
        x, w, _ = _operands(layer)
        dy = _cotangent(layer.jops, x, w)

        contenders = {
            k: timing.compiled(functools.partial(in_jax, f), x, dy, w)
            for k, f in {"jops": layer.jops, "stock": layer.stock}.items()
        }
        for last in (False, True):
            mapped = torch.func.vmap(
                each(torch.func.vjp, layer.torch, layers.to_torch(w, True, last))
            )
            contenders[f"torch {last}"] = timing.Contender(
                functools.partial(mapped, *(layers.to_torch(a, False, last) for a in (x, dy))),
                lambda grads: [np.stack([layers.from_torch(g, True) for g in grads])],
            )
        yield raced(f"per-example gradients, {layer.name}", "training", contenders)


def inside_scan() -> Iterator[Result]:
    def scanned(function: Any, x: Any, w: Any) -> Any:
        return lax.scan(lambda x, _: (function(x, w) / 8, None), x, length=4)[0]

    def looped(function: Any, x: Any, w: Any) -> Any:
        return functools.reduce(lambda x, _: function(x, w) / 8, range(4), x)

    for layer in (Layer("3x3", "conv", (4, 20, 20, 64), 3, 64), LAYERS[1]):
        functions = {
            k: functools.partial(scanned, getattr(layer, k)) for k in ("jops", "stock")
        }
        yield from forward_and_training(
            f"scan, {layer.name}",
            functions,
            functools.partial(looped, layer.torch),
            _operands(layer)[:2],
        )


def bfloat16() -> Iterator[Result]:
    for layer in LAYERS[:3]:
        # Stock JAX sums a bias's gradient in 16 bits, so its numbers would not agree.
        operands = [x.astype(jnp.bfloat16) for x in _operands(layer)[:2]]
        functions = {"jops": layer.jops, "stock": layer.stock}
        yield from forward_and_training(
            f"bfloat16, {layer.name}", functions, layer.torch, operands, 2e-2
        )


def int8() -> Iterator[Result]:
    return quantized.of_layers([*LAYERS[:2], Layer("1x1", "conv", (6, 30, 30, 256), 1, 256)])


def other_pools() -> Iterator[Result]:
    operands = _operands(Layer("", "max", (6, 46, 46, 96), 2))

    def unpool(x: Any) -> Any:
        return jops.max_unpool(*jops.max_pool(x, 2, return_indices=True), 2)

    for name, ours, theirs in (
        (
            "adaptive average",
            lambda x: jops.adaptive_avg_pool(x, 7),
            lambda x: F.adaptive_avg_pool2d(x, 7),
        ),
        (
            "adaptive max",
            lambda x: jops.adaptive_max_pool(x, 7),
            lambda x: F.adaptive_max_pool2d(x, 7),
        ),
        (
            "pool and unpool",
            unpool,
            lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        ),
    ):
        yield from forward_and_training(name, {"jops": ours}, theirs, operands)


def frontend() -> Iterator[Result]:
    def pooled(F: Any, x: Any, w: Any) -> Any:
        return F.avg_pool2d(F.conv2d(F.max_pool2d(x, 3, 1, 1), w, None, 1, 1), 3, 2, 1, True)

    def mobile(F: Any, x: Any, widen: Any, mix: Any, narrow: Any) -> Any:
        def norm(y: Any) -> Any:
            if isinstance(y, torch.Tensor):
                return F.batch_norm(y, None, None, training=True, eps=1e-12)
            centred = y - y.mean((0, 2, 3))[:, None, None]
            return centred * (centred * centred).mean((0, 2, 3))[:, None, None] ** -0.5

        for _ in range(3):
            y = norm(F.conv2d(x, widen)).clip(0)
            x = x + F.conv2d(norm(F.conv2d(y, mix, None, 1, 1, 1, len(mix))).clip(0), narrow)
        return x

    rng = np.random.default_rng(0)
    shapes = ((8, 36, 36, 32), (1, 1, 32, 192), (3, 3, 1, 192), (1, 1, 192, 32))
    arrays = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
    # A ReLU that rounds the other way changes a whole path of the gradient.
    for name, block, last, tolerance in (
        ("three ops", pooled, _operands(LAYERS[0])[:2], 1e-4),
        ("three mobile blocks", mobile, arrays, 1e-2),
    ):
        operands = [channels_first(x, i > 0) for i, x in enumerate(last)]
        ours = functools.partial(block, torch_frontend)
        dy = _cotangent(ours, *operands)
        in_torch = layers.torch_contenders(
            functools.partial(block, F), last, jnp.moveaxis(dy, 1, -1)
        )
        contenders = {"jops": timing.compiled(training_step(ours), dy, *operands)}
        contenders |= _as_torch_orders(in_torch)
        yield raced(f"PyTorch frontend, {name}", "training", contenders, tolerance)


RACES = (
    *(channels_first_layers, eager_calls, per_example_gradients, inside_scan),
    *(bfloat16, int8, other_pools, frontend),
)
