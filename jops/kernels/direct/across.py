"""The forward pass and the input gradient. An item is a box of pixels and some panels."""

import functools
import math

from jops.codegen import machine
from jops.codegen.control import grid, loop
from jops.codegen.kernel import Kernel, Program, workers_for
from jops.codegen.values import FLOAT
from jops.kernels.boxes import CACHE, Boxes, items_for
from jops.kernels.direct.products import Blocking, Products, products_per_target
from jops.kernels.epilogue import Signature
from jops.kernels.lookahead import Lookahead
from jops.kernels.operands import Operands
from jops.kernels.patch import Patch, Span, cells_in, copying_cost, pitch_for
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div

_MOST_PIXELS = 768
_MOST_REPACKINGS = 4


def cycles(walk: Walk, may_go_along_depth: bool = True) -> float:
    """Two vectors of products a cycle, and the traffic of the arrays."""
    products = min(products_per_target(walk, each) for each in (False, may_go_along_depth))
    return math.prod(walk.target_shape) / walk.width * products / 2 + walk.traffic


def _shares(walk: Walk, blocking: Blocking, items: int) -> tuple[Boxes, int]:
    """The boxes, and the panels in one item.

    More boxes read the weights more often, and fewer panels read the source more often.
    """
    cost = functools.partial(copying_cost, walk.axes)

    def fits(boxes: Boxes) -> bool:
        floats = cells_in(walk.axes, boxes.shape) * blocking.channels
        return boxes.size <= _MOST_PIXELS and floats <= CACHE // 3

    boxes, panels = Boxes(walk.grid, walk.grid).until(fits, cost), blocking.panels
    while boxes.count * walk.groups * ceil_div(blocking.panels, panels) < items:
        if panels > 1 and panels * blocking.panel * walk.most_taps > boxes.size:
            panels = ceil_div(panels, 2)
        elif boxes.size > 8 * blocking.rows:
            boxes = boxes.cut(cost)
        else:
            break
    return boxes, panels


def write_across(walk: Walk, signature: Signature) -> Program:
    work = cycles(walk) + signature.cycles(walk.target_shape)
    kernel = Kernel("direct", workers_for(work), signature.has_fixed_weights)
    operands, lanes = Operands.across(kernel, walk, signature), machine.current().lanes
    is_copied = any(axis.is_padded for axis in walk.axes) or operands.source.element != FLOAT
    blocking = Blocking.of(walk, is_copied or walk.groups == 1, signature)
    boxes, panels = _shares(walk, blocking, items_for(work, kernel.workers))
    if is_copied and Span(walk.axes[-1], boxes.shape[-1]).by_tap:
        blocking = Blocking.of(walk, False, signature)
    pitch = None
    if is_copied or (blocking.along_depth and walk.depth % lanes):
        pitch = walk.depth if blocking.joined else pitch_for(walk.depth)
    patch = Patch(kernel, walk.axes, boxes.shape, pitch)
    lookahead = None if blocking.along_depth else Lookahead(kernel, ("weights", "cells"))
    products = Products(kernel, blocking, boxes.size, lookahead)
    has_idle_phases = math.prod(walk.phases) * walk.most_taps > 4 * math.prod(
        walk.geometry.taps
    )
    if (boxes.count > _MOST_REPACKINGS or signature.has_fixed_weights) and not has_idle_phases:
        products.share_weights(operands)
    tables = [kernel.table(boxes.size) for _ in range(2)]

    for arrays, box, group, some, coming in operands.items(
        kernel, boxes, blocking.panels, panels
    ):
        if lookahead:
            lookahead.ask("weights")
            lookahead.ask("cells", patch.region(arrays.source, coming))
        cells = patch.read(arrays.source, box, padding=arrays.epilogue.padding)
        for phase in grid(walk.phases):
            target = arrays.targets_of(box, phase)
            windows = patch.windows(cells, target.shape[1:-1], phase)
            products.write(
                windows.flatten(0, walk.rank + 1, tables[0]),
                target.flatten(0, walk.rank + 1, tables[1]),
                arrays,
                (group, phase),
                loop(*some),
            )
    return kernel.finish()
