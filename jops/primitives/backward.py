"""Transposes chains, and merges each with the steps that made its cotangents.

So the gradient of a norm is two passes, and that of an activation is part of the next layer's
input gradient.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jops.lowerings.chain import Results
from jops.lowerings.conv.epilogue import Operands, is_whole
from jops.primitives import chain, fused, origins
from jops.primitives.base import define_batching, is_staged
from jops.primitives.origins import OfConvolution, OfFormula
from jops.shapes import derivatives
from jops.shapes.formula import IDENTITY, SUM, Formula, Tape
from jops.shapes.layout import Shape

# Storing a cotangent and reading it back costs as much as reading two arrays.
_MOST_WHOLE_OPERANDS = 2
_MOST_OPERANDS = 20


def _merged(formula: Formula, grid: Shape, operands: Sequence[Any]) -> OfFormula:
    """With the formulas of its operands in their place, and each distinct operand once."""
    formula, used = formula.pruned()
    operands, parts = [operands[i] for i in used], []
    room = _MOST_OPERANDS - len(operands)
    for x in operands:
        origin = origins.of(x)
        fits = (
            isinstance(origin, OfFormula) and x.shape == grid and len(origin.operands) <= room
        )
        parts.append(
            origin if fits and isinstance(origin, OfFormula) else OfFormula(IDENTITY, [x])
        )
        room -= len(parts[-1].operands) - 1
    leaves = {id(x): x for part in parts for x in part.operands}
    tape, numbers = Tape(len(leaves)), {key: i for i, key in enumerate(leaves)}
    inputs = [
        tape.apply(part.formula, *(numbers[id(x)] for x in part.operands)) for part in parts
    ]
    values = tape.copy(formula, inputs)
    return OfFormula(tape.formula(*(values[i] for i in formula.outputs)), list(leaves.values()))


def _bind(
    formula: Formula, grid: Shape, results: Results, operands: Sequence[Any]
) -> list[Any]:
    if not results or not is_staged():
        return chain.bind(formula, grid, results, *operands)
    formula, operands = _merged(formula, grid, operands)
    wanted = list(zip(formula.outputs, results, strict=True))
    distinct = list(dict.fromkeys(wanted))
    formula = formula.giving([output for output, _ in distinct])
    values, is_hosted = _run(formula, grid, [result for _, result in distinct], operands)
    whole = {
        output: y for (output, _), y in zip(distinct, values, strict=True) if y.shape == grid
    }
    if not is_hosted or len(wanted) == 1:
        shared = {output for output, result in wanted if wanted.count((output, result)) > 1}
        _note_origins(formula, operands, whole, shared)
    return [values[distinct.index(each)] for each in wanted]


def _run(
    formula: Formula, grid: Shape, results: Results, operands: Sequence[Any]
) -> tuple[list[Any], bool]:
    """Also says whether a convolution has taken the formula as its epilogue."""
    hosts = [i for i, x in enumerate(operands) if isinstance(origins.of(x), OfConvolution)]
    suits = all(shape == grid for shape, _ in results) and all(
        x.shape == grid or not is_whole(x) for x in operands
    )
    if not (hosts and suits and operands[hosts[0]].shape == grid):
        for i in hosts:
            origins.forget(operands[i])
        return chain.bind(formula, grid, results, *operands), False
    origin: Any = origins.of(operands[hosts[0]])
    order = [hosts[0], *(i for i in range(len(operands)) if i != hosts[0])]
    tape = Tape(len(order))
    values = tape.copy(formula, list(map(order.index, range(len(order)))))
    epilogue = tape.formula(*(values[i] for i in formula.outputs))
    given = Operands(*origin.operands)._replace(extras=[operands[i] for i in order[1:]])
    return fused.bind(
        origin.conv_pass, given, epilogue, [d for _, d in results], **origin.params
    ), True


def _note_origins(
    formula: Formula, operands: Sequence[Any], whole: dict[int, Any], shared: set[int]
) -> None:
    """A result that is `shared`, or that another is made of, is stored."""
    count, parts = len(operands), {}
    for output in whole:
        earlier = [each for each in whole if count <= each < output]
        tape = Tape(count + len(earlier))
        values = tape.copy(formula, range(count), dict(zip(earlier, itertools.count(count))))
        own, used = tape.formula(values[output]).pruned()
        shared.update(earlier[i - count] for i in used if i >= count)
        arrays = [*operands, *map(whole.__getitem__, earlier)]
        parts[output] = OfFormula(own, [arrays[i] for i in used])
    for output, part in parts.items():
        reads = sum(x.shape == whole[output].shape for x in part.operands)
        if output not in shared and reads <= _MOST_WHOLE_OPERANDS:
            origins.note(whole[output], part)


def _transpose_chain(
    cotangents: Any, *operands: Any, formula: Formula, grid: Shape, **_: Any
) -> Any:
    wanted = tuple(map(ad.is_undefined_primal, operands))
    given = tuple(not isinstance(each, ad.Zero) for each in cotangents)
    formula, moves = derivatives.cotangents(formula, wanted, given)
    results = [(x.aval.shape, x.aval.dtype) for x in itertools.compress(operands, moves)]
    values = iter(
        _bind(formula, grid, results, (*operands, *itertools.compress(cotangents, given)))
    )
    return [next(values) if each else None for each in moves]


def _transpose_fork(cotangents: Any, x: Any) -> list[Any]:
    given = [each for each in cotangents if not isinstance(each, ad.Zero)]
    if len(given) < 2:
        return given or [None]
    return _bind(SUM, x.aval.shape, [(x.aval.shape, x.aval.dtype)], given)


fork_p = Primitive("jops_fork")
"""An array twice. JAX would add up its readers' cotangents in a step that cannot be merged."""
fork_p.multiple_results = True
fork_p.def_impl(lambda x: [x, x])
fork_p.def_abstract_eval(lambda x: [x, x])
mlir.register_lowering(fork_p, lambda _, x: [x, x])
define_batching(fork_p, lambda operands, axes: (fork_p.bind(*operands), [*axes, *axes]))
ad.primitive_jvps[fork_p] = lambda primals, tangents: (
    [*primals, *primals],
    fork_p.bind(*tangents),
)
ad.primitive_transposes[fork_p] = _transpose_fork
ad.primitive_transposes[chain.chain_p] = _transpose_chain
