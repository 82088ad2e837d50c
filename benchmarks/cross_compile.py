"""Run XLA's real GPU compiler with no GPU present, and read what it made."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend.mlir import ir

from jaxops._core.devices import GPUS

_LAUNCHED = re.compile(
    r" = .*? (fusion|custom-call|copy|sort|transpose|while|conditional|dot|reduce|scatter)\("
)


def is_available() -> bool:
    return (
        importlib.util.find_spec("jax_plugins") is not None
        and importlib.util.find_spec("jax_triton") is not None
    )


def _text_proto(fields: dict[str, Any]) -> str:
    return " ".join(
        f"{key} {{ {_text_proto(value)} }}" if isinstance(value, dict) else f"{key}: {value}"
        for key, value in fields.items()
    )


@functools.cache
def gpu_mesh(name: str, count: int = 1) -> jax.sharding.Mesh:
    """A mesh of GPUs that can be compiled for, but not run on."""
    gpu = GPUS[name.upper()]
    capability: dict[str, Any] = dict(zip(("major", "minor"), divmod(gpu.compute_capability, 10)))
    if gpu.compute_capability >= 90:
        capability["feature_extension"] = "ACCELERATED_FEATURES"
    device = {
        "name": f'"{gpu.kind}"',
        "cuda_compute_capability": capability,
        "core_count": gpu.cores,
        "memory_bandwidth": int(gpu.bandwidth),
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,
        "shared_memory_per_block": 48 << 10,
        "l2_cache_size": 50 << 20,
        "device_memory_size": 80 << 30,
        "clock_rate_ghz": 1.98,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **{f"registers_per_{scope}_limit": 1 << 16 for scope in ("core", "block")},
        **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64))},
        **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535))},
        **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
        "dnn_version": '"9.10.0"',
    }
    target = {
        "platform_name": '"CUDA"',
        "device_description_str": device["name"],
        "dnn_version_info": {"major": 9, "minor": 10},
        "gpu_device_info": device,
    }
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_text_proto(target), topology=f"1x1x{count}"
    )
    kind = jax.sharding.AxisType.Explicit if count > 1 else jax.sharding.AxisType.Auto
    return jax.sharding.Mesh(topology.devices, ("gpu",), axis_types=(kind,))


def _ptxas() -> str:
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else None
    found = [str(path) for folder in folders or () for path in pathlib.Path(folder).glob("*/bin/ptxas")]
    return max(found, default=shutil.which("ptxas") or "ptxas")


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """A kernel, or a module of several, as PTX."""

    name: str
    ptx: str
    shared_memory: int

    @functools.cached_property
    def _assembler_report(self) -> str:
        architecture = re.findall(r"^\.target (\w+)", self.ptx, re.MULTILINE)[0]
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "kernel.ptx").write_text(self.ptx)
            command = [_ptxas(), "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
            return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self._assembler_report)))

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self._assembler_report)))

    @property
    def uses_tensor_cores(self) -> bool:
        return bool(re.search(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma", self.ptx))

    def _widths(self, instruction: str) -> set[int]:
        found = re.findall(rf"\b{instruction}[\w.:]*?(?:\.v(\d))?\.(?:[bfus]|bf)(8|16|32|64|128)\s", self.ptx)
        return {int(count or 1) * int(bits) // 8 for count, bits in found}

    @property
    def load_widths(self) -> set[int]:
        """The bytes that one thread reads from global memory, for each kind of load."""
        copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)[,;]", self.ptx)
        return self._widths(r"ld\.global") | {int(width, 0) for width in copies}

    @property
    def bulk_copies(self) -> set[str]:
        """The kinds of copy that it asks of Hopper's copy engine."""
        return set(re.findall(r"\bcp\.(?:reduce\.)?async\.bulk\.(?:tensor|global|shared)[\w.:]*", self.ptx))

    @property
    def store_widths(self) -> set[int]:
        return self._widths(r"st\.global")


def _proto_fields(message: bytes) -> dict[int, Any]:
    """The integer and length-delimited fields of a protobuf message, by number."""
    at, fields = 0, {}

    def varint() -> int:
        nonlocal at
        end = next(i for i in range(at, len(message)) if message[i] < 0x80) + 1
        value, at = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[at:end])), end
        return value

    while at < len(message):
        (number, kind), value = divmod(varint(), 8), varint()
        fields[number] = message[at : at + value] if kind == 2 else value
        at += value if kind == 2 else 0
    return fields


