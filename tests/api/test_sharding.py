"""Many devices: inside shard_map, on explicit meshes and on automatic ones."""

import functools
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from benchmarks.cross_compile import cross_compile, gpu_mesh
from tests.support import ROOT, training_step
from tests.support.backends import Backend, assert_close, has_gpu, normal

pytestmark = pytest.mark.skipif(has_gpu(0), reason="runs on 8 virtual CPU devices")

_rng = np.random.default_rng(0)
X, ROWS, W = normal(_rng, (12, 8)), normal(_rng, (16, 8)), normal(_rng, (12, 8, 8))
IDS, OTHER_IDS = _rng.integers(0, 12, (2, 16), "int32")
ELEMENTS, BATCH = _rng.integers(0, 8, (16, 3), "int32"), normal(_rng, (4, 12, 8))
D, M, DM, _M = P("d"), P("m"), P("d", "m"), P(None, "m")


def hot(ids, **keywords):
    return jaxops.one_hot(ids, 12, **keywords)


def dense(ids):
    return jax.nn.one_hot(ids, 12)


def plain_softmax(x, ids):
    weights = jnp.exp(x - jax.lax.stop_gradient(jax.ops.segment_max(x, ids, 12))[ids])
    return weights / jax.ops.segment_sum(weights, ids, 12)[ids]


def plain_mean(x, ids):
    return jax.ops.segment_sum(x, ids, 12) / jnp.maximum(jax.ops.segment_sum(x[:, :1] * 0 + 1, ids, 12), 1)


def plain_last_write(x, ids, rows):
    last = jax.ops.segment_max(jnp.arange(16), ids, 12)
    return x.at[jnp.where(last[ids] == jnp.arange(16), ids, 12)].set(rows, mode="drop")


def equation(text):
    return functools.partial(jaxops.einsum, text), functools.partial(jnp.einsum, text)


def with_hots(text, count, **keywords):
    def call(einsum, wrap, *x):
        return einsum(text, *map(wrap, x[:count]), *x[count:])

    lazy = (lambda ids: hot(ids).prepare()) if keywords.get("prepared") else hot
    return functools.partial(call, jaxops.einsum, lazy), functools.partial(call, jnp.einsum, dense)


def segments(name):
    return tuple(functools.partial(getattr(module, name), num_segments=12) for module in (jaxops, jax.ops))


def written(method):
    return (lambda x, i, u: getattr(jaxops.at(x)[i], method)(u), lambda x, i, u: getattr(x.at[i], method)(u))


