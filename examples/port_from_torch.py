"""Takes a PyTorch model through ONNX to JAX, freezes it, quantizes it and exports it.

Run it as `python -m examples.port_from_torch`. It writes `resnet18.jaxexport`.
"""

import pathlib

import jax
import numpy as np

import jops
from examples import pretrained


def main() -> None:
    model = jops.compat.onnx.load(pretrained.ResNet18().as_onnx())
    quantized = jops.quantize_model(model, np.split(pretrained.crops(32, seed=0), 4))
    print(quantized.report)

    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 224, 224"), np.float32)
    path = pathlib.Path("resnet18.jaxexport")
    path.write_bytes(jax.export.export(jax.jit(quantized))(images).serialize())
    exported = jax.export.deserialize(bytearray(path.read_bytes())).call

    cat = pretrained.photographs("chelsea")
    forms = {
        "loaded": model,
        "frozen": jops.freeze(model),
        "int8": quantized,
        "exported": exported,
    }
    for name, function in forms.items():
        (logits,) = function(cat)
        print(f"{name}: ImageNet class {logits.argmax()}, logit {logits.max():.2f}")


if __name__ == "__main__":
    main()
