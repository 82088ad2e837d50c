"""Lower the Triton contraction on seeded random layouts for named GPUs, and list those that fail."""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
from collections.abc import Sequence

import jax
from tqdm import tqdm

from benchmarks.backends import on_backend
from benchmarks.selection import positive_count
from benchmarks.workloads.layouts import layout_case
from jaxops._core.devices import GPUS
from jaxops._core.dispatch import first_line


def fault_of(seed: int, gpu: str) -> str | None:
    """Lowering runs Triton's compiler, and refuses a kernel that exceeds the GPU's shared memory."""
    case, model = layout_case(seed), GPUS[gpu]
    device = jax.sharding.AbstractDevice(device_kind=model.kind, num_cores=model.cores, platform="gpu")
    try:
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((1,), ("gpu",), abstract_device=device)
        ):
            jax.jit(on_backend(case, "triton").run).trace(*case.types).lower(lowering_platforms=("cuda",))
    except Exception as error:  # compilers fail in every way
        return f"seed {seed} on {gpu}, {case.description}: {first_line(error)}"
    return None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layout_sweep", description=__doc__)
    parser.add_argument("--count", type=positive_count, default=1000, help="layouts for each GPU")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--gpu", nargs="+", type=str.upper, choices=GPUS, default=["A100", "H100"])
    parser.add_argument("--workers", type=positive_count, default=os.cpu_count())
    arguments = parser.parse_args(argv)
    seeds = range(arguments.first, arguments.first + arguments.count)
    trials = [(seed, gpu) for seed in seeds for gpu in arguments.gpu]
    os.environ["JAX_PLATFORMS"] = "cpu"
    context, failed = multiprocessing.get_context("spawn"), 0
    with concurrent.futures.ProcessPoolExecutor(arguments.workers, context) as pool:
        for fault in filter(None, tqdm(pool.map(fault_of, *zip(*trials)), total=len(trials))):
            tqdm.write(fault)
            failed += 1
    print(f"{failed} of {len(trials)} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
