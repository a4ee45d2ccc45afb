"""Real architectures at their real sizes, written once for each library's layers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F


def _padding(k: int, stride: int, dilation: int = 1) -> int:
    return 0 if k == stride else dilation * (k - 1) // 2


class FlaxOps:
    """Stock Flax. Parameters are named in order of use."""

    relu, relu6, silu, tanh, sigmoid = map(
        staticmethod, (nn.relu, nn.relu6, nn.silu, jnp.tanh, nn.sigmoid)
    )

    def __init__(self, training: bool, has_norms: bool) -> None:
        self.training, self.has_norms = training, has_norms
        self.names = (f"{number:03d}" for number in itertools.count())

    def gelu(self, x: Any) -> Any:
        return nn.gelu(x, approximate=False)

    def leaky_relu(self, x: Any) -> Any:
        return nn.leaky_relu(x, 0.1)

    def conv(
        self,
        x: Any,
        features: int,
        k: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        bias: bool = False,
    ) -> Any:
        return nn.Conv(
            features,
            (k,) * (x.ndim - 2),
            stride,
            _padding(k, stride, dilation),
            kernel_dilation=dilation,
            feature_group_count=groups,
            use_bias=bias or not self.has_norms,
            name=next(self.names),
        )(x)

    def up(self, x: Any, features: int, k: int, stride: int = 2, bias: bool = False) -> Any:
        return nn.ConvTranspose(
            features,
            (k,) * (x.ndim - 2),
            (stride,) * (x.ndim - 2),
            k - 1 - (k - stride) // 2,
            use_bias=bias or not self.has_norms,
            transpose_kernel=True,
            name=next(self.names),
        )(x)

    def norm(self, x: Any, kind: str = "batch") -> Any:
        layer = {
            "batch": functools.partial(nn.BatchNorm, not self.training),
            "group": functools.partial(nn.GroupNorm, 8),
            "layer": nn.LayerNorm,
        }[kind]
        return layer(epsilon=1e-5, name=next(self.names))(x) if self.has_norms else x

    def max_pool(self, x: Any, k: int) -> Any:
        rank, pad = x.ndim - 2, (k - 1) // 2
        return nn.max_pool(x, (k,) * rank, (2,) * rank, ((pad, pad),) * rank)

    def mean(self, x: Any) -> Any:
        return x.mean((1, 2), keepdims=True)

    def channels(self, x: Any) -> int:
        return x.shape[-1]

    def concatenate(self, *parts: Any) -> Any:
        return jnp.concatenate(parts, -1)


class TorchOps:
    """Takes the leaves of the Flax parameters, in their order."""

    relu, relu6, silu, gelu, tanh, sigmoid = map(
        staticmethod, (F.relu, F.relu6, F.silu, F.gelu, torch.tanh, torch.sigmoid)
    )

    def __init__(self, parameters: Any, training: bool, has_norms: bool) -> None:
        self.parameters, self.training, self.has_norms = list(parameters), training, has_norms

    def _next(self, has_bias: bool = True) -> tuple[Any, Any]:
        bias = self.parameters.pop(0) if has_bias or not self.has_norms else None
        return self.parameters.pop(0), bias

    def leaky_relu(self, x: Any) -> Any:
        return F.leaky_relu(x, 0.1)

    def conv(
        self,
        x: Any,
        features: int,
        k: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        bias: bool = False,
    ) -> Any:
        conv = getattr(F, f"conv{x.ndim - 2}d")
        return conv(
            x, *self._next(bias), stride, _padding(k, stride, dilation), dilation, int(groups)
        )

    def up(self, x: Any, features: int, k: int, stride: int = 2, bias: bool = False) -> Any:
        conv = getattr(F, f"conv_transpose{x.ndim - 2}d")
        return conv(x, *self._next(bias), stride, (k - stride) // 2)

    def norm(self, x: Any, kind: str = "batch") -> Any:
        if not self.has_norms:
            return x
        scale, bias = self._next()
        if kind == "group":
            return F.group_norm(x, 8, scale, bias)
        if kind == "layer":
            return F.layer_norm(x.permute(0, 2, 3, 1), [len(scale)], scale, bias).permute(
                0, 3, 1, 2
            )
        mean, var = (
            torch.zeros(len(scale), device=x.device),
            torch.ones(len(scale), device=x.device),
        )
        return F.batch_norm(x, mean, var, scale, bias, self.training)

    def max_pool(self, x: Any, k: int) -> Any:
        return getattr(F, f"max_pool{x.ndim - 2}d")(x, k, 2, (k - 1) // 2)

    def mean(self, x: Any) -> Any:
        return F.adaptive_avg_pool2d(x, 1)

    def channels(self, x: Any) -> int:
        return int(x.shape[1])

    def concatenate(self, *parts: Any) -> Any:
        return torch.cat(parts, 1)


def _normed(ops: Any, x: Any, *conv: int) -> Any:
    return ops.norm(ops.conv(x, *conv))


def _head(ops: Any, x: Any) -> Any:
    return ops.conv(ops.mean(x), 1000, 1, bias=True)


def resnet(ops: Any, x: Any, depths: tuple[int, ...], bottleneck: bool) -> Any:
    unit = functools.partial(_normed, ops)
    x = ops.max_pool(ops.relu(unit(x, 64, 7, 2)), 3)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if bottleneck:
                y = ops.relu(unit(ops.relu(unit(x, width, 1)), width, 3, stride))
                y = unit(y, 4 * width, 1)
            else:
                y = unit(ops.relu(unit(x, width, 3, stride)), width, 3)
            fits = stride == 1 and ops.channels(x) == ops.channels(y)
            x = ops.relu(y + (x if fits else unit(x, ops.channels(y), 1, stride)))
    return _head(ops, x)


def inverted_residuals(ops: Any, x: Any, stages: Any, activation: str, excites: bool) -> Any:
    """A stage has an expansion, channels, a count of blocks, a stride and a window."""

    def unit(x: Any, *conv: int) -> Any:
        return getattr(ops, activation)(ops.norm(ops.conv(x, *conv)))

    x = unit(x, 32, 3, 2)
    for expansion, features, count, first_stride, k in stages:
        for stride in (first_stride, *[1] * (count - 1)):
            narrow = ops.channels(x)
            wide = expansion * narrow
            y = unit(unit(x, wide, 1) if expansion > 1 else x, wide, k, stride, wide)
            if excites:
                squeezed = ops.silu(ops.conv(ops.mean(y), narrow // 4, 1, bias=True))
                y = y * ops.sigmoid(ops.conv(squeezed, wide, 1, bias=True))
            y = ops.norm(ops.conv(y, features, 1))
            x = x + y if stride == 1 and features == narrow else y
    return _head(ops, unit(x, 1280, 1))


def convnext(ops: Any, x: Any) -> Any:
    """ConvNeXt-T, with its matrices as 1x1 layers and without its layer scales."""
    x = ops.norm(ops.conv(x, 96, 4, 4, bias=True), "layer")
    for stage, depth in enumerate((3, 3, 9, 3)):
        width = 96 << stage
        x = ops.conv(ops.norm(x, "layer"), width, 2, 2, bias=True) if stage else x
        for _ in range(depth):
            y = ops.norm(ops.conv(x, width, 7, 1, width, bias=True), "layer")
            x = x + ops.conv(
                ops.gelu(ops.conv(y, 4 * width, 1, bias=True)), width, 1, bias=True
            )
    return _head(ops, x)


def unet_3d(ops: Any, x: Any) -> Any:
    def twice(x: Any, features: int) -> Any:
        for _ in range(2):
            x = ops.relu(ops.norm(ops.conv(x, features, 3), "group"))
        return x

    def level(x: Any, features: int) -> Any:
        x = twice(x, features)
        if features == 256:
            return x
        deeper = ops.up(level(ops.max_pool(x, 2), 2 * features), features, 2, bias=True)
        return twice(ops.concatenate(x, deeper), features)

    return ops.conv(level(x, 32), 3, 1, bias=True)


def dcgan(ops: Any, x: Any) -> Any:
    for features in (256, 128, 64):
        x = ops.relu(ops.norm(ops.up(x, features, 4)))
    return ops.tanh(ops.up(x, 3, 4))


def hifi_gan(ops: Any, x: Any) -> Any:
    """The generator of HiFi-GAN V3."""
    x = ops.conv(x, 256, 7)
    for features, stride in ((128, 8), (64, 8), (32, 4)):
        x, branches = ops.up(ops.leaky_relu(x), features, 2 * stride, stride), []
        for k, dilations in ((3, (1, 2)), (5, (2, 6)), (7, (3, 12))):
            y = x
            for dilation in dilations:
                y = y + ops.conv(ops.leaky_relu(y), features, k, dilation=dilation)
            branches.append(y)
        x = (branches[0] + branches[1] + branches[2]) / 3
    return ops.tanh(ops.conv(ops.leaky_relu(x), 1, 7))


def regnet(ops: Any, x: Any) -> Any:
    """RegNetX-1.6GF."""

    unit = functools.partial(_normed, ops)
    x = ops.relu(unit(x, 32, 3, 2))
    for width, depth in ((72, 2), (168, 4), (408, 10), (912, 2)):
        for stride in (2, *[1] * (depth - 1)):
            y = ops.relu(unit(ops.relu(unit(x, width, 1)), width, 3, stride, width // 24))
            x = ops.relu(unit(y, width, 1) + (x if stride == 1 else unit(x, width, 1, 2)))
    return _head(ops, x)


def darknet_19(ops: Any, x: Any) -> Any:
    for stage, depth in enumerate((1, 1, 3, 3, 5, 5)):
        x = ops.max_pool(x, 2) if stage else x
        for layer in range(depth):
            conv = (16 << stage, 1) if layer % 2 else (32 << stage, 3)
            x = ops.leaky_relu(ops.norm(ops.conv(x, *conv)))
    return _head(ops, x)


@dataclasses.dataclass(frozen=True)
class Network:
    """`shape` is that of a training batch. With no norms, every layer has a bias."""

    function: Callable[[Any, Any], Any]
    shape: tuple[int, ...]
    has_norms: bool = True

    def module(self, training: bool) -> nn.Module:
        function, has_norms = self.function, self.has_norms

        class Module(nn.Module):
            @nn.compact
            def __call__(self, x: jax.Array) -> jax.Array:
                return function(FlaxOps(training, has_norms), x)

        return Module()

    def in_torch(self, training: bool) -> Callable[..., Any]:
        return lambda x, *weights: self.function(TorchOps(weights, training, self.has_norms), x)

    def inputs(self, batch: int | None = None) -> jax.Array:
        shape = (batch or self.shape[0], *self.shape[1:])
        return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))

    def variables(self) -> Any:
        """As Flax would make them, but for the draw, which is NumPy's and quicker."""
        rng = np.random.default_rng(1)
        shapes = jax.eval_shape(self.module(False).init, jax.random.key(0), self.inputs(1))

        def draw(path: Any, like: Any) -> jax.Array:
            if path[-1].key != "kernel":
                return jnp.asarray(
                    np.full(like.shape, path[-1].key in ("scale", "var"), np.float32)
                )
            scale = np.float32(np.prod(like.shape[:-1]) ** -0.5)
            return jnp.asarray(rng.standard_normal(like.shape, np.float32) * scale)

        return jax.tree.map_with_path(draw, shapes)


