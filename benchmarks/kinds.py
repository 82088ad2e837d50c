"""How the page of figures arranges the suites, and what it says of each."""

from collections.abc import Mapping
from typing import NamedTuple


class Kind(NamedTuple):
    title: str
    note: str
    suites: Mapping[str, str]


KINDS = (
    Kind(
        "Dense contractions",
        "TCCG is the benchmark of Springer and Bientinesi (arXiv:1607.00145), from quantum chemistry and "
        "tensor algebra. The kernels' cost model was fitted on shapes from TCCG and from the `einsum` "
        "suite, so the random contractions are the better test of a shape that it has not seen.",
        {
            "einsum": "attention, mode products and other common einsums, some with gradients",
            "tccg_bandwidth": "TCCG 1-11 and 31-48, limited by memory",
            "tccg_mixed": "TCCG 13-19, limited by memory and arithmetic",
            "tccg_compute": "TCCG 12 and 20-30, limited by arithmetic",
            "random": "random pairs of tensors with 3 to 25 labels",
            "layouts": "large random pairs of tensors, sized for a GPU",
            "networks": "tensor networks in float64 and complex64",
            "small_network": "a network of 200 tiny tensors",
        },
    ),
    Kind(
        "Gathers, scatters and segments",
        "The indices are uniform, sorted, skewed or all the same, and the rows have 1 to 7,168 elements.",
        {
            "gather": "rows of a table, some with gradients",
            "scatter": "adding, overwriting and taking maxima",
            "segments": "sum, mean, max and softmax, some with gradients",
        },
    ),
    Kind(
        "One-hot and sparse einsums",
        "Plain JAX uses gathers and segment sums, dense one-hots, or its own sparse arrays.",
        {
            "one_hot": "message passing, experts, embedding bags and finite elements, with gradients",
            "sparse": "CSR times dense, and MTTKRP",
            "plans": "a lookup and a join, where a poor plan would be huge",
        },
    ),
    Kind(
        "Sparse times sparse",
        "Plain JAX lists the pairs by hand, and is told how many there are. SciPy leaves the rows of its "
        "results unsorted, where the others sort them. BCOO multiplies every entry by every other, so its "
        "products run only on the small graph.",
        {"joins": "triangles, a square, a coarsening, and a sampled product with its gradient"},
    ),
    Kind(
        "Other reductions",
        "`unsafe_matmul` computes a logsumexp by one matmul of exponentials. It is wrong for widely "
        "spread scores, so it does not count as plain JAX.",
        {"reductions": "max, mean and logsumexp einsums, with gradients"},
    ),
    Kind(
        "A function inside einsum",
        "Every case has its gradient. The graphs are PubMed and a skewed one of a million edges.",
        {"functions": "gated, EdgeConv and GINE layers, pairwise distances and a kernel sum"},
    ),
    Kind(
        "Unedited programs under `accelerate`",
        "Each is timed beside itself without the wrapper. All but coupled cluster include their gradients.",
        {"accelerated": "jraph, e3nn-jax, jax-md, TensorCircuit, Flax and four short programs"},
    ),
    Kind(
        "Applications",
        "Each equation is swept from small to large, alone and with its gradient, beside the best of its "
        "plain spellings. The planner and the kernels were tuned on `applications`, and not on `held_out`.",
        {
            "applications": "48 equations from 13 fields",
            "held_out": "ten more, written after the tuning",
        },
    ),
    Kind(
        "Whole programs",
        "XLA cannot fuse other operations into a kernel of jaxops, so these cases time it with the code "
        "around it.",
        {
            "layers": "single layers, with gradients",
            "training": "training steps of graph networks and of a mixture of experts",
            "equivariant": "the energy and forces of an interatomic potential",
            "libraries": "cotengra and Flax, with one argument changed",
        },
    ),
)
