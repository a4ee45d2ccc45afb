"""Combines one term per tap, in a program whose size has a bound."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jops.lowerings.cells import Index
from jops.shapes.sizes import are_static, ceil_div

MOST_UNROLLED = 64
_CHAINS = 4
_UNROLLED_IN_LOOP = 16
# Nested loops add up a long window as a tree, which keeps rounding errors small.
_LONGEST_LOOP = 128

type Term = Callable[[Sequence[Index]], jax.Array]
type Combine = Callable[[jax.Array, jax.Array], jax.Array]


def combined(terms: Iterable[jax.Array], combine: Combine = lax.add) -> jax.Array:
    """Combines in a few separate chains, whose steps a CPU can overlap."""
    every = list(terms)
    count = min(_CHAINS, ceil_div(len(every), _CHAINS))
    chains = (functools.reduce(combine, every[first::count]) for first in range(count))
    return functools.reduce(combine, chains)


def over_taps(term: Term, counts: Sequence[int], combine: Combine = lax.add) -> jax.Array:
    """Combines `term(taps)` over a box of taps.

    A loop may ask for taps beyond the end of the first axis, and `term` must give the
    identity of `combine` for those.
    """
    if are_static(*counts) and math.prod(counts) <= MOST_UNROLLED:
        box = itertools.product(*map(range, counts))
        return combined(map(term, box), combine)
    identity = term(_unravelled(jnp.asarray(math.prod(counts), np.int32), counts))

    def run(first: Index, count: int) -> jax.Array:
        if not are_static(count):
            step = 1
        elif count <= _UNROLLED_IN_LOOP:
            terms = (term(_unravelled(first + i, counts)) for i in range(count))
            return combined(terms, combine)
        else:
            step = _UNROLLED_IN_LOOP
            while step * _LONGEST_LOOP < count:
                step *= _LONGEST_LOOP
        return lax.fori_loop(
            np.int32(0),
            jnp.asarray(ceil_div(count, step), np.int32),
            lambda i, so_far: combine(so_far, run(first + i * step, step)),
            identity,
        )

    return run(0, math.prod(counts))


def _unravelled(number: Index, counts: Sequence[int]) -> list[Index]:
    taps = []
    for count in counts[:0:-1]:
        number, tap = jnp.divmod(number, count)
        taps.append(tap)
    return [number, *taps[::-1]]
