"""The generated kernels, as lowerings."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.codegen import machine
from jops.codegen.storage import PAIR, UINT8, element_of, word_of
from jops.kernels import channelwise, direct, winograd
from jops.kernels.epilogue import Signature
from jops.kernels.walk import Walk
from jops.lowerings import native
from jops.lowerings.conv import words
from jops.lowerings.conv.epilogue import Epilogue, Operands, is_whole
from jops.lowerings.conv.problem import Lowering, Problem, bias_grad
from jops.lowerings.conv.weights import adjoint_kernel, swap_channels
from jops.lowerings.formulas import BYTES, FLOATS
from jops.shapes.formula import IDENTITY
from jops.shapes.geometry import ConvPass

# Cells with fewer differ so much in size that many tiles would get direct sums.
_FEWEST_TRANSFORMED_CHANNELS = 8
_MOST_BYTE_TERMS = 2**16
# Fewer are packed in each call, at a cost that is lost in the call's own.
_FEWEST_FIXED_WEIGHTS = 2**12
_ELEMENTS = (*FLOATS, *BYTES, np.int32)


def _refusal(problem: Problem) -> str | None:
    g, dtype = problem.geometry, problem.geometry.dtype
    reason = native.refusal(
        problem.target, FLOATS[0] if dtype == np.int8 else dtype, (*g.shape("x"), *g.shape("w"))
    )
    if not reason and dtype == np.int8:
        is_short = math.prod(g.taps) * problem.walk.depth <= _MOST_BYTE_TERMS
        if problem.conv_pass is ConvPass.KERNEL_GRAD or not is_short:
            return f"it takes no kernel gradient of int8, and {_MOST_BYTE_TERMS} terms at most"
    return reason


def _run(
    algorithm: Any,
    plan: Any,
    problem: Problem,
    given: Operands,
    epilogue: Epilogue,
    word: str | None = None,
    repeats: int = 1,
) -> list[jax.Array]:
    """For a kernel gradient, a bias in `epilogue` says that its gradient is wanted."""
    a, b, bias, zero_point, extras = given
    signature = Signature(element_of(a.dtype), element_of(b.dtype), word, epilogue.bias)
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        return native.run(algorithm.write_kernel_grad, (plan, signature), a, b)

    def per_channel(x: Any, dtype: Any) -> Any:
        channels = problem.walk.target_shape[-1]
        return jnp.tile(jnp.broadcast_to(x.astype(dtype).reshape(-1), channels), repeats)

    extras = [x if is_whole(x) else per_channel(x, np.float32) for x in extras]
    # A kernel saturates its bytes, but plain sums wrap, as lax's do.
    stored = FLOATS if epilogue.formula == IDENTITY else _ELEMENTS
    dtypes = (d if d in stored else problem.geometry.sum_dtype for d in epilogue.dtypes)
    signature = dataclasses.replace(
        signature,
        has_bias=bias is not None,
        has_zero_point=zero_point is not None,
        formula=epilogue.formula,
        extras=tuple((x.ndim > 1, element_of(x.dtype)) for x in extras),
        results=tuple(map(element_of, dtypes)),
        has_fixed_weights=isinstance(b, np.ndarray) and b.size >= _FEWEST_FIXED_WEIGHTS,
    )
    bias = None if bias is None else per_channel(bias, problem.geometry.sum_dtype)
    if zero_point is not None and not word:
        zero_point = zero_point.astype(np.float32)
    return native.run(
        algorithm.write_across, (plan, signature), a, b, bias, zero_point, *extras
    )


def _adjoint(problem: Problem) -> Walk | None:
    """The walk from `y` to `x`, if its kernel gradient fills vectors far better."""
    if any(window.stride > 1 for window in problem.geometry.windows):
        return None
    walks = problem.walk, Walk(problem.as_forward().geometry)
    own, adjoint = (direct.cycles(walk, may_go_along_depth=False) for walk in walks)
    return walks[1] if 1.25 * adjoint < own else None


def _direct_cycles(problem: Problem) -> tuple[float, Problem | None]:
    """The least, and the same problem in words if those take it."""

    def cycles(problem: Problem, may_go_along_depth: bool) -> float:
        if problem.conv_pass is ConvPass.KERNEL_GRAD:
            return direct.cycles(_adjoint(problem) or problem.walk, may_go_along_depth=False)
        return direct.cycles(problem.walk, may_go_along_depth)

    plain, packed = cycles(problem, problem.geometry.dtype != np.int8), words.counted(problem)
    if packed and cycles(packed, False) < plain:
        return cycles(packed, False), packed
    return plain, None


def _direct(problem: Problem, given: Operands, epilogue: Epilogue) -> list[jax.Array]:
    word, g = None, problem.geometry
    if packed := _direct_cycles(problem)[1]:
        given, problem, word = words.operands(problem, given), packed, element_of(g.dtype)
    if problem.conv_pass is not ConvPass.KERNEL_GRAD:
        return _run(direct, problem.walk, problem, given, epilogue, word)
    if adjoint := _adjoint(problem):
        (dw,) = _run(direct, adjoint, problem, Operands(given.b, given.a), Epilogue(), word)
        dw = adjoint_kernel(dw, adjoint.groups)
    elif word:
        (dw,) = _run(direct, problem.walk, problem, given, Epilogue(), word)
    else:
        return _run(direct, problem.walk, problem, given, epilogue)
    return [dw, bias_grad(given.b, g)] if epilogue.bias else [dw]


def _tiling(problem: Problem) -> winograd.Tiling | None:
    """Bytes are transformed only where they would be multiplied as int16 anyway."""
    if problem.geometry.dtype != np.int8:
        return winograd.cheapest(problem.walk, problem.has_fixed_weights)
    packed = words.counted(problem) if word_of(UINT8) == PAIR else None
    return winograd.cheapest(packed.walk, problem.has_fixed_weights) if packed else None


def _winograd(problem: Problem, given: Operands, epilogue: Epilogue) -> list[jax.Array]:
    if (tiling := _tiling(problem)) is None:
        # Each phase of this input gradient has one tap.
        return _direct(problem, given, epilogue)
    word = element_of(problem.geometry.dtype) if tiling.is_exact else None
    return _run(winograd, tiling, problem, words.operands(problem, given), epilogue, word)


def _winograd_refusal(problem: Problem) -> str | None:
    g = problem.geometry
    if reason := _refusal(problem):
        return reason
    if g.dtype == np.int8:
        needs = "of int8 it takes windows of the forward pass, on an x86 processor without VNNI"
        return None if _tiling(problem) else needs
    if g.precision is lax.Precision.HIGHEST:
        return 'precision="highest" allows direct sums only'
    if winograd.cheapest(Walk(g)) is None:
        return "it needs an axis with centred padding, and at most 8192 terms in a sum"
    return None


def _channelwise(problem: Problem, given: Operands, epilogue: Epilogue) -> list[jax.Array]:
    walk = problem.walk
    if not channelwise.Lanes(walk).groups:
        return _direct(problem, given, epilogue)  # One group fills a vector.
    pack = channelwise.Lanes(walk).pack
    if problem.conv_pass is ConvPass.KERNEL_GRAD:
        results = _run(channelwise, walk, problem, given, epilogue)
        return [each.reshape(*each.shape[:-1], pack, -1).sum(-2) for each in results]
    if problem.geometry.dtype == np.int8 and channelwise.takes_words(walk):
        return _run(channelwise, walk, problem, words.along_lines(given), epilogue, UINT8)
    w = jnp.asarray(given.b, np.float32)
    w = jnp.tile(swap_channels(w, walk.groups) if walk.transposed else w, pack)
    return _run(channelwise, walk, problem, given._replace(b=w), epilogue, repeats=pack)


def _lowering(
    name: str, run: Callable[..., list[jax.Array]], refusal: Callable[[Problem], str | None]
) -> Lowering:
    def plain(a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
        return run(problem, Operands(a, b), Epilogue(dtypes=(problem.out_dtype,)))[0]

    return Lowering(
        name=name,
        forward=plain,
        input_grad=plain,
        kernel_grad=plain,
        refusal=refusal,
        fused=run,
    )


DIRECT = _lowering("direct", _direct, _refusal)
WINOGRAD = _lowering("winograd", _winograd, _winograd_refusal)
CHANNELWISE = _lowering(
    "channelwise", _channelwise, lambda p: _refusal(p) or channelwise.refusal(p.walk)
)


def pick(problem: Problem) -> Lowering:
    """The kernel that has the least to do."""
    walk, is_fixed = problem.walk, problem.has_fixed_weights
    cycles, packed = _direct_cycles(problem)
    weights = math.prod((packed or problem).geometry.shape("w"))
    options = [(cycles + is_fixed * winograd.streaming(weights), DIRECT)]
    # A channelwise kernel loads each weight for few products, so they must be in the cache.
    terms = math.prod(problem.geometry.taps) * walk.depth
    is_shallow = walk.depth == 1 or (walk.depth * walk.axes[-1].spacing <= 32 and terms <= 1024)
    # Nor has it cells to share among the targets of a plain matrix product.
    is_matrix = walk.most_taps == walk.groups == 1 and walk.width >= machine.current().lanes
    if (
        is_shallow
        and not is_matrix
        and channelwise.Lanes(walk).groups
        and not CHANNELWISE.refusal(problem)
    ):
        options.append((channelwise.Lanes(walk).cycles(), CHANNELWISE))
    is_deep = walk.depth >= _FEWEST_TRANSFORMED_CHANNELS
    if is_deep and not WINOGRAD.refusal(problem) and (tiling := _tiling(problem)):
        # The others compile sooner and round less, so they win a close race.
        options.append((1.15 * tiling.cycles(), WINOGRAD))
    return min(options, key=lambda option: option[0])[1]
