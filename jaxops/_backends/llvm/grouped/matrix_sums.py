"""For each group, the sum of the outer products of its rows: the gradient of the matrices."""

from jaxops._backends.llvm.code import Int
from jaxops._backends.llvm.grouped.frame import UNROLL, Frame
from jaxops._backends.llvm.grouped.lookahead import Lookahead
from jaxops._backends.llvm.grouped.panels import Panels
from jaxops._backends.llvm.grouped.targets import Targets
from jaxops._core.arrays import ceil_div


class _Block:
    """One block of a group's matrix, summed a batch of rows at a time."""

    def __init__(self, frame: Frame, stretches: Targets) -> None:
        self.frame, self.code, self.blocks, self.stretches = frame, frame.code, frame.blocks, stretches
        blocks = self.blocks
        self.panels = Panels(frame, blocks.batch, blocks.batch)
        self._strips = ceil_div(blocks.depths.block, blocks.height)
        self._row_bytes = self.panels.count * self.panels.term_bytes
        self._nbytes = self._strips * blocks.height * self._row_bytes
        self._sums = frame.code.reserve(self._nbytes)
        self._lines = (
            frame.lines("left", blocks.depths.block, frame.work.depth),
            frame.lines("right", blocks.columns.block, frame.work.width),
        )
        rounds = self._strips * self.panels.count * ceil_div(blocks.batch, UNROLL)
        self._ahead = Lookahead(frame, blocks.batch * sum(map(len, self._lines)), rounds)

    def _pieces(self, row: Int, depth_block: Int, column_block: Int) -> tuple[Int, Int]:
        frame, blocks = self.frame, self.blocks
        return (
            frame.element("left", depth_block * blocks.depths.block, frame.left_of(row)),
            frame.element("right", column_block * blocks.columns.block, frame.right_of(row)),
        )

    def _pack(self, first: Int, count: Int, depth_block: Int, column_block: Int) -> None:
        frame, blocks = self.frame, self.blocks
        with self.code.loop(0, count) as at:
            later = self.stretches.row_near(first + at + 2 * blocks.batch)
            for name in ("left_row", "right_row"):
                self.code.prefetch(frame.buffers[name] + later * 4)
            if scale := frame.scale_of(later):
                self.code.prefetch(scale)
            row = self.stretches.row(first + at)
            left, right = self._pieces(row, depth_block, column_block)
            for length in frame.lengths(blocks.depths, depth_block):
                self.panels.pack_left(at, left, length, frame.scale_of(row))
            for length in frame.lengths(blocks.columns, column_block):
                self.panels.pack_term(at, "right", right, length)
            following = self._pieces(self.stretches.row_near(first + count + at), depth_block, column_block)
            for piece, lines in zip(following, self._lines):
                self._ahead.add(piece, lines)

    def sum(self, start: Int, stop: Int, depth_block: Int, column_block: Int) -> None:
        frame, code, panels, height, batch = (
            self.frame,
            self.code,
            self.panels,
            self.blocks.height,
            self.blocks.batch,
        )
        frame.clear(self._sums, self._nbytes)
        strips = (frame.length(self.blocks.depths, depth_block) + (height - 1)) // height
        with code.loop(0, (stop - start + (batch - 1)) // batch) as number:
            first = start + number * batch
            count = (stop - first).at_most(batch)
            self._ahead.clear()
            self._pack(first, count, depth_block, column_block)
            self._ahead.spread_over(strips * panels.count_in(column_block) * (count // UNROLL))
            with code.loop(0, strips) as strip, code.loop(0, panels.count_in(column_block)) as panel:
                left, strides = (
                    panels.rows + strip * (height * frame.itemsize),
                    (frame.itemsize, panels.row_bytes),
                )
                for at, vectors in enumerate(panels.tile(left, strides, panel, count, 1, self._ahead)):
                    panels.add(vectors, self._sums + (strip * height + at) * self._row_bytes, panel)

    def write(self, destination: Int, name: str, depth_block: Int, column_block: Int) -> None:
        frame, depths, columns = self.frame, self.blocks.depths, self.blocks.columns
        for length in frame.lengths(columns, column_block):
            with self.code.loop(0, frame.length(depths, depth_block)) as at:
                corner = (depth_block * depths.block + at) * frame.work.width + column_block * columns.block
                for position, lanes in frame.along(length):
                    vector = frame.load(self._sums + at * self._row_bytes, position, lanes)
                    frame.store(vector, destination, corner + position, name)


def sum_into_matrices(frame: Frame, stretches: Targets) -> int:
    """A task has a stretch and a block of the matrix. Returns the number of tasks."""
    block, depths, columns = _Block(frame, stretches), frame.blocks.depths, frame.blocks.columns
    with frame.code.tasks() as task:
        stretch = task // (depths.count * columns.count)
        corner = task // columns.count % depths.count, task % columns.count
        with stretches.runs(stretch) as (group, start, stop):
            block.sum(start, stop, *corner)
            for destination, name in stretches.destinations(stretch, group):
                block.write(destination, name, *corner)
    return frame.blocks.stretches.count * depths.count * columns.count
