"""Equations from many fields, each beside the best plain spellings found for it, from small to large."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.application import Application, summed, swept, with_either_sum
from benchmarks.case import Case, Setting

LONG, WIDE = (2_000, 30_000, 500_000), (500, 8_000, 100_000)


def _corners(x: Any, y: Any, z: Any) -> Any:
    return x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]


def _cell(n: Any, x: Any, y: Any, z: Any, *weights: Any) -> Any:
    """The flat position and the weight of each corner."""
    (x, y, z), (a, b, c) = _corners(x, y, z), _corners(*weights)
    return ((x * n["y"] + y) * n["z"] + z).reshape(len(x), -1), (a * b * c).reshape(len(x), -1)


def _deposit(n: Any, *arrays: Any) -> Any:
    at, weights = _cell(n, *arrays[:-1])
    shape = n["x"], n["y"], n["z"]
    return summed(weights * arrays[-1][:, None], at, shape[0] * shape[1] * shape[2]).reshape(shape)


def _interpolate(add_up: Any, n: Any, *arrays: Any) -> Any:
    (at, weights), grid = _cell(n, *arrays[:-1]), arrays[-1]
    values = grid.reshape(-1, *grid.shape[3:])[at]
    return add_up(values * jnp.expand_dims(weights, range(2, values.ndim)), 1)


def _material_points(n: Any, x: Any, y: Any, a: Any, b: Any, momentum: Any) -> Any:
    values = (a[:, :, None] * b[:, None])[..., None] * momentum[:, None, None]
    return summed(values, x[:, :, None] * n["y"] + y[:, None], n["x"] * n["y"]).reshape(n["x"], n["y"], -1)


def _four_corners(n: Any, x: Any, y: Any, a: Any, b: Any, image: Any) -> Any:
    return (image[:, x[:, :, None], y[:, None]] * a[:, :, None] * b[:, None]).sum((2, 3)).T


def _stiffness(name: str, nodes: int, sweep: tuple[int, ...]) -> Application:
    return Application(
        name,
        "ein,eij,ejm,m->n",
        "m-m-",
        lambda e: {"e": e, "ij": nodes, "nm": e * max(nodes // 8, 1) ** 2},
        sweep,
        [
            *with_either_sum(lambda add_up, n, i, k, j, u: summed(add_up(k * u[j][:, None], -1), i, n["n"])),
            lambda n, i, k, j, u: summed(jnp.einsum("eij,ej->ei", k, u[j]), i, n["n"]),
        ],
    )


MECHANICS = (
    _stiffness("hexahedra_8", 8, (1_000, 15_000, 200_000)),
    _stiffness("hexahedra_27", 27, (200, 3_000, 30_000)),
    Application(
        "elasticity",
        "ein,eiajb,ejm,mb->na",
        "m-m-",
        lambda e: {"e": e, "ij": 4, "ab": 3, "nm": e // 5 + 1},
        WIDE,
        [
            lambda n, i, k, j, u: summed(jnp.einsum("eiajb,ejb->eia", k, u[j]), i, n["n"]),
            *with_either_sum(
                lambda add_up, n, i, k, j, u: summed(
                    add_up(add_up(k * u[j][:, None, None], -1), -1), i, n["n"]
                )
            )[1:],
        ],
    ),
    Application(
        "load_vector",
        "ein,eq,qi->n",
        "m--",
        lambda e: {"en": e, "iq": 8},
        LONG,
        [lambda n, i, f, basis: summed(f @ basis, i, n["n"])],
    ),
    Application(
        "spectral_elements",
        "eijk,ai,bj,ck->eabc",
        "----",
        lambda e: {"e": e, "ijk": 6, "abc": 8},
        (20, 300, 4_000),
    ),
    Application(
        "material_points",
        "pax,pby,pa,pb,pd->xyd",
        "ww---",
        lambda p: {"p": p, "ab": 3, "d": 2, "xy": 128},
        (2_000, 30_000, 300_000),
        [_material_points],
    ),
)
PLASMA = (
    Application(
        "deposition",
        "pax,pby,pcz,pa,pb,pc,p->xyz",
        "www----",
        lambda p: {"p": p, "abc": 2, "xyz": 64},
        LONG,
        [_deposit],
    ),
    Application(
        "interpolation",
        "pax,pby,pcz,pa,pb,pc,xyz->p",
        "www----",
        lambda p: {"p": p, "abc": 2, "xyz": 64},
        LONG,
        with_either_sum(_interpolate),
    ),
    Application(
        "quadratic_field",
        "pax,pby,pcz,pa,pb,pc,xyzd->pd",
        "www----",
        lambda p: {"p": p, "abcd": 3, "xyz": 32},
        WIDE,
        with_either_sum(_interpolate),
    ),
)
GRAPHICS = (
    Application(
        "skinning",
        "vkb,vk,bij,vj->vi",
        "u---",
        lambda v: {"v": v, "kj": 4, "i": 3, "b": 64},
        WIDE,
        with_either_sum(
            lambda add_up, n, b, w, m, x: add_up(add_up(m[b] * w[..., None, None], 1) * x[:, None], -1)
        ),
    ),
    Application(
        "texture",
        "pax,pby,pa,pb,xyc->pc",
        "ww---",
        lambda p: {"p": p, "ab": 2, "xy": 256, "c": 4},
        LONG,
        with_either_sum(
            lambda add_up, n, x, y, a, b, t: add_up(
                add_up(t[x[:, :, None], y[:, None]] * b[:, None, :, None], 2) * a[..., None], 1
            )
        ),
    ),
    Application(
        "vertex_normals",
        "fkv,fk,fd->vd",
        "m--",
        lambda f: {"f": f, "kd": 3, "v": f // 2 + 1},
        LONG,
        [lambda n, v, angle, normal: summed(angle[..., None] * normal[:, None], v, n["v"])],
    ),
    Application(
        "spline_curves",
        "pkc,pk,cd->pd",
        "w--",
        lambda p: {"p": p, "k": 4, "c": 500, "d": 3},
        (2_000, 30_000, 300_000),
        with_either_sum(lambda add_up, n, c, basis, points: add_up(points[c] * basis[..., None], 1)),
    ),
)
LANGUAGE = (
    Application(
        "experts",
        "tke,tk,ti,eio->to",
        "u---",
        lambda t: {"t": t, "k": 2, "e": 8, "i": 256, "o": 512},
        (1, 4, 8, 64),
        [
            lambda n, e, g, x, w: jnp.einsum("tk,ti,tkio->to", g, x, w[e]),
            lambda n, e, g, x, w: (
                (jax.nn.one_hot(e, n["e"]) * g[..., None]).sum(1).T[..., None] * (x @ w)
            ).sum(0),
        ],
    ),
    Application(
        "adapters",
        "ba,bi,air,aro->bo",
        "u---",
        lambda b: {"b": b, "a": b // 2 + 1, "io": 512, "r": 16},
        (8, 64, 512),
        [lambda n, a, x, down, up: jnp.einsum("br,bro->bo", jnp.einsum("bi,bir->br", x, down[a]), up[a])],
    ),
    Application(
        "negative_sampling",
        "bkv,vd,bd->bk",
        "u--",
        lambda b: {"b": b, "k": 10, "v": 20_000, "d": 64},
        (100, 1_000, 10_000),
        [lambda n, v, table, x: (table[v] * x[:, None]).sum(-1)],
    ),
    Application(
        "linear_attention",
        "nhd,mhd,mhe->nhe",
        "---",
        lambda n: {"nm": n, "h": 4, "de": 32},
        (100, 1_000, 10_000),
    ),
    Application(
        "topic_counts",
        "ed,ew,e,dk,kw->dk",
        "su---",
        lambda e: {"e": e, "d": e // 50 + 1, "w": 5_000, "k": 20},
        (2_000, 30_000, 300_000),
        [lambda n, d, w, count, theta, phi: theta * summed(count[:, None] * phi.T[w], d, n["d"], True)],
    ),
)
RECOMMENDERS = (
    Application(
        "ratings",
        "eu,ei,uf,if->e",
        "uu--",
        lambda e: {"e": e, "u": e // 20 + 1, "i": e // 50 + 1, "f": 32},
        WIDE,
        [lambda n, u, i, p, q: (p[u] * q[i]).sum(-1)],
    ),
    Application(
        "weighted_bags",
        "blv,bl,vf->bf",
        "u--",
        lambda b: {"b": b, "l": 20, "v": 50_000, "f": 16},
        (100, 1_000, 20_000),
        with_either_sum(lambda add_up, n, v, w, table: add_up(table[v] * w[..., None], 1)),
    ),
    Application(
        "product_quantisation",
        "nmc,qmc->qn",
        "u-",
        lambda n: {"n": n, "m": 8, "c": 256, "q": 16},
        (500, 8_000, 60_000),
        with_either_sum(
            lambda add_up, n, c, tables: add_up(tables.transpose(1, 2, 0)[jnp.arange(n["m"]), c], 1).T
        ),
    ),
)
KNOWLEDGE_GRAPHS = (
    Application(
        "distmult",
        "eh,er,et,hf,rf,tf->e",
        "uuu---",
        lambda e: {"e": e, "ht": 5_000, "r": 200, "f": 64},
        (500, 5_000, 50_000),
        [lambda n, h, r, t, a, b, c: (a[h] * b[r] * c[t]).sum(-1)],
    ),
    Application(
        "rescal",
        "eh,er,et,hi,rij,tj->e",
        "uuu---",
        lambda e: {"e": e, "ht": 5_000, "r": 50, "ij": 24},
        (100, 1_000, 10_000),
        [lambda n, h, r, t, a, m, c: jnp.einsum("ei,eij,ej->e", a[h], m[r], c[t])],
    ),
)
SPARSE_ALGEBRA = (
    Application(
        "matrix_vector",
        "er,ec,e,c->r",
        "sm--",
        lambda r: {"rc": r, "e": 16 * r},
        WIDE,
        [lambda n, r, c, a, x: summed(a * x[c], r, n["r"], True)],
    ),
    Application(
        "ellpack",
        "rkc,rk,c->r",
        "m--",
        lambda r: {"rc": r, "k": 7},
        LONG,
        with_either_sum(lambda add_up, n, c, a, x: add_up(a * x[c], 1)),
    ),
    Application(
        "block_sparse",
        "er,ec,eij,cj->ri",
        "sm--",
        lambda e: {"e": e, "rc": e // 10 + 1, "ij": 3},
        LONG,
        with_either_sum(lambda add_up, n, r, c, a, x: summed(add_up(a * x[c][:, None], -1), r, n["r"], True)),
    ),
)
MOLECULES = (
    Application(
        "narrow_dots",
        "ni,ni->n",
        "--",
        lambda n: {"n": n, "i": 3},
        LONG,
        with_either_sum(lambda add_up, n, a, b: add_up(a * b, 1)),
    ),
    Application("virial", "e,ei,ej->ij", "---", lambda e: {"e": e, "ij": 3}, LONG),
    Application(
        "neighbour_forces",
        "nkm,nk,md->nd",
        "m--",
        lambda n: {"nm": n, "k": 32, "d": 3},
        (200, 3_000, 40_000),
        with_either_sum(lambda add_up, n, m, f, x: add_up(x[m] * f[..., None], 1)),
    ),
    Application(
        "rotated_tensors",
        "nij,njk,nlk->nil",
        "---",
        lambda n: {"n": n, "ijkl": 3},
        WIDE,
        with_either_sum(
            lambda add_up, n, r, t, s: add_up(
                add_up(r[..., None] * t[:, None], 2)[:, :, None] * s[:, None], -1
            )
        ),
    ),
)
STATISTICS = (
    Application(
        "contingency_table",
        "pi,pj,p->ij",
        "uu-",
        lambda p: {"p": 4 * p, "ij": 50},
        LONG,
        [lambda n, i, j, w: summed(w, i * n["j"] + j, n["i"] * n["j"]).reshape(n["i"], -1)],
    ),
    Application(
        "group_covariances",
        "ng,ni,nj->gij",
        "u--",
        lambda n: {"n": n, "g": 100, "ij": 6},
        WIDE,
        [lambda n, g, x, y: summed(x[:, :, None] * y[:, None], g, n["g"])],
    ),
    Application(
        "random_slopes",
        "ng,ni,gi->n",
        "u--",
        lambda n: {"n": n, "g": 1_000, "i": 5},
        LONG,
        with_either_sum(lambda add_up, n, g, x, slopes: add_up(x * slopes[g], 1)),
    ),
    Application(
        "mahalanobis", "nki,kij,nkj->nk", "---", lambda n: {"n": n, "k": 8, "ij": 10}, (200, 2_000, 20_000)
    ),
    Application(
        "portfolio_risk",
        "pa,af,fg,bg,pb->p",
        "-----",
        lambda p: {"p": p, "ab": 500, "fg": 20},
        (30, 500, 5_000),
    ),
    Application(
        "tucker_reconstruction",
        "abc,ia,jb,kc->ijk",
        "----",
        lambda n: {"ijk": n, "abc": n // 5 + 1},
        (24, 64, 160),
    ),
)
GRAPHICAL_MODELS = (
    Application(
        "clique",
        "ab,ac,ad,bc,bd,cd->ab",
        "------",
        lambda n: {"abcd": n},
        (12, 48),
        [lambda n, *arrays: jnp.einsum("ab,ac,ad,bc,bd,cd->ab", *arrays, optimize="greedy")],
    ),
    Application(
        "mapped_chain", "bi,ij,jk,kl,lm->bm", "v----", lambda b: {"b": b, "ijklm": 96}, (16, 512, 8_192)
    ),
    Application(
        "bellman_backup",
        "sakt,sak,t->sa",
        "u--",
        lambda s: {"st": s, "a": 4, "k": 5},
        (500, 8_000, 60_000),
        with_either_sum(lambda add_up, n, t, p, v: add_up(p * v[t], -1)),
    ),
)
QUANTUM = (
    Application("transfer_matrix", "ab,asc,bsd->cd", "---", lambda n: {"abcd": n, "s": 2}, (32, 96, 256)),
    Application("exchange", "pij,jk,plk->il", "---", lambda n: {"ijkl": n, "p": 3 * n}, (16, 40, 80)),
)
IMAGING = (
    Application(
        "back_projection",
        "pat,pa,at->p",
        "u--",
        lambda p: {"p": p, "a": 60, "t": 256},
        (256, 4_096, 32_768),
        [lambda n, t, w, sinogram: (w * sinogram[jnp.arange(n["a"]), t]).sum(1)],
    ),
    Application(
        "camera_hessians",
        "oc,ori,orj->cij",
        "u--",
        lambda o: {"o": o, "c": 200, "r": 2, "ij": 9},
        (500, 8_000, 60_000),
        [
            *with_either_sum(
                lambda add_up, n, c, a, b: summed(add_up(a[..., None] * b[:, :, None], 1), c, n["c"])
            ),
            lambda n, c, a, b: summed(jnp.einsum("ori,orj->oij", a, b), c, n["c"]),
        ],
    ),
    Application(
        "hexagonal_convolution",
        "nkm,mi,kio->no",
        "m--",
        lambda n: {"nm": n, "k": 7, "io": 16},
        (500, 8_000, 60_000),
        [lambda n, m, x, w: jnp.einsum("nki,kio->no", x[m], w)],
    ),
    Application(
        "sparse_voxel_convolution",
        "es,ed,ek,si,kio->do",
        "mmu--",
        lambda e: {"e": e, "sd": e // 10 + 1, "k": 27, "i": 4, "o": 16},
        (500, 8_000, 60_000),
        [
            lambda n, s, d, k, x, w: summed(jnp.einsum("ei,eio->eo", x[s], w[k]), d, n["d"]),
            lambda n, s, d, k, x, w: summed(jnp.einsum("si,kio->sko", x, w)[s, k], d, n["d"]),
        ],
    ),
    Application(
        "region_pooling",
        "pax,pby,pa,pb,cxy->pc",
        "ww---",
        lambda p: {"p": p, "ab": 2, "xy": 64, "c": 32},
        (500, 8_000, 60_000),
        [
            _four_corners,
            lambda n, x, y, a, b, image: jnp.einsum(
                "pabc,pa,pb->pc", image.transpose(1, 2, 0)[x[:, :, None], y[:, None]], a, b
            ),
        ],
    ),
    Application(
        "antenna_gains",
        "va,vb,afi,bfi,vfi->vf",
        "uu---",
        lambda v: {"v": v, "ab": 64, "f": 32, "i": 2},
        (500, 8_000, 60_000),
        with_either_sum(lambda add_up, n, a, b, g, h, seen: add_up(g[a] * h[b] * seen, -1)),
    ),
)
GENOMICS = (
    Application(
        "motif_scores",
        "nlb,lbm->nm",
        "u-",
        lambda n: {"n": n, "l": 12, "b": 4, "m": 32},
        WIDE,
        [
            lambda n, b, w: w[jnp.arange(n["l"]), b].sum(1),
            lambda n, b, w: jnp.einsum("nlb,lbm->nm", jax.nn.one_hot(b, n["b"]), w),
        ],
    ),
)
APPLICATIONS = (
    *MECHANICS,
    *PLASMA,
    *GRAPHICS,
    *LANGUAGE,
    *RECOMMENDERS,
    *KNOWLEDGE_GRAPHS,
    *SPARSE_ALGEBRA,
    *MOLECULES,
    *STATISTICS,
    *GRAPHICAL_MODELS,
    *QUANTUM,
    *IMAGING,
    *GENOMICS,
)


def cases(setting: Setting) -> Iterator[Case]:
    return swept("applications", APPLICATIONS, setting)