def _operations(operation: Any) -> Iterator[Any]:
    for inner in (inner for region in operation.regions for block in region for inner in block):
        yield inner.operation
        yield from _operations(inner.operation)


def _custom_calls(lowered: jax.stages.Lowered, target: str) -> list[Any]:
    """The attributes of each call whose target has `target` in its name."""
    calls = (op for op in _operations(lowered.compiler_ir().operation) if op.name == "stablehlo.custom_call")
    return [call.attributes for call in calls if target in str(call.attributes["call_target_name"])]


def _triton_kernel(attributes: Any) -> CompiledKernel:
    is_ffi = "mhlo.backend_config" in attributes
    payload = attributes["mhlo.backend_config"]["opaque"] if is_ffi else attributes["backend_config"]
    call = _proto_fields(_proto_fields(zlib.decompress(payload.value_bytes))[1])
    kernel = _proto_fields(call[1])
    return CompiledKernel(kernel[1].decode(), kernel[4].decode(), kernel.get(3, 0))


def _disguise(attributes: Any, salt: str) -> None:
    """Mosaic compiles, and so dumps, only a kernel whose hash is new to the process."""
    config = {named.name: named.attr for named in attributes["mhlo.backend_config"]}
    with config["kernel_hash"].context:
        digest = hashlib.sha256(config["kernel_hash"].value_bytes + salt.encode()).digest()
        attributes["mhlo.backend_config"] = ir.DictAttr.get(
            {**config, "kernel_hash": ir.StringAttr.get(digest)}
        )


def _mosaic_kernels(dumps: pathlib.Path) -> Iterator[CompiledKernel]:
    """Dumps are named after the kernel and numbered. Kernels of one name get the largest's shared memory."""
    for path in sorted(dumps.glob("*.ptx")):
        name = path.stem.rpartition("_")[0]
        resources = "".join(each.read_text() for each in dumps.glob(f"{name}_*.resources.txt"))
        shared = max(map(int, re.findall(r"smem_scratch_bytes=(\d+)", resources)))
        yield CompiledKernel(name, path.read_text(), shared)


@contextlib.contextmanager
def _stderr_to(path: pathlib.Path) -> Iterator[None]:
    """Mosaic's dump complains, from C++, that it has no disassembler."""
    with path.open("w") as sink, open(os.dup(2), "w") as saved:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2)


@dataclasses.dataclass(frozen=True)
class CrossCompiled:
    hlo: str
    temporary_bytes: int
    kernels: tuple[CompiledKernel, ...]  # jaxops's own

    @property
    def launches(self) -> list[str]:
        """The instructions of the entry computation that run on the GPU; a loop counts once."""
        entry = self.hlo[self.hlo.index("\nENTRY ") :]
        return [line.strip() for line in entry.splitlines() if _LAUNCHED.search(line)]


def cross_compile(
    fn: Callable[..., Any], *args: Any, gpu: str = "H100", count: int = 1, **jit_options: Any
) -> CrossCompiled:
    """Compile `fn` for `gpu`. The leaves of `args` need only a shape and a dtype.

    With a `count` of GPUs above 1, they also carry shardings on `gpu_mesh(gpu, count)`.
    """
    mesh = gpu_mesh(gpu, count)
    whole = jax.NamedSharding(mesh, jax.P())
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), args)
    types = types if count == 1 else args
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder),
    ):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            lowered = jax.jit(fn, **jit_options).trace(*types).lower(lowering_platforms=("cuda",))
        mosaic, dumps = _custom_calls(lowered, "mosaic_gpu"), pathlib.Path(folder)
        for call in mosaic:
            _disguise(call, folder)
        with _stderr_to(dumps / "stderr") if mosaic else contextlib.nullcontext():
            compiled = lowered.compile()
        kernels = (
            *map(_triton_kernel, _custom_calls(lowered, "triton_kernel_call")),
            *_mosaic_kernels(dumps),
        )
    return CrossCompiled(compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes, kernels)
