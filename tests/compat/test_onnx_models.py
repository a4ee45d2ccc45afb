"""Whole ONNX graphs, against ONNX Runtime and PyTorch."""

import importlib
import io

import jax
import numpy as np
import pytest

import jops
from jops.compat.onnx import load
from tests import oracle
from tests.samples import flat, normal

onnx, runtime, torch, _ = map(
    pytest.importorskip, ("onnx", "onnxruntime", "torch", "huggingface_hub")
)
nn, F = torch.nn, torch.nn.functional
classic = importlib.import_module("benchmarks.onnx_files").classic


def with_runtime(model, x):
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {session.get_inputs()[0].name: x})


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_classic_networks(rng, name):
    model, x = classic(name, rng), normal(rng, 1, 3, 224, 224)
    oracle.assert_close(jops.freeze(load(model))(x)[0], with_runtime(model, x)[0], 1e-4)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.PReLU(8), nn.BatchNorm2d(8))
        self.deep = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect"),
            nn.GroupNorm(2, 8),
            nn.GELU(),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(16, 8, 2, 2), nn.Hardswish(), nn.PixelShuffle(2)
        )

    def forward(self, x):
        skip = self.down(x)
        deep = F.interpolate(self.deep(skip), skip.shape[2:], mode="bilinear")
        y = self.up(torch.cat([skip, deep], 1))[:, :, 1:, ::2]
        return y.softmax(1), y.reshape(y.shape[0], -1).mean(1)


def exported(opset=17):
    torch.manual_seed(0)
    module, stored, axes = UNet().eval(), io.BytesIO(), {"x": {0: "b", 2: "h", 3: "w"}}
    for parameter in module.parameters():  # Or the exporter would store equal ones as one.
        parameter.data += torch.rand_like(parameter) / 10
    example = (torch.zeros(1, 3, 8, 8),)
    torch.onnx.export(
        module,
        example,
        stored,
        input_names=["x"],
        dynamic_axes=axes,
        dynamo=False,
        opset_version=opset,
    )
    return module, onnx.load_from_string(stored.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 20])
def test_dynamic_axes_and_symbolic_export(rng, opset):
    (module, proto), x = exported(opset), normal(rng, 2, 3, 11, 14)
    model, expected = load(proto), tuple(y.detach().numpy() for y in module(torch.tensor(x)))
    jax.tree.map(oracle.assert_close, model(x=x.astype(float)), expected)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, h + 4, w + 4"), np.float32)
    stored = jax.export.export(jax.jit(jops.freeze(model)))(spec)
    jax.tree.map(oracle.assert_close, stored.call(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_it_trains_its_weights_and_not_its_statistics(rng):
    optax = pytest.importorskip("optax")
    (module, proto), x = exported(), normal(rng, 2, 3, 8, 8)
    model, optimizer = load(proto), optax.sgd(0.1)
    assert not [name for name in model.weights if "running" in name]
    grads = jax.jit(jax.grad(lambda model: model(x)[1].sum()))(model)
    trained = optax.apply_updates(model, optimizer.update(grads, optimizer.init(model))[0])
    module(torch.tensor(x))[1].sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    oracle.assert_close(trained(x)[1], module(torch.tensor(x))[1].detach().numpy(), 1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_quantized_graphs(rng, tmp_path, form):
    from onnxruntime import quantization

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = (
                nn.Conv2d(3, 8, 3),
                nn.Conv2d(8, 8, 1),
                nn.Linear(8, 40),
            )

        def forward(self, x):
            x = self.first(x).relu()
            return self.last(F.adaptive_avg_pool2d(x + self.second(x), 1).flatten(1))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    torch.manual_seed(0)
    x, path = normal(rng, 4, 3, 6, 6), tmp_path / "model.onnx"
    batches, kind = iter([{"x": x}]), quantization.QuantType.QUInt8
    torch.onnx.export(Residual(), (torch.tensor(x),), path, input_names=["x"], dynamo=False)
    options = {"activation_type": kind, "reduce_range": True, "per_channel": True}
    quantization.quantize_static(
        path, path, Reader(), quantization.QuantFormat[form], **options
    )
    model = load(path)
    assert not model.weights
    oracle.assert_close(model(x)[0], with_runtime(onnx.load(path), x)[0], 0.01)


def parsed(body, opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "mine" : 1]>'
    return onnx.parser.parse_model(f"{header} g (float[N, 2] x) => (float[N, 2] y) {body}")


def test_operators_of_ones_own():
    model = parsed("{ a = mine.Scale<by = 3.0>(x) b = Hardmax(a) y = Relu(b) }")
    with pytest.raises(ValueError, match=r"lacks: Hardmax, mine\.Scale\."):
        load(model)
    own = {"mine.Scale": lambda x, by: x * by, "Hardmax": lambda x: x - 4}
    assert flat(load(model, own)(np.array([[1.0, 2.0]]))[0]) == [0, 2]


def test_an_older_opset_keeps_its_meaning():
    text = "<int64[3] shape = {1, 2, 2}> { a = Reshape(x, shape) y = Softmax(a) }"
    x = np.zeros((2, 2), "f")
    assert [flat(load(parsed(text, opset))(x)[0])[0] for opset in (12, 13)] == [0.25, 0.5]


def test_files(tmp_path):
    model = parsed("{ y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2, 3], "f"), "w"))
    path, whole = tmp_path / "a módel.ONNX", model.SerializeToString()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    for source in (path, str(path), whole, io.BytesIO(whole)):
        assert flat(load(source)(np.ones((1, 2)))[0]) == [2, 3]
    with pytest.raises(ValueError, match="external file"):
        load(path.read_bytes())
    (tmp_path / "weights").write_bytes(b"cut")
    for source in (
        path,
        whole[:-9],
        b"",
        b"version https://git-lfs",
        parsed("{ y = Relu(z) }"),
    ):
        with pytest.raises(ValueError, match="damaged"):
            load(source)


def test_wrong_inputs():
    model = load(parsed("{ y = Relu(x) }"))
    with pytest.raises(jops.ShapeError, match=r"`x` has shape \(2, 3\).*\('N', 2\)"):
        model(np.ones((2, 3)))
    with pytest.raises(TypeError, match=r"takes the inputs \['x'\]"):
        model()
