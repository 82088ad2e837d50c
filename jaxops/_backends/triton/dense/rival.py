"""What XLA would make of a contraction: a matmul, and the transposes that it cannot fold into that."""

import itertools

from jaxops._backends.common.contraction_layout import GROUPS, LHS, OUT, RHS, TENSORS, ContractionLayout
from jaxops._core.devices import LAUNCH_SECONDS, Gpu


def copied_by_xla(layout: ContractionLayout) -> list[int]:
    """Only what every supported XLA copies. Which of the other transposes fold depends on its version."""
    smaller, larger = sorted((LHS, RHS), key=layout.nbytes.__getitem__)

    def order(tensor: int, group: str) -> list[str]:
        return [axis.name for axis in layout.axes_of[tensor] if axis.group == group]

    def breaks(tensor: int) -> list[str]:
        """A group for each run that it has beyond its first."""
        runs = [group for group, _ in itertools.groupby(axis.group for axis in layout.axes_of[tensor])]
        return [group for group in GROUPS for _ in range(runs.count(group) - 1)]

    folded = {LHS: "K" not in breaks(LHS), RHS: "K" not in breaks(RHS), OUT: set(breaks(OUT)) <= {"B"}}
    folded[smaller] &= not folded[larger] or order(LHS, "K") == order(RHS, "K")
    # The result may be broken just where the larger operand is.
    own = "M" if larger == LHS else "N"
    folded[OUT] |= breaks(larger) == breaks(OUT) == [own] and order(OUT, own) == order(larger, own)
    return [tensor for tensor in TENSORS if not folded[tensor]]


def roofline_seconds(layout: ContractionLayout, gpu: Gpu) -> tuple[float, float]:
    """The least time that the bytes take, and that the flops take."""
    return sum(layout.nbytes) / gpu.bandwidth, layout.flops / layout.arithmetic.rate(gpu)


def pass_seconds(layout: ContractionLayout, tensor: int, gpu: Gpu) -> float:
    """A launch that reads a tensor and writes it again."""
    return LAUNCH_SECONDS + 2 * layout.nbytes[tensor] / gpu.bandwidth


def xla_seconds(layout: ContractionLayout, gpu: Gpu) -> float:
    """A matmul at the roofline, and a pass over each transposed tensor."""
    copies = sum(pass_seconds(layout, tensor, gpu) for tensor in copied_by_xla(layout))
    return LAUNCH_SECONDS + max(roofline_seconds(layout, gpu)) + copies
