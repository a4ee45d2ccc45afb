"""Three pretrained ImageNet networks in plain PyTorch, and photographs to give them.

The checkpoints are Ross Wightman's `timm` models, from Hugging Face. The photographs ship
with scikit-image, whose documentation credits each: the cat is by Stefan van der Walt, the
coffee by Rachel Michetti, the astronaut by NASA and the rocket by SpaceX.
"""

import io
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

try:
    import torch
    import torch.nn.functional as F
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from skimage import data, transform
except ImportError as error:
    raise SystemExit(f'{error}. Install the extra: pip install ".[peers]"') from error

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


def _normalized(images: Sequence[np.ndarray]) -> np.ndarray:
    resized = np.stack(
        [transform.resize(each, (224, 224), anti_aliasing=False) for each in images]
    )
    scaled = (resized - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def photographs(*names: str) -> np.ndarray:
    """Pictures of `skimage.data` as ImageNet models take them: NCHW, normalized."""
    return _normalized([getattr(data, name)() for name in names])


def crops(count: int, seed: int) -> np.ndarray:
    """Random squares of the photographs, half of them mirrored."""
    rng, squares = np.random.default_rng(seed), []
    pictures = itertools.cycle([getattr(data, name)() for name in PHOTOGRAPHS])
    for picture in itertools.islice(pictures, count):
        size = rng.integers(160, min(picture.shape[:2]))
        top, left = rng.integers(np.subtract(picture.shape[:2], size))
        squares.append(picture[top : top + size, left : left + size][:, :: rng.choice([1, -1])])
    return _normalized(squares)


class Network(torch.nn.Module):
    checkpoint: str

    def __init__(self) -> None:
        super().__init__()
        self.weights = load_file(hf_hub_download(self.checkpoint, "model.safetensors"))

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.weights

    def conv(self, x: Any, layer: str, stride: int = 1) -> Any:
        w, bias = self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias")
        groups = len(w) if "_dw" in layer else 1
        return F.conv2d(x, w, bias, stride, w.shape[-1] // 2, 1, groups)

    def unit(self, x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(
            self.conv(x, conv, stride), *(self.weights[f"{norm}.{p}"] for p in parts)
        )

    def linear(self, x: Any, layer: str) -> Any:
        return F.linear(
            x.flatten(1), self.weights[f"{layer}.weight"], self.weights[f"{layer}.bias"]
        )

    def inverted_residuals(self, x: Any, stages: Sequence[tuple[int, int, Any]]) -> Any:
        """Each stage has a count of blocks, a stride and an activation."""
        for stage, (count, stride, activation) in enumerate(stages, start=1):
            for i in range(count):
                block = f"blocks.{stage}.{i}"
                y = activation(self.unit(x, f"{block}.conv_pw", f"{block}.bn1"))
                y = activation(
                    self.unit(y, f"{block}.conv_dw", f"{block}.bn2", 1 if i else stride)
                )
                if self.has(f"{block}.se.conv_reduce"):
                    gate = F.relu(
                        self.conv(y.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce")
                    )
                    y = y * F.hardsigmoid(self.conv(gate, f"{block}.se.conv_expand"))
                y = self.unit(y, f"{block}.conv_pwl", f"{block}.bn3")
                x = x + y if i else y
        return x

    def as_onnx(self) -> bytes:
        """With any batch."""
        stored, axes = io.BytesIO(), {"images": {0: "batch"}}
        with warnings.catch_warnings(action="ignore"):
            example: Any = (torch.zeros(1, 3, 224, 224),)
            torch.onnx.export(
                self.eval(),
                example,
                stored,
                input_names=["images"],
                dynamic_axes=axes,
                dynamo=False,
            )
        return stored.getvalue()


class ResNet18(Network):
    checkpoint = "timm/resnet18.a1_in1k"

    def forward(self, x: Any) -> Any:
        x = F.max_pool2d(F.relu(self.unit(x, "conv1", "bn1", 2)), 3, 2, 1)
        for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
            down = f"{block}.downsample"
            stride = 2 if self.has(f"{down}.0") else 1
            y = F.relu(self.unit(x, f"{block}.conv1", f"{block}.bn1", stride))
            y = self.unit(y, f"{block}.conv2", f"{block}.bn2")
            x = F.relu(y + (x if stride == 1 else self.unit(x, f"{down}.0", f"{down}.1", 2)))
        return self.linear(F.adaptive_avg_pool2d(x, 1), "fc")


class MobileNetV2(Network):
    checkpoint = "timm/mobilenetv2_100.ra_in1k"

    def forward(self, x: Any) -> Any:
        x = F.relu6(self.unit(x, "conv_stem", "bn1", 2))
        x = F.relu6(self.unit(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
        x = self.unit(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        stages = [(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]
        x = self.inverted_residuals(x, [(*each, F.relu6) for each in stages])
        x = F.relu6(self.unit(x, "conv_head", "bn2"))
        return self.linear(F.adaptive_avg_pool2d(x, 1), "classifier")


class MobileNetV3(Network):
    checkpoint = "timm/mobilenetv3_large_100.ra_in1k"

    def forward(self, x: Any) -> Any:
        x = F.hardswish(self.unit(x, "conv_stem", "bn1", 2))
        y = F.relu(self.unit(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
        x = x + self.unit(y, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        late = [(4, 2, F.hardswish), (2, 1, F.hardswish), (3, 2, F.hardswish)]
        x = self.inverted_residuals(x, [(2, 2, F.relu), (3, 2, F.relu), *late])
        x = F.hardswish(self.unit(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
        return self.linear(
            F.hardswish(self.conv(F.adaptive_avg_pool2d(x, 1), "conv_head")), "classifier"
        )


NETWORKS = {each.__name__: each for each in (ResNet18, MobileNetV2, MobileNetV3)}