# jaxops, plain JAX, the operands with their shardings, and the sharding of the result.
CASES = {
    "free labels": (*equation("ik,jk->ij"), [(ROWS, D), (X, M)], DM),
    "summed label": (*equation("ik,jk->ij"), [(ROWS, DM), (X, _M)], D),
    "chain": (*equation("ik,jk,jlm->mil"), [(ROWS, D), (X, P()), (W, _M)], P(None, "d", "m")),
    "one operand": (*equation("ij->j"), [(ROWS, DM)], M),
    "addend": (
        lambda a, b, c: jaxops.einsum("ik,jk->ij", a, b, alpha=2.0, addend=c[:, 0]),
        lambda a, b, c: 2 * a @ b.T + c[:, 0],
        [(ROWS, DM), (X, _M), (X, P())],
        D,
    ),
    "gather": (jaxops.gather, lambda x, i: x[i], [(X, _M), (IDS, D)], DM),
    "gather from a sharded table": (jaxops.gather, lambda x, i: x[i], [(X, M), (IDS, P())], P()),
    "elements": (
        functools.partial(jaxops.gather_elements, axis=1),
        functools.partial(jnp.take_along_axis, axis=1),
        [(ROWS, D), (ELEMENTS, D)],
        D,
    ),
    "slices": (
        lambda x, i: jaxops.getitem(x, np.s_[i, ::-2]),
        lambda x, i: x[i, ::-2],
        [(X, P()), (IDS, D)],
        D,
    ),
    "vmap": (jax.vmap(jaxops.gather, (0, None)), lambda x, i: x[:, i], [(BATCH, M), (IDS, D)], P("m", "d")),
    "add": (*written("add"), [(X, _M), (IDS, D), (ROWS, DM)], _M),
    "add into a sharded table": (*written("add"), [(X, M), (IDS, P()), (ROWS, P())], M),
    "max": (*written("max"), [(X, _M), (IDS, D), (ROWS, DM)], _M),
    "last write": (jaxops.scatter, plain_last_write, [(X, _M), (IDS, D), (ROWS, DM)], _M),
    "segment_sum": (*segments("segment_sum"), [(ROWS, DM), (IDS, D)], _M),
    "segment_mean": (
        functools.partial(jaxops.segment_mean, num_segments=12),
        plain_mean,
        [(ROWS, DM), (IDS, D)],
        _M,
    ),
    "softmax": (
        functools.partial(jaxops.segment_softmax, num_segments=12),
        plain_softmax,
        [(ROWS, DM), (IDS, D)],
        DM,
    ),
    "sparse @ dense": (*with_hots("ed,es,sf->df", 2), [(IDS, D), (OTHER_IDS, D), (X, _M)], _M),
    "prepared": (*with_hots("ed,es,sf->df", 2, prepared=True), [(IDS, D), (OTHER_IDS, D), (X, _M)], _M),
    "edge scores": (*with_hots("ed,es,sf,df->e", 2), [(IDS, D), (OTHER_IDS, D), (X, _M), (X, _M)], D),
    "experts": (*with_hots("te,ti,eoi->to", 1), [(IDS, D), (ROWS, D), (W, _M)], DM),
    "sharded experts": (*with_hots("te,ti,eio->to", 1), [(IDS, D), (ROWS, D), (W, M)], D),
}


def mesh_of(kind):
    return jax.make_mesh((4, 2), ("d", "m"), (kind, kind))


def with_gradients(fn, operands):
    """The value, and the gradient of its square for each operand that has one."""
    floats = [place for place, array in enumerate(operands) if array.dtype.kind == "f"]
    return jax.jit(lambda *x: (fn(*x), jax.grad(lambda *x: (fn(*x) ** 2).sum(), floats)(*x)))


def gathered_bytes(compiled):
    shapes = re.findall(r"= \w+?(\d+)\[([\d,]*)\]\S* all-gather", compiled.as_text())
    return sum(int(bits) // 8 * np.prod([int(size) for size in shape.split(",")]) for bits, shape in shapes)


@functools.cache
def plain_outcome(name):
    """Its values, and what it all-gathers where XLA's partitioner has a free hand."""
    _, plain, operands, _ = CASES[name]
    arrays, specs = zip(*operands)
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        arrays = jax.device_put(arrays, specs)
        compiled = with_gradients(plain, arrays).lower(*arrays).compile()
        return jax.device_get(compiled(*arrays)), gathered_bytes(compiled)


@pytest.mark.sample(10)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_values_shardings_and_traffic(name, kind):
    ours, _, operands, result = CASES[name]
    expected, allowed = plain_outcome(name)
    arrays, specs = zip(*operands)
    with jax.set_mesh(mesh := mesh_of(kind)):
        arrays = jax.device_put(arrays, specs)
        compiled = with_gradients(ours, arrays).lower(*arrays).compile()
        found = compiled(*arrays)
    assert_close(found, expected)
    assert gathered_bytes(compiled) <= allowed
    if kind == AxisType.Explicit:
        assert found[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, result), found[0].ndim)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "name", ["addend", "gather", "vmap", "add", "max", "segment_mean", "softmax", "sparse @ dense", "experts"]
)
def test_kernels_run_on_each_shard_of_an_explicit_mesh(triton, name):
    ours, _, operands, _ = CASES[name]
    expected, allowed = plain_outcome(name)
    arrays, specs = zip(*operands)
    with jax.set_mesh(mesh_of(AxisType.Explicit)), triton.options():
        arrays = jax.device_put(arrays, specs)
        fn = with_gradients(ours, arrays)
        assert all("on each shard" in step.plan for step in jaxops.explain(fn, *arrays).operations)
        compiled = fn.lower(*arrays).compile()
        assert gathered_bytes(compiled) <= allowed
        assert_close(compiled(*arrays), expected)


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", [name for name in CASES if len(CASES[name][2]) > 1])
@pytest.mark.parametrize("varying", [0, 1])
def test_inside_shard_map_one_operand_varies_and_the_rest_are_replicated(name, varying):
    ours, plain, operands, _ = CASES[name]
    arrays = [array for array, _ in operands]
    arrays[varying] = np.stack([arrays[varying], arrays[varying][::-1]])
    specs = tuple(M if place == varying else P() for place in range(len(arrays)))

    def on_shard(*x):
        return ours(*x[:varying], x[varying][0], *x[varying + 1 :])[None]

    mapped = jax.shard_map(
        on_shard, mesh=jax.make_mesh((2,), ("m",), (AxisType.Auto,)), in_specs=specs, out_specs=M
    )
    batched = jax.vmap(plain, tuple(0 if spec == M else None for spec in specs))
    assert_close(with_gradients(mapped, arrays)(*arrays), with_gradients(batched, arrays)(*arrays))


