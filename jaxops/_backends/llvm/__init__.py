"""CPU kernels, generated with llvmlite for the shapes at hand, and run on XLA's threads."""

from jaxops._backends.common.join_choice import with_joins
from jaxops._backends.llvm.cells.backend import with_cells
from jaxops._backends.llvm.dense import backend as dense
from jaxops._backends.llvm.grouped import backend as grouped
from jaxops._backends.llvm.joins import backend as joins
from jaxops._backends.llvm.orders import with_stored_orders
from jaxops._backends.llvm.pointers import backend as pointers
from jaxops._backends.llvm.toolchain import launch_kernel, toolchain_fault
from jaxops._core.backend import Backend
from jaxops._core.devices import Cpu
from jaxops._core.operation import NEST

BACKEND = Backend(
    runs_on=Cpu,
    kernels={
        "einsum": dense.KERNEL,
        "unary_einsum": dense.KERNEL,
        "row_ids": pointers.KERNEL,
        "pattern": joins.PATTERN,
        NEST: with_joins(with_stored_orders(with_cells(grouped.KERNEL)), joins.JOIN),
    },
    device_refusal=lambda cpu: None,
    launcher=lambda cpu, interpret: launch_kernel,
    toolchain_fault=lambda cpu, interpret: toolchain_fault(),
)

toolchain_fault()  # registers the handler, and never raises
