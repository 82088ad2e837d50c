"""Dense contractions as they come up in practice."""

# ruff: noqa: C408 (sizes read best as dict(i=3))

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.case import Case, Setting, with_gradient
from benchmarks.einsum_case import einsum_case


class Workload(NamedTuple):
    equation: str
    sizes: dict[str, int]
    dtypes: tuple[str, ...] = ("float32", "bfloat16")
    has_gradient: bool = False


_FLOAT32 = ("float32",)
_ATTENTION = {"b": 8, "h": 16, "q": 512, "k": 512, "d": 64}

WORKLOADS = {
    # One axis of a tensor times a matrix, as in Tucker decompositions and changes of basis.
    "mode_product": Workload("abcd,cm->abmd", dict(a=96, b=96, c=64, d=64, m=32), has_gradient=True),
    "mode_product_first": Workload("abc,am->mbc", dict(a=64, b=768, c=768, m=32), _FLOAT32),
    "spectral_element": Workload("eijk,lj->eilk", dict(e=65536, i=8, j=8, k=8, l=8), _FLOAT32),
    "attention_scores": Workload("bqhd,bkhd->bhqk", _ATTENTION, has_gradient=True),
    "attention_values": Workload("bhqk,bkhd->bqhd", _ATTENTION),
    "attention_decode": Workload("bhgd,bkhd->bhgk", dict(b=16, h=8, g=4, k=4096, d=128), ("bfloat16",)),
    "head_projection": Workload("bsm,mhd->bhsd", dict(b=8, s=1024, m=1024, h=16, d=64), ("bfloat16",)),
    "batched_3x3": Workload("bij,bjk->bik", dict(b=10**6, i=3, j=3, k=3), _FLOAT32, has_gradient=True),
    "rotate_points": Workload("ni,ij->nj", dict(n=10**6, i=3, j=3), _FLOAT32),
    # A small result over a long sum.
    "gram_matrix": Workload("ni,nj->ij", dict(n=1 << 20, i=32, j=32)),
    "channel_covariance": Workload("bip,bjp->ij", dict(b=64, i=32, j=32, p=112 * 112), _FLOAT32),
    # The batch label is innermost, as where a Fourier layer mixes channels at each frequency.
    "batch_innermost": Workload("biw,iow->bow", dict(b=32, i=32, o=32, w=16384), has_gradient=True),
    "matmul": Workload("ik,kj->ij", dict(i=4096, j=4096, k=4096)),
    "tucker_chain": Workload(
        "abc,ai,bj,ck->ijk", dict(a=320, b=320, c=320, i=32, j=32, k=32), _FLOAT32, has_gradient=True
    ),
    "mps_environment": Workload(
        "awx,asb,wstv,xty->bvy", dict(a=512, b=512, x=512, y=512, w=5, v=5, s=2, t=2), _FLOAT32
    ),
}


def cases(setting: Setting) -> Iterator[Case]:
    for name, workload in WORKLOADS.items():
        for dtype in workload.dtypes:
            case = einsum_case(
                "einsum", f"{name}_{dtype}", workload.equation, workload.sizes, dtype, setting.scale
            )
            yield case
            if workload.has_gradient:
                yield with_gradient(case, range(len(case.inputs)))
