"""Finds the stretches of a program that move less memory in slices of their batch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, new_jaxpr_eqn
from jax.interpreters import partial_eval

from jops.codegen import machine
from jops.primitives.chain import chain_p
from jops.primitives.slices import WINDOWED, in_slices_p, operands_with_batch
from jops.programs.jaxprs import is_variable, shape_of
from jops.shapes.geometry import ConvGeometry

# In bytes for each worker: an array that stays in the caches, the largest array of a slice, and
# as much memory as could be moved while a kernel starts.
_CACHED, _SLICE, _START = 2**21, 3 * 2**20, 2**15
# A result is cleared, and each slice of it is then read and written again.
_COPIES_OF_RESULTS = 3
# Transformed weights are larger, and fewer pixels share each load of them.
_READS_OF_WEIGHTS = 2


class _Step(NamedTuple):
    """`inputs` are the variables that earlier steps of its run do not make."""

    eqn: JaxprEqn
    inputs: list[tuple[Var, bool]]


class _Stretch(NamedTuple):
    """The first `length` steps of a run, in slices of `size` samples."""

    length: int
    size: int
    outputs: list[Var]


def run(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Gives `function(*arrays)`."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
    jaxpr, _ = partial_eval.dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)
    sliced = jaxpr.replace(eqns=list(_in_stretches(jaxpr)))
    results = jax.core.eval_jaxpr(sliced, traced.consts, *arrays)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _in_stretches(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    eqns, start = jaxpr.eqns, 0
    readers = [*(eqn.invars for eqn in eqns), jaxpr.outvars]
    last_reads = {v: i for i, each in enumerate(readers) for v in filter(is_variable, each)}
    while start < len(eqns):
        steps = list(_run_of_steps(eqns[start:])) if eqns[start].primitive in WINDOWED else []
        size = _slice_size(steps)
        if size and (stretch := _best_stretch(steps, size, start, last_reads)):
            count = stretch.length
            yield _as_one(steps[:count], stretch, jaxpr.debug_info.with_unknown_names())
        else:
            count = 1 if size else max(len(steps), 1)
            yield from eqns[start : start + count]
        start += count


def _run_of_steps(eqns: Sequence[JaxprEqn]) -> Iterator[_Step]:
    """As many as keep the samples of the first one's batch apart."""
    batch, made = shape_of(eqns[0].outvars[0])[0], set[Var]()
    roles: dict[Var, bool] = {}
    for eqn in eqns:
        if not (flags := operands_with_batch(eqn, batch)):
            return
        read: Any = [
            (v, has) for v, has in zip(eqn.invars, flags, strict=True) if is_variable(v)
        ]
        # One array may be both samples and weights.
        if any(
            roles.setdefault(v, has_batch or v in made) != has_batch for v, has_batch in read
        ):
            return
        yield _Step(eqn, [(v, has_batch) for v, has_batch in read if v not in made])
        made.update(eqn.outvars)


def _bytes(variable: Any) -> int:
    return math.prod(shape_of(variable)) * variable.aval.dtype.itemsize


def _slice_size(steps: Sequence[_Step]) -> int | None:
    """Slices are equal, so that each kernel is compiled once."""
    results = [v for step in steps for v in step.eqn.outvars]
    largest, most = max(map(_bytes, results), default=0), _SLICE * machine.current().workers
    if largest <= most or (batch := shape_of(results[0])[0]) == 1:
        return None
    return next(n for n in range(max(batch * most // largest, 1), 0, -1) if batch % n == 0)


def _best_stretch(
    steps: Sequence[_Step], size: int, start: int, last_reads: Mapping[Any, int]
) -> _Stretch | None:
    """That which saves the most bytes, if any does."""
    workers, best, most = machine.current().workers, None, 0
    repeats = shape_of(steps[0].eqn.outvars[0])[0] // size - 1
    saved, sliced, live = 0, set[Var](), list[Var]()
    for count, (eqn, inputs) in enumerate(steps, 1):
        new = {v for v, has_batch in inputs if has_batch} - sliced
        sliced |= new
        saved -= sum(map(_bytes, new))
        if eqn.primitive in (*WINDOWED, chain_p):
            saved += sum(n for n in map(_bytes, eqn.outvars) if n > _CACHED * workers)
            saved -= repeats * _START * workers
        if isinstance(g := eqn.params.get("geometry"), ConvGeometry):
            saved -= repeats * _READS_OF_WEIGHTS * math.prod(g.shape("w")) * g.dtype.itemsize
        live = [v for v in (*live, *eqn.outvars) if last_reads.get(v, 0) >= start + count]
        if (total := saved - _COPIES_OF_RESULTS * sum(map(_bytes, live))) > most:
            best, most = _Stretch(count, size, live), total
    return best


def _as_one(steps: Sequence[_Step], stretch: _Stretch, debug_info: Any) -> JaxprEqn:
    inputs = dict(each for step in steps for each in step.inputs)
    eqns = [step.eqn for step in steps]
    inner = Jaxpr((), list(inputs), stretch.outputs, eqns, debug_info=debug_info)
    params = {"jaxpr": inner, "has_batch": tuple(inputs.values()), "size": stretch.size}
    return new_jaxpr_eqn(list(inputs), stretch.outputs, in_slices_p, params, frozenset())
