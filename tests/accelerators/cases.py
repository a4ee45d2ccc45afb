"""Ops at realistic sizes, beside the stock Flax that does the same, if there is one."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pytest

import jops

linen = pytest.importorskip("flax.linen")


@dataclasses.dataclass(frozen=True)
class Case:
    """Both functions take parameters and an input. `make` gives the parameters."""

    shape: tuple[int, ...]
    ours: Callable
    stock: Callable | None = None
    make: Callable = lambda x: {}

    def arguments(self, dtype):
        x = jax.ShapeDtypeStruct(self.shape, dtype)
        like = jax.eval_shape(self.make, x)
        return jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, dtype), like), x


def layer(shape, ours, stock, after=jax.nn.relu, after_ours=None):
    return Case(
        shape,
        lambda p, x: (after_ours or after)(ours.apply(p, x)),
        lambda p, x: after(stock.apply(p, x)),
        functools.partial(stock.init, jax.random.key(0)),
    )


def alike(name, shape, *args, **options):
    return layer(
        shape, *(getattr(each, name)(*args, **options) for each in (jops.linen, linen))
    )


def pool(name, shape, *args, **options):
    ours, stock = (getattr(each, name) for each in (jops.linen, linen))
    return Case(shape, *(lambda _, x, f=f: f(x, *args, **options) for f in (ours, stock)))


def op(function, shape, *weights):
    make = lambda x: [jnp.zeros(each) for each in weights]  # noqa: E731
    return Case(shape, lambda p, x: function(x, *p), make=make)


def fused(activation, function):
    ours = jops.linen.FusedConv(64, (3, 3), activation=activation)
    return layer(IMAGES, ours, linen.Conv(64, (3, 3)), function, lambda y: y)


# XLA's CUDA compiler takes ten seconds to transpose 32 channels, in stock JAX too.
IMAGES, SOUND, VOLUMES = (32, 28, 28, 64), (16, 1024, 128), (4, 24, 24, 24, 64)
LAYERS = {
    "3x3": alike("Conv", IMAGES, 64, (3, 3)),
    "stem": alike("Conv", (32, 224, 224, 3), 64, (7, 7), 2, 3, use_bias=False),
    "3x3 stride 2": alike("Conv", IMAGES, 128, (3, 3), 2),
    "1x1 stride 2": alike("Conv", IMAGES, 128, (1, 1), 2),
    "dilated 1-D": alike("Conv", SOUND, 128, 7, kernel_dilation=3),
    "3-D": alike("Conv", VOLUMES, 64, (3, 3, 3)),
    "groups": alike("Conv", IMAGES, 64, (3, 3), feature_group_count=8),
    "depthwise": layer(
        IMAGES,
        jops.linen.DepthwiseConv((3, 3)),
        linen.Conv(64, (3, 3), feature_group_count=64),
    ),
    "multiplier": alike("Conv", IMAGES, 128, (5, 5), 2, feature_group_count=64),
    "transposed": alike("ConvTranspose", IMAGES, 128, (4, 4), (2, 2)),
    "transposed 1-D": alike("ConvTranspose", SOUND, 64, (16,), (8,)),
    "fused by name": fused("relu", jax.nn.relu),
    "fused silu": fused("silu", jax.nn.silu),
    "fused function": fused(jax.nn.relu, jax.nn.relu),
}
POOLS = {
    "max": pool("max_pool", IMAGES, (3, 3), (2, 2), "SAME"),
    "max 2x2": pool("max_pool", IMAGES, (2, 2), (2, 2)),
    "avg": pool("avg_pool", IMAGES, (3, 3), (2, 2), "SAME"),
    "avg 2x2": pool("avg_pool", IMAGES, (2, 2), (2, 2)),
    "global avg": Case(
        IMAGES, lambda _, x: jops.global_avg_pool(x), lambda _, x: x.mean((1, 2))
    ),
    "global max": Case(
        IMAGES, lambda _, x: jops.global_max_pool(x), lambda _, x: x.max((1, 2))
    ),
}
OTHERS = {
    "channels first": op(
        functools.partial(jops.conv, layout="NCHW", padding=1, padding_mode="reflect"),
        (32, 64, 28, 28),
        (64, 64, 3, 3),
        (64,),
    ),
    "grouped transposed": op(
        functools.partial(jops.conv_transpose, strides=2, groups=4), IMAGES, (4, 4, 8, 64)
    ),
    "dilated max": op(functools.partial(jops.max_pool, window=3, dilation=2), IMAGES),
    "min": op(lambda x: jops.linen.min_pool(x, (2, 2)), IMAGES),
    "sum": op(functools.partial(jops.sum_pool, window=3, ceil_mode=True), IMAGES),
    "lp": op(functools.partial(jops.lp_pool, window=2, p=3), IMAGES),
    "adaptive avg": op(functools.partial(jops.adaptive_avg_pool, output_size=5), IMAGES),
    "adaptive max": op(functools.partial(jops.adaptive_max_pool, output_size=5), IMAGES),
    "unpool": op(
        lambda x: jops.max_unpool(*jops.max_pool(x, 2, return_indices=True), 2), IMAGES
    ),
    "unfold": op(functools.partial(jops.unfold, window=3, padding=1), IMAGES),
    "resize": op(functools.partial(jops.resize, scale=2, method="linear"), IMAGES),
    "shuffle": op(functools.partial(jops.pixel_shuffle, factor=2), IMAGES),
    "deformable": op(
        lambda x, w: jops.deform_conv(x, w, x[..., :18], padding=1), IMAGES, (3, 3, 64, 64)
    ),
    "stream": op(lambda x, w: jops.stream_conv(x, w)[0], SOUND, (3, 128, 128)),
    "fake quantize": op(lambda x: jops.fake_quantize(x, 0.1), IMAGES),
    "packed": op(lambda x: jops.convert_layout(x, "NHWC", "NCHW16c"), IMAGES),
}
WITH_LOOPS = {"deformable"}  # Its loop bounds its memory.


def training(function):
    def step(parameters, x):
        y, pullback = jax.vjp(function, parameters, x)
        return y, pullback(y * y)

    return step
