"""Run a real Triton kernel on the CPU, with every memory access checked.

This builds on `triton.runtime.interpreter`, which is private: the public switch, TRITON_INTERPRET,
holds for a whole process and needs PyTorch.
"""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from jaxops._backends.triton.host_maths import LIBDEVICE, maximum, minimum
from jaxops._backends.triton.launch import TRITON_LOCK, Launch

_builder = interpreter.interpreter_builder
_Handle = interpreter.TensorHandle

# Programs run in an order drawn from this, since a GPU promises none.
grid_order = random.Random(0)

# Called with "load", "store" or "atomic", the buffer's name, the buffer, and the elements reached.
Observer = Callable[[str, str, np.ndarray, np.ndarray], None]


class KernelFault(RuntimeError):
    """A kernel did what would corrupt memory or leave garbage on a GPU."""


class _Memory:
    """Gives each argument an address range of its own, so a stray pointer cannot land in a neighbour."""

    _SPAN_BITS = 48

    def __init__(self, launch: Launch, arguments: Sequence[Any], observe: Observer) -> None:
        self.launch, self.observe = launch, observe
        (leaves, tree), parameters = jax.tree.flatten_with_path(arguments), launch.kernel.arg_names
        self.names = [parameters[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in leaves]
        self.buffers = [array.reshape(-1) for _, array in leaves]
        self.inputs = len(leaves) - len(jax.tree.leaves(launch.results))
        self.pointers = jax.tree.unflatten(tree, map(self._pointer, range(len(leaves))))

    def _pointer(self, position: int) -> Any:
        name = self.buffers[position].dtype.name
        kind = tl.pointer_type(getattr(tl, "int1" if name == "bool" else name))
        address = (2 * position + 1) << (self._SPAN_BITS - 1)
        return tl.tensor(_Handle(np.array([address], np.uint64), kind), kind)

    def resolve(self, access: str, pointers: Any, mask: Any) -> Any:
        """The host addresses of the pointers that `mask` lets through."""
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[active].astype(np.int64)
        host = np.zeros(pointers.data.shape, np.uint64)
        if addresses.size:
            position = min(max(int(addresses[0]) >> self._SPAN_BITS, 0), len(self.buffers) - 1)
            buffer = self.buffers[position]
            offsets = addresses - ((2 * position + 1) << (self._SPAN_BITS - 1))
            elements = offsets // buffer.itemsize
            where = f"{self.launch.kernel.__name__}: {access} of {self.names[position]}"
            if (outside := elements[(elements < 0) | (elements >= buffer.size)]).size:
                raise KernelFault(f"{where} at element {outside[0]}, outside its {buffer.size} elements")
            if access != "load" and position < self.inputs:
                raise KernelFault(f"{where}, which is an input")
            self.observe(access, self.names[position], buffer, elements)
            host[active] = offsets + buffer.ctypes.data
        return _Handle(host, pointers.dtype)

    def checked(self, access: str, method: Any, pointers_at: int, mask_at: int) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            host = self.resolve(access, args[pointers_at], args[mask_at])
            return method(*args[:pointers_at], host, *args[pointers_at + 1 :], **kwargs)

        return call


def _values(handle: Any) -> np.ndarray:
    return handle.data.view(jnp.bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(source: Any, to: Any, *_: Any) -> Any:
    """The interpreter holds bfloat16 as uint16, and its own casts truncate."""
    if to.scalar == tl.bfloat16:
        return _Handle(_values(source).astype(jnp.bfloat16).view(np.uint16), to.scalar)
    return _Handle(_values(source).astype(interpreter._get_np_dtype(to)), to.scalar)


def _dot(lhs: Any, rhs: Any, total: Any, *_: Any) -> Any:
    product = _values(lhs).astype(total.data.dtype) @ _values(rhs).astype(total.data.dtype)
    return _Handle(product + total.data, total.dtype.scalar)


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter would turn the result of a scalar comparison back into integers."""
    return _Handle(np.full(block.shape, scalar.data.reshape(())), scalar.dtype.scalar)


def _all_ones(kind: Any) -> Any:
    """Triton 3.6's own fails for unsigned integers."""
    return _Handle(~np.zeros(1, interpreter._get_np_dtype(kind)), kind.scalar)


def _on_handles(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    def call(*handles: Any) -> Any:
        return _Handle(
            function(*(x.data for x in handles)).astype(handles[0].data.dtype), handles[0].dtype.scalar
        )

    return call


def _on_tensors(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """In extended precision, and rounded to the dtype of the first argument."""

    def call(*tensors: Any) -> Any:
        first = functools.reduce(lambda x, y: tl.broadcast(x, y)[0], tensors)
        result = function(*(x.handle.data.astype(np.longdouble) for x in tensors))
        return tl.tensor(_Handle(result.astype(first.handle.data.dtype), first.dtype), first.type)

    return call


def _scan(scan: Any, inputs: Sequence[Any]) -> list[Any]:
    """By doubling, a tile at a time. The interpreter's own scan calls Python for every element."""
    arrays = [np.moveaxis(tensor.handle.data, scan.axis, 0).copy() for tensor in inputs]
    length = len(arrays[0])
    for distance in (1 << level for level in range(length.bit_length() - 1)):
        earlier = [scan.to_tensor(np.roll(array, distance, 0), x.dtype) for array, x in zip(arrays, inputs)]
        later = [scan.to_tensor(array, x.dtype) for array, x in zip(arrays, inputs)]
        for array, combined in zip(arrays, scan.combine_fn(*earlier, *later)):
            array[distance:] = combined.handle.data[distance:]
    return [scan.to_tensor(np.moveaxis(array, 0, scan.axis), x.dtype) for array, x in zip(arrays, inputs)]


def _reduce(reduction: Any, inputs: Sequence[Any]) -> list[Any]:
    """By halving, for the same reason."""
    (tensor,) = inputs
    array = np.moveaxis(tensor.handle.data, reduction.axis, 0)
    while len(array) > 1:
        halves = (reduction.to_tensor(half, tensor.dtype) for half in np.split(array, 2))
        array = reduction.combine_fn(*halves).handle.data
    return [reduction.to_tensor(array[0], tensor.dtype)]


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _call_nested(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _as_python(function.fn)(*args, **kwargs)


@contextlib.contextmanager
def _interpreting(memory: _Memory) -> Iterator[None]:
    replacements = {
        "create_masked_load": memory.checked("load", _builder.create_masked_load, 0, 1),
        "create_masked_store": memory.checked("store", _builder.create_masked_store, 0, 2),
        "create_atomic_rmw": memory.checked("atomic", _builder.create_atomic_rmw, 1, 3),
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
        "create_splat": _splat,
        "get_all_ones_value": _all_ones,
        "create_maximumf": _on_handles(maximum),
        "create_minimumf": _on_handles(minimum),
        "options": dataclasses.replace(_builder.options, sanitize_overflow=False),
    }
    library: dict[str, Any] = {name: _on_tensors(function) for name, function in LIBDEVICE.items()}
    with contextlib.ExitStack() as stack:
        # Triton's own library functions reach the builtins through triton.language.core.
        for function in (memory.launch.kernel.fn, tl.standard.zeros.fn):
            stack.callback(interpreter._patch_lang(function).restore)
        stack.enter_context(mock.patch.multiple(_builder, **replacements))
        stack.enter_context(mock.patch.multiple(libdevice, **library))
        stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call_nested))
        stack.enter_context(mock.patch.object(interpreter.ScanOps, "generic_scan", _scan))
        stack.enter_context(mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce))
        # Triton 3.6's own conversion, which run-time loop bounds use, fails under NumPy 2.5.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def run_programs(
    launch: Launch, arguments: Sequence[Any], programs: Iterable[int], observe: Observer
) -> None:
    """Run some of a launch's programs. Its `arguments` hold contiguous host buffers."""
    memory = _Memory(launch, arguments, observe)
    with TRITON_LOCK, _interpreting(memory):
        _builder.set_grid_dim(launch.programs, 1, 1)
        for program in programs:
            _builder.set_grid_idx(program, 0, 0)
            _call_nested(launch.kernel, *memory.pointers, **launch.constants)


def _run_on_host(launch: Launch, *inputs: Any) -> list[Any]:
    outputs: list[Any] = [output and np.zeros(*output) for output in launch.outputs]
    arguments = launch.arguments(jax.tree.map(np.ascontiguousarray, inputs), outputs)
    names = launch.kernel.arg_names[len(arguments) - len(outputs) :]
    written = {name: np.zeros(output.size, bool) for name, output in zip(names, launch.outputs) if output}
    if launch.in_place:
        outputs[0][...], written[names[0]][:] = inputs[-1], True

    def observe(access: str, name: str, _: np.ndarray, elements: np.ndarray) -> None:
        if access == "store":
            written[name][elements] = True

    run_programs(launch, arguments, grid_order.sample(range(launch.programs), launch.programs), observe)
    for name, done in written.items():
        if not done.all():
            raise KernelFault(
                f"{launch.kernel.__name__}: element {done.argmin()} of {name} was never written"
            )
    return outputs


def launch_on_host(launch: Launch, inputs: Sequence[Any]) -> Sequence[Any]:
    return jax.pure_callback(functools.partial(_run_on_host, launch), launch.results, *inputs)
