"""Ten applications that were written after the planner and the kernels were tuned. Do not tune on them."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.application import Application, summed, swept, with_either_sum
from benchmarks.case import Case, Setting

LONG, WIDE = (2_000, 30_000, 300_000), (500, 8_000, 60_000)


def _over_edges(n: Any, s: Any, d: Any, blocks: Any, x: Any) -> Any:
    return summed(jnp.einsum("eij,ejk->eik", blocks, x[s]), d, n["d"], True)


APPLICATIONS = (
    Application(
        "factor_messages",
        "fu,fv,fij,uj->vi",
        "mm--",
        lambda f: {"f": f, "uv": f // 3 + 1, "ij": 5},
        LONG,
        with_either_sum(
            lambda add_up, n, u, v, table, belief: summed(add_up(table * belief[u][:, None], -1), v, n["v"])
        ),
    ),
    Application(
        "station_corrections",
        "rs,re,sc,ec,rc->r",
        "su---",
        lambda r: {"r": r, "s": 300, "e": r // 40 + 1, "c": 3},
        LONG,
        with_either_sum(lambda add_up, n, s, e, site, source, ray: add_up(site[s] * source[e] * ray, -1)),
    ),
    Application(
        "pose_graph",
        "es,ed,eij,sjk->dik",
        "ms--",
        lambda e: {"e": e, "sd": e // 6 + 1, "ijk": 4},
        LONG,
        [
            _over_edges,
            *with_either_sum(
                lambda add_up, n, s, d, m, x: summed(add_up(m[..., None] * x[s][:, None], 2), d, n["d"], True)
            ),
        ],
    ),
    Application(
        "kalman_covariances",
        "ij,njk,lk->nil",
        "---",
        lambda n: {"n": n, "ijkl": 4},
        WIDE,
        with_either_sum(
            lambda add_up, n, f, p, g: add_up(add_up(f[..., None] * p[:, None], 2)[:, :, None] * g, -1)
        ),
    ),
    Application(
        "field_interactions",
        "bfv,bgw,vd,wd,fg->b",
        "uu---",
        lambda b: {"b": b, "fg": 6, "vw": 10_000, "d": 8},
        WIDE,
        [lambda n, v, w, p, q, r: jnp.einsum("bfd,bgd,fg->b", p[v], q[w], r)],
    ),
    Application(
        "tensor_train_lookup",
        "nu,nv,nw,ua,vab,wb->n",
        "uuu---",
        lambda n: {"n": n, "uvw": 200, "ab": 12},
        WIDE,
        [
            lambda n, u, v, w, a, b, c: jnp.einsum("na,nab,nb->n", a[u], b[v], c[w]),
            lambda n, u, v, w, a, b, c: ((a[u][..., None] * b[v]).sum(1) * c[w]).sum(1),
        ],
    ),
    Application(
        "regridding",
        "tks,tk,ls->lt",
        "m--",
        lambda t: {"t": t, "s": t // 2 + 1, "k": 4, "l": 24},
        WIDE,
        [
            *with_either_sum(lambda add_up, n, s, w, levels: add_up(levels[:, s] * w, -1)),
            *with_either_sum(lambda add_up, n, s, w, levels: add_up(levels.T[s] * w[..., None], 1).T),
        ],
    ),
    Application(
        "tree_histograms",
        "nfb,nl,ng->lfbg",
        "uu-",
        lambda n: {"n": n, "f": 20, "b": 64, "l": 8, "g": 2},
        WIDE,
        [
            lambda n, b, leaf, g: (
                jnp.zeros([n[x] for x in "lfbg"]).at[leaf[:, None], jnp.arange(n["f"]), b].add(g[:, None])
            ),
        ],
    ),
    Application(
        "reaction_rates",
        "ra,rb,a,b,r,rks,rk->s",
        "uu---u-",
        lambda r: {"r": r, "abs": r // 20 + 1, "k": 4},
        LONG,
        [lambda n, a, b, x, y, rate, s, change: summed((x[a] * y[b] * rate)[:, None] * change, s, n["s"])],
    ),
    Application(
        "bilinear_pooling",
        "bpi,bpj,ijo->bo",
        "---",
        lambda b: {"b": b, "p": 49, "ij": 24, "o": 50},
        (4, 64, 1_000),
    ),
)


def cases(setting: Setting) -> Iterator[Case]:
    return swept("held_out", APPLICATIONS, setting)
