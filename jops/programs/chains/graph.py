"""Values on one grid that may not have been computed yet, and how they then are."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util

from jops.lowerings.conv.epilogue import Operands
from jops.lowerings.formulas import FLOATS
from jops.primitives import chain, fused
from jops.primitives.backward import fork_p
from jops.shapes.formula import IDENTITY, Formula, Step, Tape
from jops.shapes.geometry import ConvPass
from jops.shapes.layout import Shape

# A derivative has twice as many, and a kernel takes thirty arrays.
_MOST_LEAVES, _MOST_STEPS = 9, 48
_SQUARE = Formula(1, (Step("mul", (0, 0)),), (1,))
_births = itertools.count()


class Convolution(NamedTuple):
    conv_pass: ConvPass
    given: Operands
    params: dict[str, Any]
    scopes: Any
    """The named scopes around it, which it keeps though it is bound later."""


@dataclasses.dataclass(eq=False)
class Node:
    """It has an `array` once that exists. Until then it is a convolution's or a formula's.

    One that `is_shared` is known to have several readers. One that `forks` has
    its readers' cotangents added up by a fused step.
    """

    shape: Shape
    dtype: np.dtype
    array: Any = None
    convolution: Convolution | None = None
    formula: Formula = IDENTITY
    operands: tuple["Node | float", ...] = ()
    is_shared: bool = False
    forks: bool = False
    sums: dict[Shape, list[jax.Array]] = dataclasses.field(default_factory=dict)
    birth: int = dataclasses.field(default_factory=_births.__next__)

    @classmethod
    def of_array(cls, array: Any) -> "Node":
        return cls(array.shape, array.dtype, array)

    @property
    def is_leaf(self) -> bool:
        return self.array is not None or self.convolution is not None

    @property
    def is_pending_convolution(self) -> bool:
        return self.array is None and self.convolution is not None

    @property
    def is_per_channel(self) -> bool:
        return set(self.shape[:-1]) == {1}


def applied(
    formula: Formula, operands: Sequence[Node | float], grid: Shape, dtype: Any
) -> Node:
    node = Node(grid, dtype, formula=formula, operands=tuple(operands))
    leaves, inner = _ancestors(node)
    if len(leaves) > _MOST_LEAVES or len(inner) > _MOST_STEPS:
        for each in operands:
            if isinstance(each, Node) and each.dtype in FLOATS:
                computed(each)
    return node


def _ancestors(root: Node) -> tuple[list[Node], list[Node]]:
    """The leaves, and the other nodes in an order in which they can be computed."""
    found, waiting = {root}, [root]
    while waiting:
        node = waiting.pop()
        new = {x for x in node.operands if isinstance(x, Node) and not node.is_leaf} - found
        found |= new
        waiting += new
    every = sorted(found, key=lambda node: node.birth)
    return [n for n in every if n.is_leaf], [n for n in every if not n.is_leaf]


def _written(leaves: Sequence[Node], inner: Sequence[Node]) -> tuple[Tape, dict[Any, Any]]:
    tape, numbers = Tape(len(leaves)), {leaf: i for i, leaf in enumerate(leaves)}
    for node in inner:
        operands = (numbers[x] if isinstance(x, Node) else x for x in node.operands)
        numbers[node] = tape.apply(node.formula, *operands)
    return tape, numbers


def _joins(node: Node) -> bool:
    """The sum of two branches is often read again, by the next skip connection."""
    branches = {x for x in node.operands if isinstance(x, Node) and x.shape == node.shape}
    return len(branches) > 1 and [step.op for step in node.formula.steps] == ["add"]


def read(node: Node) -> Any:
    """Its array, for one more reader."""
    array = computed(node)
    if not node.forks or node.dtype not in FLOATS:
        return array
    array, node.array = fork_p.bind(array)
    return array


def computed(root: Node) -> Any:
    """Its array. The same step also gives what others may read later, or else is pruned."""
    if root.array is not None:
        return root.array
    if root.dtype == np.bool_:
        tape = Tape(1)
        as_number = tape.formula(tape("select", 0, 1.0, 0.0))
        return computed(applied(as_number, [root], root.shape, np.dtype(np.uint8))) > 0
    leaves, inner = _ancestors(root)
    hosts = [leaf for leaf in leaves if leaf.is_pending_convolution][-1:]
    if not all(leaf.shape == root.shape or leaf.is_per_channel for leaf in leaves):
        hosts = []
    others = [leaf for leaf in leaves if leaf not in hosts]
    arrays, (tape, numbers) = list(map(read, others)), _written(hosts + others, inner)
    wanted = list(dict.fromkeys([*hosts, *filter(_joins, inner), root]))
    formula, dtypes = tape.formula(*map(numbers.__getitem__, wanted)), [n.dtype for n in wanted]
    if hosts and hosts[0].convolution:
        conv_pass, given, params, scopes = hosts[0].convolution
        with source_info_util.user_context(None, name_stack=scopes):
            results = fused.bind(
                conv_pass, given._replace(extras=arrays), formula, dtypes, **params
            )
    else:
        results = chain.bind(formula, root.shape, [(root.shape, d) for d in dtypes], *arrays)
    for node, result in zip(wanted, results, strict=True):
        node.array, node.forks = result, True
    return root.array


def _unwidened(node: Any) -> Node:
    while not node.is_leaf and node.formula == IDENTITY and node.dtype == np.float32:
        (source,) = node.operands
        if not isinstance(source, Node) or source.shape != node.shape:
            break
        node = source
    return node


def summed(node: Node, shape: Shape) -> jax.Array:
    """In float32. A norm wants the sum of the squares too, so one pass gives both."""
    node = _unwidened(node)
    is_product = [step.op for step in node.formula.steps] == ["mul"] and not node.is_leaf
    is_square = (
        is_product and len(set(node.operands)) == 1 and isinstance(node.operands[0], Node)
    )
    node = _unwidened(node.operands[0]) if is_square else node
    if shape not in node.sums:
        if any(leaf.is_pending_convolution for leaf in _ancestors(node)[0]):
            computed(node)
        leaves, inner = _ancestors(node)
        tape, numbers = _written(leaves, inner)
        formula = tape.formula(numbers[node], tape.apply(_SQUARE, numbers[node]))
        results = [(shape, np.dtype(np.float32))] * 2
        node.sums[shape] = chain.bind(formula, node.shape, results, *map(read, leaves))
    return node.sums[shape][is_square]
