"""What XLA would make of a contraction: a matmul, and the transposes that it cannot fold into that."""

import itertools

from jaxops._core.devices import LAUNCH_SECONDS, Gpu
from jaxops._ops.dense.layout import GROUPS, LHS, OUT, RHS, TENSORS, Layout


def copied_by_xla(layout: Layout) -> list[int]:
    """The matmul takes the groups in any order, so long as each lies in one run of axes."""
    smaller, larger = sorted((LHS, RHS), key=layout.nbytes.__getitem__)

    def order(tensor: int, group: str) -> list[str]:
        return [axis.name for axis in layout.axes_of[tensor] if axis.group == group]

    def breaks(tensor: int) -> list[str]:
        """A group for each run that it has beyond its first."""
        runs = [group for group, _ in itertools.groupby(axis.group for axis in layout.axes_of[tensor])]
        return [group for group in GROUPS for _ in range(runs.count(group) - 1)]

    keeps_order = order(OUT, "M") == order(LHS, "M") and order(OUT, "N") == order(RHS, "N")
    folded = {tensor: not breaks(tensor) for tensor in TENSORS}
    folded[OUT] &= keeps_order
    # With no batch, the larger operand's own axes may lie in two runs, and then the result's may too.
    own = ["M" if larger == LHS else "N"]
    if layout.extents["B"] == 1 and breaks(larger) == own:
        folded[larger], folded[OUT] = True, keeps_order and breaks(OUT) in ([], own)
    folded[smaller] &= not folded[larger] or all(order(LHS, group) == order(RHS, group) for group in "BK")
    return [tensor for tensor in TENSORS if not folded[tensor]]


def roofline_seconds(layout: Layout, gpu: Gpu) -> tuple[float, float]:
    """The least time that the bytes take, and that the flops take."""
    return sum(layout.nbytes) / gpu.bandwidth, layout.flops / layout.arithmetic.rate(gpu)


def pass_seconds(layout: Layout, tensor: int, gpu: Gpu) -> float:
    """A launch that reads a tensor and writes it again."""
    return LAUNCH_SECONDS + 2 * layout.nbytes[tensor] / gpu.bandwidth


def xla_seconds(layout: Layout, gpu: Gpu) -> float:
    """A matmul at the roofline, and a pass over each transposed tensor."""
    copies = sum(pass_seconds(layout, tensor, gpu) for tensor in copied_by_xla(layout))
    return LAUNCH_SECONDS + max(roofline_seconds(layout, gpu)) + copies