_MOBILE = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
_EFFICIENT = [
    *((1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)),
    *((6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)),
]
_IMAGES = (8, 224, 224, 3)
_resnet_18 = functools.partial(resnet, depths=(2, 2, 2, 2), bottleneck=False)
_resnet_50 = functools.partial(resnet, depths=(3, 4, 6, 3), bottleneck=True)
_mobile = functools.partial(
    inverted_residuals,
    stages=[(*each, 3) for each in _MOBILE],
    activation="relu6",
    excites=False,
)
NETWORKS = {
    "ResNet-18": Network(_resnet_18, _IMAGES),
    "ResNet-50": Network(_resnet_50, _IMAGES),
    "MobileNetV2": Network(_mobile, _IMAGES),
    "ConvNeXt-T": Network(convnext, _IMAGES),
    "3-D U-Net": Network(unet_3d, (1, 48, 48, 48, 1)),
    "DCGAN": Network(dcgan, (64, 4, 4, 512)),
    "ResNet-18, no norms": Network(_resnet_18, _IMAGES, has_norms=False),
    "MobileNetV2, no norms": Network(_mobile, _IMAGES, has_norms=False),
    "EfficientNet-B0": Network(
        functools.partial(
            inverted_residuals, stages=_EFFICIENT, activation="silu", excites=True
        ),
        _IMAGES,
    ),
    "HiFi-GAN": Network(hifi_gan, (8, 32, 80), has_norms=False),
    "RegNetX-1.6GF": Network(regnet, _IMAGES),
    "Darknet-19": Network(darknet_19, _IMAGES),
}
