"""Real checkpoints on real photographs, against PyTorch."""

import importlib

import numpy as np
import pytest

import jops
from tests import oracle

torch = pytest.importorskip("torch")
for module in ("huggingface_hub", "onnx", "safetensors", "skimage"):
    pytest.importorskip(module)
pretrained = importlib.import_module("examples.pretrained")


def test_mobilenet_v3_frozen_and_in_int8():
    network, images = pretrained.MobileNetV3(), pretrained.crops(8, seed=1)
    expected, model = (
        network(torch.tensor(images)).numpy(),
        jops.compat.onnx.load(network.as_onnx()),
    )
    assert 281 <= expected[1].argmax() <= 285  # ImageNet's domestic cats.
    oracle.assert_close(jops.freeze(model)(images)[0], expected, 1e-4)
    quantized = jops.quantize_model(model, np.split(pretrained.crops(16, seed=0), 2))
    assert np.linalg.norm(quantized(images)[0] - expected) < 0.05 * np.linalg.norm(expected)
    assert 0.5 < quantized.report.share < 1
