"""Ten applications that were written after the planner and the kernels were tuned. Do not tune on them."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.application import Application, summed, swept, with_either_sum
from benchmarks.case import Case, Setting

LONG, WIDE = (2_000, 30_000, 300_000), (500, 8_000, 60_000)


def _material_points(n: Any, x: Any, y: Any, a: Any, b: Any, momentum: Any) -> Any:
    values = (a[:, :, None] * b[:, None])[..., None] * momentum[:, None, None]
    return summed(values, x[:, :, None] * n["y"] + y[:, None], n["x"] * n["y"]).reshape(n["x"], n["y"], -1)


APPLICATIONS = (
    Application(
        "material_points",
        "pax,pby,pa,pb,pd->xyd",
        "ww---",
        lambda p: {"p": p, "ab": 3, "d": 2, "xy": 128},
        LONG,
        [_material_points],
    ),
    Application(
        "spline_curves",
        "pkc,pk,cd->pd",
        "w--",
        lambda p: {"p": p, "k": 4, "c": 500, "d": 3},
        LONG,
        with_either_sum(lambda add_up, n, c, basis, points: add_up(points[c] * basis[..., None], 1)),
    ),
    Application(
        "camera_hessians",
        "oc,ori,orj->cij",
        "u--",
        lambda o: {"o": o, "c": 200, "r": 2, "ij": 9},
        WIDE,
        [
            *with_either_sum(
                lambda add_up, n, c, a, b: summed(add_up(a[..., None] * b[:, :, None], 1), c, n["c"])
            ),
            lambda n, c, a, b: summed(jnp.einsum("ori,orj->oij", a, b), c, n["c"]),
        ],
    ),
    Application(
        "bellman_backup",
        "sakt,sak,t->sa",
        "u--",
        lambda s: {"st": s, "a": 4, "k": 5},
        WIDE,
        with_either_sum(lambda add_up, n, t, p, v: add_up(p * v[t], -1)),
    ),
    Application(
        "product_quantisation",
        "nmc,qmc->qn",
        "u-",
        lambda n: {"n": n, "m": 8, "c": 256, "q": 16},
        WIDE,
        with_either_sum(
            lambda add_up, n, c, tables: add_up(tables.transpose(1, 2, 0)[jnp.arange(n["m"]), c], 1).T
        ),
    ),
    Application(
        "portfolio_risk",
        "pa,af,fg,bg,pb->p",
        "-----",
        lambda p: {"p": p, "ab": 500, "fg": 20},
        (30, 500, 5_000),
    ),
    Application(
        "topic_counts",
        "ed,ew,e,dk,kw->dk",
        "su---",
        lambda e: {"e": e, "d": e // 50 + 1, "w": 5_000, "k": 20},
        LONG,
        [lambda n, d, w, count, theta, phi: theta * summed(count[:, None] * phi.T[w], d, n["d"], True)],
    ),
    Application(
        "hexagonal_convolution",
        "nkm,mi,kio->no",
        "m--",
        lambda n: {"nm": n, "k": 7, "io": 16},
        WIDE,
        [lambda n, m, x, w: jnp.einsum("nki,kio->no", x[m], w)],
    ),
    Application(
        "tucker_reconstruction",
        "abc,ia,jb,kc->ijk",
        "----",
        lambda n: {"ijk": n, "abc": n // 5 + 1},
        (24, 64, 160),
    ),
    Application(
        "sparse_voxel_convolution",
        "es,ed,ek,si,kio->do",
        "mmu--",
        lambda e: {"e": e, "sd": e // 10 + 1, "k": 27, "i": 4, "o": 16},
        WIDE,
        [
            lambda n, s, d, k, x, w: summed(jnp.einsum("ei,eio->eo", x[s], w[k]), d, n["d"]),
            lambda n, s, d, k, x, w: summed(jnp.einsum("si,kio->sko", x, w)[s, k], d, n["d"]),
        ],
    ),
)


def cases(setting: Setting) -> Iterator[Case]:
    return swept("held_out", APPLICATIONS, setting)
