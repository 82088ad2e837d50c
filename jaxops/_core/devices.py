"""The device that a computation is compiled for, and what it can do."""

import dataclasses
import functools
import pathlib
import platform
import re
from typing import Any, ClassVar

import jax

SECTOR_BYTES = 32  # the unit in which a GPU moves global memory
LINE_BYTES = 128
LAUNCH_SECONDS = 3e-6
MEMORY_LATENCY = 0.6e-6
CACHE_SPEEDUP = 1.7  # L2 bandwidth over that of device memory


@dataclasses.dataclass(frozen=True)
class Cpu:
    """This machine's processor. `kind` is its model, which keys the tuning cache."""

    noun: ClassVar[str] = "a CPU"

    kind: str


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU's limits and datasheet rates, in bytes and in operations a second."""

    noun: ClassVar[str] = "an NVIDIA GPU"

    kind: str
    compute_capability: int
    cores: int
    shared_memory: int
    bandwidth: float
    half_flops: float  # dense 16-bit tensor cores; TF32 runs at half of this
    single_flops: float
    double_flops: float


Device = Cpu | Gpu

GPUS = {
    "T4": Gpu("Tesla T4", 75, 40, 65536, 0.32e12, 65e12, 8.1e12, 0.25e12),
    "A100": Gpu("NVIDIA A100", 80, 108, 166912, 2.0e12, 312e12, 19.5e12, 19.5e12),
    "A10": Gpu("NVIDIA A10", 86, 72, 101376, 0.6e12, 125e12, 31e12, 0.49e12),
    "L4": Gpu("NVIDIA L4", 89, 58, 101376, 0.3e12, 121e12, 30e12, 0.47e12),
    "H100": Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448, 3.35e12, 989e12, 67e12, 67e12),
    "H200": Gpu("NVIDIA H200", 90, 132, 232448, 4.8e12, 989e12, 67e12, 67e12),
    "B200": Gpu("NVIDIA B200", 100, 148, 232448, 7.7e12, 2250e12, 75e12, 37e12),
    "B300": Gpu("NVIDIA B300", 103, 148, 232448, 7.7e12, 2250e12, 75e12, 1.2e12),
    "RTX5090": Gpu("NVIDIA GeForce RTX 5090", 120, 170, 101376, 1.79e12, 209e12, 105e12, 1.6e12),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """Where an operation will run. `device` is None on everything but a CPU or a recognised NVIDIA GPU."""

    kind: str
    platform: str
    device: Device | None = None
    # Only named to `explain`: what is installed on this machine has no bearing on it.
    hypothetical: bool = False
    # The `jax.Device` itself, if it is a GPU of this machine.
    attached: Any = None

    @property
    def gpu(self) -> Gpu | None:
        return self.device if isinstance(self.device, Gpu) else None


# Whether what is being traced is for a hypothetical target. A user context is part of jit's cache key.
tracing_hypothetically = jax.make_user_context(False)


@functools.cache
def host_cpu() -> Cpu:
    listing = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
    return Cpu(model[1] if model else platform.machine())


def platform_target(kind: str, name: str, hypothetical: bool = False) -> Target:
    """For a platform other than CUDA."""
    return Target(kind, name, host_cpu() if name == "cpu" else None, hypothetical)


def _listed(kind: str) -> Gpu | None:
    words = re.findall(r"[A-Z]+\d+", kind.upper().replace("RTX ", "RTX"))
    return next((GPUS[word] for word in words if word in GPUS), None)


def _attached(device: Any) -> Gpu:
    """Limits from the device itself. An unlisted card borrows the rates per core of its nearest elder."""
    capability = round(float(device.compute_capability) * 10)
    earlier = [gpu for gpu in GPUS.values() if gpu.compute_capability <= capability] or [GPUS["T4"]]
    model = _listed(device.device_kind) or max(earlier, key=lambda gpu: gpu.compute_capability)
    scale = device.core_count / model.cores
    rates = (model.bandwidth, model.half_flops, model.single_flops, model.double_flops)
    limits = (capability, device.core_count, device.shared_memory_per_block_optin)
    return Gpu(device.device_kind, *limits, *(rate * scale for rate in rates))


def device_target(device: Any) -> Target:
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        return Target(device.device_kind, "cuda", _attached(device), attached=device)
    return platform_target(device.device_kind, device.platform)


def named_target(name: str) -> Target:
    if name.lower() in ("cpu", "tpu"):
        return platform_target(name.lower(), name.lower(), hypothetical=True)
    if gpu := _listed(name):
        return Target(gpu.kind, "cuda", gpu, hypothetical=True)
    raise ValueError(f"device must be a jax.Device or one of cpu, tpu, {', '.join(GPUS)}, not {name!r}")


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def gpu_target(mesh: jax.sharding.AbstractMesh) -> Target:
    """The GPU to compile for: the mesh's device where it has one, else the default device."""
    abstract = mesh.abstract_device
    kind = abstract.device_kind if abstract else None
    for device in (default_device(), *jax.local_devices()):
        if device.platform == "gpu" and kind in (None, device.device_kind):
            return device_target(device)
    return Target(kind, "cuda", _listed(kind)) if kind else Target("an unnamed GPU", "cuda")


def current_target() -> Target:
    """That of the abstract mesh in force, or else the default device."""
    mesh = jax.sharding.get_abstract_mesh()
    if (device := mesh.abstract_device) is None:
        return device_target(default_device())
    return (
        gpu_target(mesh) if device.platform == "gpu" else platform_target(device.device_kind, device.platform)
    )