@pytest.mark.parametrize("name", ["max", "min", "logsumexp"])
def test_shards_combine_nan_and_infinities(name):
    data = np.tile(np.float32([-np.inf, 1, -np.inf, 2, 3]), (16, 1))
    data[0, :4], data[9, 2:] = (np.nan, np.nan, -np.inf, np.inf), (-np.inf, 1, -np.inf)
    reduce = functools.partial(getattr(jaxops, f"segment_{name}"), num_segments=2)
    with np.errstate(invalid="ignore"):
        expected = {"max": np.maximum, "min": np.minimum, "logsumexp": np.logaddexp}[name].reduce(data)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_close(reduce(*jax.device_put((data, np.zeros(16, "int32")), D))[0], expected)


def test_out_sharding_settles_what_is_open():
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        rows, x, ids = jax.device_put((ROWS, X, IDS), (D, D, D))
        with pytest.raises(ValueError, match="pass out_sharding"):
            jaxops.einsum("ik,jk->ij", rows, x)
        calls = [
            (functools.partial(jaxops.einsum, "ik,jk->ij", rows, x), ROWS @ X.T),
            (functools.partial(jaxops.einsum, "es,sf->ef", hot(ids), x), X[IDS]),
            (functools.partial(jaxops.gather, x, ids), X[IDS]),
            (functools.partial(jaxops.scatter, x, ids, rows, reduction="add"), X + dense(IDS).T @ ROWS),
            (functools.partial(jaxops.segment_sum, rows, ids, 12), dense(IDS).T @ ROWS),
        ]
        for call, expected in calls:
            assert_close(found := call(out_sharding=P("m", "d")), expected)
            assert found.sharding == jax.NamedSharding(mesh, P("m", "d"))


def placed(operands):
    return [jax.reshard(jax.device_put(array, P()), spec) for array, spec in operands]


def scattered(reduction):
    return functools.partial(jaxops.scatter, reduction=reduction)


def of_segments(name):
    return functools.partial(getattr(jaxops, f"segment_{name}"), num_segments=2)


REDUCED, UNREDUCED, CROSSED = P(reduced={"d"}), P(unreduced={"d"}), [(ROWS, P(None, "d")), (IDS % 2, D)]


def reducing(text, hots, **algebra):
    return lambda *x, **k: jaxops.einsum(text, *map(hot, x[:hots]), *x[hots:], **algebra, **k)


