"""Pallas kernels for Hopper, on Mosaic GPU. Pallas itself is imported only when one is lowered."""

from jaxops._backends.pallas import dense, rows
from jaxops._backends.pallas.launch import MosaicLauncher, hopper_refusal
from jaxops._core.backend import Backend
from jaxops._core.devices import Gpu
from jaxops._core.operation import NEST

BACKEND = Backend(
    runs_on=Gpu,
    kernels={"einsum": dense.KERNEL, NEST: rows.KERNEL},
    device_refusal=hopper_refusal,
    launcher=lambda gpu, interpret: MosaicLauncher(interpret),
)
