"""The register tile: a few sums that stay in registers while products are added to them."""

from collections.abc import Iterable, Iterator, Sequence

from jops.codegen import machine
from jops.codegen.control import Variable, loop, when
from jops.codegen.records import CACHE_LINE, prefetch
from jops.codegen.storage import BYTES, add_products
from jops.codegen.values import FLOAT, INDEX, INT32, Index, Value, constant, pinned
from jops.codegen.views import View
from jops.kernels.boxes import even_piece, length
from jops.shapes.sizes import ceil_div

LONGEST_SUM = 384
"""A float32 sum of this many equal terms is within 1e-5. Longer ones are made in blocks.

It also holds the sum of this many products of bytes exactly.
"""
_MOST_ROWS = 12
_OVERHEAD = 0.5
"""Starting and ending a tile costs about as much as this many rows."""
_MOST_PREFETCHING_TILES, _FLOATS_PER_LINE = 36, CACHE_LINE // 4


class Tile:
    def __init__(self, rows: int, columns: int = 1, words: str | None = None) -> None:
        zero = constant(0, INT32 if words in BYTES else FLOAT, machine.current().lanes)
        self._words = words
        self.sums = [[Variable(zero) for _ in range(columns)] for _ in range(rows)]

    def add_product(self, row: int, column: int, a: Value, b: Value) -> None:
        total = self.sums[row][column]
        total.value = add_products(a, b, total.value, self._words)

    def add_outer(self, left: Iterable[Value], right: Sequence[Value]) -> None:
        """`left` is made one value at a time, so that one register serves for it."""
        for row, a in enumerate(left):
            for column, b in enumerate(right):
                self.add_product(row, column, a, b)
            for total in self.sums[row]:
                total.value = pinned(total.value)

    def add_to(self, totals: View, restart: Index = False) -> None:
        """`totals` is `(rows, width)`. Rows past its end are dropped."""
        for i, row in enumerate(self.values()):
            for _ in when(i == 0 or i < totals.shape[0]):
                for vector, place in zip(row, totals[i].vectors(), strict=False):
                    place.add(vector, restart)

    def values(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self.sums]


def rows_for(columns: int) -> int:
    """As many as leave registers for the operands."""
    registers = machine.current().registers
    return min(3 * registers // 4 // columns, _MOST_ROWS, 5 * registers // 8)


def rows_of(count: int, most: int) -> int:
    """Up to `most`, or a few less if they leave fewer to spare in a last tile of `count`."""
    options = range(min(most, count), min(most * 2 // 3, count) - 1, -1)
    return min(options, key=lambda rows: ceil_div(count, rows) * (rows + _OVERHEAD))


def panel_for(width: int, most: int | None = None, is_tall: bool = False) -> int:
    """How many channels one tile takes, of `width` in all.

    A tile of one vector waits for its loads, so with few registers, threes avoid a last one.
    They also load less than twos, but a tile that `is_tall` uses more of each cache line when
    its rows are neighbouring channels.
    """
    m = machine.current()
    vectors = ceil_div(width, m.lanes)
    takes_threes = vectors % 3 != 1 if vectors % 2 else vectors % 3 == 0 and not is_tall
    most = most or max(m.registers // 8, 3 * takes_threes)
    return even_piece(vectors, most) * m.lanes


def panel_of(view: View, number: Index, panel: int, total: int) -> View:
    """One panel of the `total` channels along its last axis."""
    return view.narrow(-1, number * panel, length(number * panel, panel, total))


def panel_widths(start: Index, panel: int, total: int) -> Iterator[int]:
    """The width of the panel at `start`, as a copy of the body for each that there is."""
    whole = total // panel * panel
    if whole:
        for _ in when(whole == total or start < whole):
            yield panel
    if whole < total:
        for _ in when(whole == 0 or start >= whole):
            yield total - whole


def vectors_of(first: Index, width: Index, total: int) -> Iterator[tuple[Index, int]]:
    """The starts and lanes of the vectors in `width` channels from `first` on, of `total`.

    A store under a mask is slow with AVX2, so a short last vector has its own copy of the body.
    """
    lanes = machine.current().lanes
    for start in loop(0, width, lanes):
        for count in panel_widths(first + start, lanes, total):
            yield start, count


def following(matrix: View, tile: Index, tiles: int, row: View) -> list[View]:
    """One tile's share of the memory after a packed `matrix`, where the next one lies.

    With few tiles, the first would otherwise spend most of their time waiting for it.
    """
    if tiles > _MOST_PREFETCHING_TILES:
        return []
    (count, depth), (runs, run, panel) = row.shape, matrix.shape
    step = min(ceil_div(panel, tiles), _FLOATS_PER_LINE)
    start = runs * run * (panel + tile * step)
    return [matrix.onward(start, (count, run * step), (depth, step))]


def steps_per_turn() -> int:
    """Of a product's loop. Beside a small tile, counting and prefetching would slow it."""
    return 4 if machine.current().registers < 32 else 1


def _prefetch(coming: View, turn: Index, steps: int) -> None:
    if coming.element == INDEX:
        prefetch(coming[turn].get(), level=2)
        return
    stride: Index = coming.strides[0]
    for k in range(0, steps, max(_FLOATS_PER_LINE // stride, 1)):
        prefetch(coming[turn * steps + k].address(), level=2)


def product(
    rows: Sequence[View],
    matrix: View,
    width: int,
    words: str | None = None,
    ahead: Sequence[View] = (),
) -> Tile:
    """Each row is `(runs, depth)`, and `matrix` is `(runs, depth, width or more)`.

    Each vector of the matrix is loaded once for all rows. Each view `ahead` is shaped as a row,
    and is prefetched meanwhile, or else holds an address to prefetch for each turn of the loop.
    """
    vectors = ceil_div(width, machine.current().lanes)
    sums, (count, depth) = Tile(len(rows), vectors, words), rows[0].shape
    # Products with nothing ahead are those for rare tiles, which should compile quickly.
    steps = steps_per_turn() if ahead else 1

    def step(scalars: Sequence[View], weights: View, k: Index) -> None:
        right = [each.load() for each in weights[k].vectors()[:vectors]]
        sums.add_outer((each[k].broadcast() for each in scalars), right)

    for run in loop(count):
        operands, coming = ([row[run] for row in rows], matrix[run]), [x[run] for x in ahead]
        for turn in loop(depth // steps, is_hot=True):
            for each in coming:
                _prefetch(each, turn, steps)
            for k in range(steps):
                step(*operands, turn * steps + k)
        for k in loop(depth - depth % steps, depth) if steps > 1 else ():
            step(*operands, k)
    return sums


def inner_products(rows: Sequence[View], matrix: View, width: int) -> Tile:
    """As `product`, with `matrix` transposed. The depth is in lanes, yet to be added."""
    lanes = machine.current().lanes
    sums, (count, depth) = Tile(len(rows), width), rows[0].shape
    for run in loop(count):
        cells, weights = [row[run] for row in rows], matrix[run]
        for k in loop(0, depth, lanes, is_hot=True):
            right = [weights[j].narrow(0, k, lanes).load() for j in range(width)]
            sums.add_outer((each.narrow(0, k, lanes).load() for each in cells), right)
    return sums