# A call, its operands, and its out_sharding.
AWKWARD = {
    "diagonal": (equation("iji->ji")[0], [(W.transpose(1, 0, 2), DM)], None),
    "addend": (lambda a, c, **k: jaxops.einsum("ij", a, addend=c, **k), [(X, D), (X, M)], D),
    "uneven slice": (lambda x, **k: jaxops.getitem(x, np.s_[2:5], **k), [(X, D)], _M),
    "traced fill": (
        lambda x, i, **k: jaxops.gather(x, 2 * i, fill_value=x.sum(), **k),
        [(X, P()), (IDS, D)],
        M,
    ),
    **{name: (scattered(name), [(X, _M), (IDS, D), CROSSED[0]], D) for name in ("update", "mul")},
    **{name: (of_segments(name), CROSSED, P()) for name in ("max", "softmax")},
    "variance": (of_segments("var"), [(ROWS, DM), (IDS % 2, D)], None),
    "logsumexp": (scattered("logsumexp"), [(X, _M), (IDS, D), (ROWS, DM)], None),
    "reduced weights": (equation("ik,jk->ij")[0], [(ROWS, D), (X, REDUCED)], None),
    "reduced table": (jaxops.gather, [(X, REDUCED), (IDS, D)], None),
    "unreduced sum": (of_segments("sum"), [(ROWS, D), (IDS % 2, D)], UNREDUCED),
}


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shardings_give_what_one_device_does(name):
    assert_as_on_one_device(*AWKWARD[name])


@pytest.mark.sample(5)
@pytest.mark.parametrize("reduction", ["max", "min", "logsumexp", "mean", "add"])
@pytest.mark.parametrize("out_sharding", [None, M])
@pytest.mark.parametrize(
    ("text", "hots", "operands"),
    [
        ("ik,jk->ij", 0, [(ROWS, DM), (X, _M)]),
        ("ed,es,sf->df", 2, [(IDS, D), (OTHER_IDS, D), (X, _M)]),
        ("ed,es,ef,sf,gfk->dk", 2, [(IDS, D), (OTHER_IDS, D), (ROWS, DM), (X, P()), (W, _M)]),
    ],
)
def test_shards_are_joined_by_the_reduction(text, hots, operands, out_sharding, reduction):
    call = reducing(text, hots, combine="add", reduction=reduction, fill_value=2)
    assert_as_on_one_device(call, operands, out_sharding)


def assert_as_on_one_device(call, operands, out_sharding):
    arrays = [array for array, _ in operands]
    expected = jax.device_get(with_gradients(call, arrays)(*arrays))

    def whole(*x):
        result = call(*x, out_sharding=out_sharding)
        if out_sharding is not None:
            assert jax.typeof(result).sharding == jax.typeof(jax.reshard(result, out_sharding)).sharding
        return jax.reshard(result, P())

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert_close(jax.reshard(with_gradients(whole, arrays)(*placed(operands)), P()), expected)


@pytest.mark.parametrize(
    ("call", "operands"),
    [
        (
            functools.partial(jaxops.einsum, "bi,ji,bk->jk", optimize=[(0, 1), (0, 1)], out_sharding=P()),
            [(ROWS, D), (X, P()), (ROWS, D)],
        ),
        (of_segments("softmax"), [(ROWS, D), (IDS % 2, P())]),
    ],
    ids=["a step before out_sharding", "softmax by replicated ids"],
)
def test_what_is_split_stays_split(call, operands):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        arrays = placed(operands)
        assert gathered_bytes(with_gradients(call, arrays).lower(*arrays).compile()) == 0


def test_refusals_say_what_to_change():
    checked = functools.partial(jaxops.gather, mode="raise")
    partly_manual = jax.shard_map(checked, in_specs=(P(), M), out_specs=M, axis_names={"m"})
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        for call, operands, advice in [
            (*AWKWARD["addend"][:2], "pass out_sharding"),
            (*AWKWARD["uneven slice"][:2], "pass out_sharding"),
            (jaxops.gather, [(X, UNREDUCED), (IDS, P())], "jax.reshard"),
            (partly_manual, [(X, P()), (IDS, M)], "use another mode"),
        ]:
            with pytest.raises(ValueError, match=advice):
                jax.eval_shape(call, *placed(operands))


