"""Which channels the lanes of a vector hold.

A lane holds one channel of the target, and a vector holds whole groups. Each of a group's
source channels counts as a further tap, and a shuffle spreads it over the group's lanes.
"""

import dataclasses
import math

from jops.codegen import machine
from jops.codegen.values import Value, shuffle
from jops.codegen.views import View
from jops.kernels.walk import Walk
from jops.shapes.sizes import ceil_div


@dataclasses.dataclass(frozen=True)
class Lanes:
    walk: Walk

    @property
    def most_groups(self) -> int:
        """As many as fit, with their source channels in two vectors. There may be none."""
        lanes = machine.current().lanes
        return min(lanes // self.walk.width, (2 * lanes - 1) // self.walk.depth + 1)

    @property
    def groups(self) -> int:
        return min(self.most_groups, self.walk.groups)

    @property
    def channels(self) -> int:
        return self.groups * self.walk.width

    @property
    def pack(self) -> int:
        """How many neighbouring targets one vector holds."""
        last = self.walk.axes[-1]
        if last.window.stride > 1 or last.window.dilation > 64:
            return 1
        return max(min(self.most_groups // self.walk.groups, last.targets), 1)

    @property
    def loads(self) -> int:
        """The vectors that hold the source channels of one."""
        return (self.pack * self.groups - 1) * self.walk.depth // machine.current().lanes + 1

    def cycles(self) -> float:
        """Two vectors of products a cycle, and the traffic of the arrays."""
        walk = self.walk
        vectors = (
            math.prod(walk.target_shape[:-1]) * ceil_div(walk.groups, self.groups) / self.pack
        )
        return vectors * walk.mean_taps * walk.depth * (self.loads + 1) / 4 + walk.traffic

    def load(self, source: View, targets: int) -> Value:
        """The first source channel of each group. Lanes past `targets` get zeros."""
        lanes, depth, width = machine.current().lanes, self.walk.depth, self.walk.width
        firsts = range(0, self.pack * self.groups * depth, depth)
        floats = firsts[targets * self.groups - 1] + 1
        vector = source[:floats].load(self.loads * lanes)
        if depth == width == 1:
            return vector
        order = [firsts[min(lane // width, len(firsts) - 1)] for lane in range(lanes)]
        return shuffle(vector, vector, order)
