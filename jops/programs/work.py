"""What one equation costs, and how it will be lowered."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jops.lowerings import sampling
from jops.lowerings.conv import select as conv_select
from jops.lowerings.conv.problem import Problem
from jops.lowerings.pool import select as pool_select
from jops.lowerings.target import Target
from jops.primitives import conv, fused, pool
from jops.primitives.sampling import resample_p
from jops.programs import stock
from jops.programs.jaxprs import inner_programs, shape_of
from jops.shapes.geometry import ConvPass
from jops.shapes.layout import Shape
from jops.shapes.window import PoolAxis

_PASSES = {primitive: each for each, primitive in conv.PRIMITIVES.items()}
_PASSES[conv.parameter_grads_p] = ConvPass.KERNEL_GRAD


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """`windows` slide over spatial `sizes`; they are empty if nothing slides.

    For a stock op, `axes` has where each of them is in its operand and in its result.
    """

    eqn: JaxprEqn
    flops: int
    lowering: str
    windows: tuple[PoolAxis, ...] = ()
    sizes: Shape = ()
    axes: tuple[tuple[int, int], ...] = ()
    transposed: bool = False


def is_step(eqn: JaxprEqn) -> bool:
    """Whether it is one of jops's primitives that `within` gives."""
    return eqn.primitive in (*_PASSES, fused.fused_p, *pool.STEPS, resample_p)


def within(eqn: JaxprEqn) -> Iterator[Work]:
    """The convolutions and pools in an equation, at any depth."""
    if eqn.primitive in (*_PASSES, fused.fused_p):
        yield _convolution(eqn)
    elif eqn.primitive in pool.STEPS:
        yield _pool(eqn)
    elif eqn.primitive is resample_p:
        yield _resampling(eqn)
    elif eqn.primitive.name in stock.NAMES:
        yield _stock(eqn)
    else:
        for program in inner_programs(eqn):
            turns = _turns(eqn, program)
            for part in itertools.chain.from_iterable(map(within, program.eqns)):
                yield dataclasses.replace(part, flops=turns * part.flops)


def products(eqn: JaxprEqn) -> int:
    """The multiplications of the convolutions in an equation."""
    kinds = (*_PASSES, fused.fused_p)
    return sum(part.flops // 2 for part in within(eqn) if part.eqn.primitive in kinds)


def _turns(eqn: JaxprEqn, program: Jaxpr) -> int:
    if eqn.primitive.name != "shard_map":
        return eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return math.prod(shape_of(eqn.outvars[0])) // math.prod(shape_of(program.outvars[0]))


def _convolution(eqn: JaxprEqn) -> Work:
    conv_pass, g = eqn.params.get("conv_pass") or _PASSES[eqn.primitive], eqn.params["geometry"]
    is_fixed = eqn.params.get("weights") is not None
    problem = Problem(conv_pass, g, _target(eqn), eqn.params["out_dtype"], is_fixed)
    if split := conv_select.split_of(problem):
        problem = conv_select.on_shard(problem, split)
    transposed = conv_pass is ConvPass.INPUT_GRAD
    return Work(
        eqn=eqn,
        flops=2 * g.products,
        lowering=conv_select.pick(problem, eqn.params["implementation"]).name,
        windows=() if conv_pass is ConvPass.KERNEL_GRAD else g.windows,
        sizes=g.out_sizes if transposed else g.sizes,
        transposed=transposed,
    )


def _pool(eqn: JaxprEqn) -> Work:
    g, step = eqn.params["geometry"], pool.STEPS[eqn.primitive]
    transposed, x = step in pool.TO_INPUT, _operand(eqn)
    taps = () if step.endswith("_argmax") else g.taps
    split = pool_select.split_of(step, x, g, _target(eqn))
    target = split.local if split else _target(eqn)
    return Work(
        eqn=eqn,
        flops=math.prod((x.shape[0], x.shape[-1], *g.out_sizes, *taps)),
        lowering=pool_select.pick(step, g, x, target, eqn.params["implementation"]).name,
        windows=g.windows,
        sizes=g.out_sizes if transposed else g.sizes,
        transposed=transposed,
    )


def _resampling(eqn: JaxprEqn) -> Work:
    taps, x = eqn.params["resampling"].taps, _operand(eqn)
    outputs = x.size if eqn.params["transposed"] else math.prod(shape_of(eqn.outvars[0]))
    flops = int(eqn.params["transposed"]) if taps == 1 else 2 * taps
    return Work(eqn=eqn, flops=outputs * flops, lowering=sampling.name(x, _target(eqn)))


def _operand(eqn: JaxprEqn) -> Any:
    return eqn.invars[0].aval


def _target(eqn: JaxprEqn) -> Target:
    return Target.while_tracing(_operand(eqn))


def _stock(eqn: JaxprEqn) -> Work:
    x, y = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    windows = dict(sorted(stock.windows(stock.Op.of(eqn)).items()))
    flops = math.prod((*y, *(window.size for window in windows.values())))
    gaps, targets = eqn.params.get("base_dilation", ()), {axis: axis for axis in windows}
    if eqn.primitive.name == stock.CONVOLUTION:
        gaps, (lhs, rhs, out) = eqn.params["lhs_dilation"], eqn.params["dimension_numbers"]
        targets = dict(zip(lhs, out, strict=True))
        flops *= 2 * shape_of(eqn.invars[1])[rhs[1]]
    if max(gaps, default=1) > 1 or eqn.primitive.name.startswith("select"):
        windows = {}
    sizes = tuple(x[axis] for axis in windows)
    return Work(
        eqn=eqn,
        flops=flops,
        lowering="xla",
        windows=tuple(windows.values()),
        sizes=sizes,
        axes=tuple((axis, targets[axis]) for axis in windows),
    )