def test_a_traced_fill_value_in_a_partly_manual_shard_map():
    def read(ids, fill):
        return jaxops.gather(jnp.ones(3, "float16"), ids, fill_value=fill)

    partly_manual = jax.shard_map(read, in_specs=(M, P()), out_specs=M, axis_names={"m"})
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        run, ids = jax.jit(partly_manual), jax.device_put(np.int32([0, 5, 1, 2]), M)
        assert "callback" not in run.lower(ids, 7.0).as_text()
        assert run(ids, 7.0).tolist() == [1, 7, 1, 1]


def test_an_automatic_mesh_goes_to_xla_and_says_so(triton):
    x = jax.device_put(ROWS, jax.NamedSharding(mesh_of(AxisType.Auto), D))
    (step,) = jaxops.explain(jaxops.matmul, x, X.T, device="H100").operations
    assert step.backend == "xla" and "automatic mesh" in step.reason
    with triton.options(), pytest.raises(ValueError, match="automatic mesh"):
        jaxops.matmul(x, X.T)


@pytest.mark.sample(2)
@pytest.mark.parametrize("plan", training_step.PLANS)
@pytest.mark.parametrize(
    ("mode", "name"),
    [("automatic", "xla"), *((mode, name) for mode in ("explicit", "manual") for name in ("xla", "triton"))],
)
@pytest.mark.slow
def test_a_training_step_has_the_gradients_of_one_device(plan, mode, name):
    gradient, arguments, mesh = training_step.sharded_gradient(plan, mode, jax.devices())
    expected = jax.jit(jax.grad(training_step.plain_loss))(*training_step.arguments())
    with jax.set_mesh(mesh):
        assert_close(Backend.or_skip(name).run(gradient, *arguments), expected)
        assert gathered_bytes(gradient.lower(*arguments).compile()) == 0


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["triton", "pallas"])
@pytest.mark.slow
def test_on_eight_gpus_kernels_stay_and_nothing_is_gathered(name):
    Backend.or_skip(name)

    def loss(table, weights, words):
        return (jaxops.einsum("tw,hwf->htf", jaxops.gather(table, words), weights) ** 2).sum()

    mesh = gpu_mesh("H100", 8)
    types = [((512, 128), "float32", P()), ((4, 128, 64), "float32", P()), ((4096,), "int32", P("gpu"))]
    arguments = [jax.ShapeDtypeStruct(*each, sharding=jax.NamedSharding(mesh, spec)) for *each, spec in types]
    with jaxops.options(backend=name):
        program = cross_compile(jax.grad(loss, (0, 1)), *arguments, count=8)
    assert len(program.kernels) >= 5 and "all-reduce" in program.hlo and "all-gather" not in program.hlo


PROCESS = """
import sys
import jax, numpy as np
address, number = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from tests.support import training_step
from tests.support.backends import assert_close
expected = jax.jit(jax.grad(training_step.plain_loss))(*training_step.arguments())
for plan, mode in (("data", "explicit"), ("tensor", "manual"), ("data", "automatic")):
    gradient, arguments, mesh = training_step.sharded_gradient(plan, mode, jax.devices())
    with jax.set_mesh(mesh):
        found = gradient(*arguments)
    for name, array in found.items():
        for shard in array.addressable_shards:
            assert_close(shard.data, np.asarray(expected[name])[shard.index])
print("checked on", jax.device_count())
"""


@pytest.mark.slow
def test_two_processes():
    # Gloo listens on the address of the host's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the host name does not resolve to loopback")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    commands = ([sys.executable, "-c", PROCESS, address, number] for number in "01")
    processes = [
        subprocess.Popen(each, env=direct, cwd=ROOT, stdout=subprocess.PIPE, text=True) for each in commands
    ]
    try:
        assert all("checked on 4" in process.communicate(timeout=180)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
