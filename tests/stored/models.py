"""The models whose parameters and exports are stored, and a way to store them."""

import pathlib
import sys

import jax
import numpy as np

import jops

SHAPE = (10, 10, 4)
TORCH = {"padding": 1, "convention": "torch", "feature_group_count": 2}
LAYERS = {  # class, output channels, options
    "conv": ("Conv", 6, {"feature_group_count": 2}),
    "depthwise": ("DepthwiseConv", None, {"multiplier": 2}),
    "fused": ("FusedConv", 6, {"activation": "relu"}),
    "transposed": ("ConvTranspose", 6, {"strides": (2, 2)}),
    "torch": ("ConvTranspose", 6, {"strides": (2, 2), **TORCH}),
}
EXPORTS = {  # sizes, whether its gradient is stored too
    "fixed": ("2, 10, 10, 4", True),
    "any_batch": ("b, 10, 10, 4", False),
    "any_size": ("b, h, w, 4", False),
}


def linen_layer(name):
    cls, outputs, options = LAYERS[name]
    return getattr(jops.linen, cls)(*[outputs] * bool(outputs), (3, 2), **options)


def nnx_layer(name):
    from flax import nnx

    cls, outputs, options = LAYERS[name]
    sizes = [SHAPE[-1], *[outputs] * bool(outputs)]
    return getattr(jops.nnx, cls)(*sizes, (3, 2), **options, rngs=nnx.Rngs(0))


def network(x, dense, thin):
    return jops.max_pool(jops.depthwise_conv(jops.conv(x, dense), thin), 2)


def store(folder):
    from flax import nnx, serialization

    rng = np.random.default_rng(0)

    def random(tree):
        return jax.tree.map(lambda p: rng.standard_normal(p.shape, np.float32), tree)

    x = np.zeros((1, *SHAPE), np.float32)
    trees = {
        "linen": {name: linen_layer(name).init(jax.random.key(0), x) for name in LAYERS},
        "nnx": {name: nnx.to_pure_dict(nnx.state(nnx_layer(name))) for name in LAYERS},
    }
    for name, tree in trees.items():
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(random(tree)))
    kernels = [jax.ShapeDtypeStruct(s, np.float32) for s in ((3, 3, 4, 8), (3, 3, 1, 8))]
    for name, (sizes, with_gradient) in EXPORTS.items():
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), np.float32)
        exporter = jax.export.export(jax.jit(network), platforms=["cpu", "cuda", "tpu"])
        data = exporter(spec, *kernels).serialize(vjp_order=int(with_gradient))
        (folder / f"{name}.jaxexport").write_bytes(data)


if __name__ == "__main__":
    # Source locations would put this machine's paths into the exports.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    store(pathlib.Path(sys.argv[1]))
