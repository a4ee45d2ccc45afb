"""ONNX graphs that others have exported.

The classic networks ship with `onnx`. The Piper voice is Rhasspy's, from Hugging Face.
"""

import pathlib

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

_FOLDER = pathlib.Path(onnx.__file__).parent / "backend/test/data/light"
CLASSICS = sorted(path.stem.removeprefix("light_") for path in _FOLDER.glob("*.onnx"))


def classic(name: str, rng: np.random.Generator) -> onnx.ModelProto:
    """With seeded weights in place of its constant ones, and without its softmax."""
    model = onnx.load(_FOLDER / f"light_{name}.onnx")
    graph, stored = (
        model.graph,
        {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer},
    )
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = stored[node.input[0]]
        w = rng.random(shape, np.float32) - np.float32(0.5)
        is_matrix = len(shape) > 1 and np.prod(shape[1:]) > 1
        w = w * np.float32((12 / np.prod(shape[1:])) ** 0.5) if is_matrix else w / 2 + 0.6
        graph.initializer.append(onnx.numpy_helper.from_array(w, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].name = graph.node.pop().input[0]
    model.ir_version = 7
    return model


def piper_decoder() -> onnx.ModelProto:
    """The part of `en_US-ljspeech-medium` that makes sound from `(batch, 192, frames)`."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = onnx.load(hf_hub_download("rhasspy/piper-voices", voice))
    nodes = [node for node in model.graph.node if "/dec/" in node.name]
    first = next(node for node in nodes if "conv_pre" in node.name)
    ends = first.input[0], nodes[-1].output[0]
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3)
        for name in ends
    )
    return onnx.utils.Extractor(model).extract_model([ends[0]], [ends[1]])
