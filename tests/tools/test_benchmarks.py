import contextlib
import dataclasses
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks import ROOT, kinds, overview, report, roofline, timing, worker
from benchmarks import __main__ as command
from benchmarks.accuracy import Checker, WrongResult
from benchmarks.case import MOST_DRAWN, Case, Implementation, Input, Setting, with_gradient
from benchmarks.case_file import read_cases
from benchmarks.compare import __main__ as compare
from benchmarks.compiled import compiled_row, moved_bytes
from benchmarks.cross_compile import CrossCompiled
from benchmarks.einsum_case import einsum_case
from benchmarks.libraries import on_gpu
from benchmarks.measure import Measurement
from benchmarks.results import RESULTS, ResultsFile, has_fault, new_row, read_results
from benchmarks.sectors import launch_sector_use, sector_use
from benchmarks.tables import summary
from benchmarks.workloads import built_in_cases, networks, random_pairs, tccg
from jaxops._backends.triton.launch import Launch
from jaxops._ir.types import ArrayType
from jaxops._tools.measure import time_in_turn

with contextlib.suppress(ImportError):
    import triton.language as tl

SIZES = {"i": 20, "j": 30, "k": 40}
LINE = {"name": "product", "equation": "ij,jk->ki", "sizes": SIZES}
PRODUCT = einsum_case("suite", "product", LINE["equation"], SIZES)


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr(roofline, "copy_bandwidth", lambda: 1e9)
    monkeypatch.setattr(roofline, "flop_rate", lambda dtype: 1e12)
    monkeypatch.setattr(timing, "MOST_CALLS", 2)


def case_file(folder, *lines):
    path = folder / "mine.jsonl"
    path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    return path


def measured(case):
    return Measurement(case).run(timing.device_schedule(rounds=1))


def timed_row(name, **ms):
    row = new_row(dataclasses.replace(PRODUCT, name=name))
    return row | {
        "floor_ms": 0.5,
        "bound": "bandwidth",
        "ms": ms,
        "spread": dict.fromkeys(ms, 0.01),
        "scale": 1,
    }


def cells(text, first):
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return [line[1:] for line in lines if line[:1] == [first]]


@pytest.mark.slow
def test_built_in_cases_have_their_own_names_and_agree_in_type_with_jax():
    cases = built_in_cases(Setting(scale=1e-4))
    assert len(set(map(str, cases))) == len(cases)
    assert {case.suite for case in cases} <= {suite for kind in kinds.KINDS for suite in kind.suites}
    for case in cases:
        with case.enabling_dtypes():
            assert jax.eval_shape(case.jaxops.run, *case.prepared_types(case.jaxops)) == case.result, case


def test_the_seed_draws_the_random_cases_and_a_smaller_count_gives_the_first():
    def drawn(**setting):
        return [case.description for case in random_pairs.cases(Setting(**setting))]

    assert drawn(seed=1, count=3) == drawn(seed=1, count=5)[:3] != drawn(seed=2, count=3)
    assert drawn() == list(networks.cases(Setting())) == []


def test_the_tccg_file_makes_a_suite_for_each_limit(tmp_path):
    case_file(tmp_path, *(LINE | {"name": str(number)} for number in range(48))).rename(tmp_path / tccg.FILE)
    suites = [case.suite for case in tccg.cases(Setting(data=tmp_path))]
    assert list(map(suites.count, tccg.SUITES)) == [29, 7, 12]


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_network_is_checked_in_its_own_dtype_in_every_library(dtype):
    sizes, path = dict.fromkeys("abcde", 6), [(0, 1), (0, 2), (0, 1)]
    case = einsum_case("suite", "chain", "ab,bc,cd,de->ea", sizes, dtype, path=path)
    off = {"float64": 1 + 1e-8, "complex64": 1 + 0.01j}[dtype]
    wrong = Implementation(lambda *operands: off * case.oracle.run(*operands))
    case = dataclasses.replace(case, baselines={**case.baselines, "wrong": wrong})
    with case.enabling_dtypes(), jax.default_matmul_precision("highest"):
        row = measured(case)
        assert 0.2 < np.asarray(case.oracle.run(*case.arguments())).std() < 5
    assert case.dtype == dtype
    assert list(row["failed"]) == ["wrong"]


def test_a_large_input_repeats_the_values_drawn():
    values = np.asarray(Input((2, MOST_DRAWN)).make(0))
    np.testing.assert_array_equal(*values)
    assert values.std() == pytest.approx(1, abs=0.01)


def test_scale_shrinks_the_long_labels_first():
    case = einsum_case("suite", "points", "ni,ij->nj", {"n": 4096, "i": 3, "j": 3}, scale=0.1)
    assert [argument.shape for argument in case.inputs] == [(256, 3), (3, 3)]


def test_the_floor_is_the_slower_of_bytes_and_flops():
    assert (PRODUCT.least_bytes, PRODUCT.flops) == (4 * (600 + 1200 + 800), 2 * 24000)
    assert roofline.floor_of(PRODUCT, 1e6, 1e9) == (pytest.approx(10.4), "bandwidth")
    assert roofline.floor_of(PRODUCT, 1e9, 1e6) == (pytest.approx(48), "compute")


def test_a_gradient_case_returns_the_value_and_the_chosen_gradients():
    case = with_gradient(PRODUCT, [1])
    lhs, rhs, cotangent = map(np.asarray, case.arguments())
    with jax.default_matmul_precision("highest"):
        value, gradient = case.jaxops.run(lhs, rhs, cotangent)
    np.testing.assert_allclose(value, (lhs @ rhs).T, atol=1e-4)
    np.testing.assert_allclose(gradient, lhs.T @ cotangent.T, atol=1e-4)
    assert case.flops == 2 * PRODUCT.flops


def test_a_case_file_may_come_from_windows(tmp_path):
    second = {"equation": "αβ, β", "sizes": {"α": 1e3, "β": 2}, "dtype": "bfloat16", "gradient": True}
    path = tmp_path / "mine.jsonl"
    path.write_bytes(f"\ufeff{json.dumps(LINE)}\r\n\r\n{json.dumps(second, ensure_ascii=False)}\r\n".encode())
    first, gradient = read_cases(path)
    assert (str(first), first.result.shape) == ("mine/product", (40, 20))
    assert gradient.types == [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(1000, 2), (2,), (1000,)]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'name': 1}", "not JSON at column 2"),
        ([LINE], "each line must be one object"),
        ({"sizes": SIZES}, '"equation" is missing'),
        (LINE | {"sizes": [20, 30]}, '"sizes" must be an object'),
        (LINE | {"sizes": {"i": 2, "j": 2}}, "k has no size"),
        (LINE | {"sizes": SIZES | {"j": "30"}}, 'size of j must be a positive whole number, not "30"'),
        (LINE | {"sizes": SIZES | {"j": 0}}, "size of j must be a positive"),
        (LINE | {"sizes": SIZES | {"j": 2.5}}, "size of j must be a positive"),
        (LINE | {"equation": "ij,jk->z"}, "z is in the output but in no operand"),
        (LINE | {"equation": "...j,jk"}, "give each axis a label"),
        (LINE | {"equation": "i->ii"}, "cannot repeat a label in the output"),
        (LINE | {"dtype": "fp32"}, '"dtype" must be one of float32'),
        (LINE, 'an earlier case is also named "product"'),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=rf"mine\.jsonl, line 3: .*{message}"):
        read_cases(case_file(tmp_path, LINE, "", line))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "nothing"], 'no suite "nothing"; there are: accelerated, applications, einsum'),
        (["--filter", "nothing"], 'has "nothing" in its name'),
        (["--cases", "nothing.jsonl"], "nothing.jsonl"),
        (["--filter", "matmul", "--exclude", "mat"], "leaves no case"),
        (["--seconds", "0"], "must be over 0"),
        (["--scale", "0"], "must be over 0"),
    ],
)
@pytest.mark.sample(2)
def test_bad_arguments_are_explained(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_contenders_are_timed_in_turn_with_one_wait_a_batch(monkeypatch):
    events = []
    monkeypatch.setattr(jax, "block_until_ready", lambda _: events.append(" "))
    contenders = {name: lambda name=name: events.append(name) for name in "ab"}
    assert time_in_turn(contenders, rounds=3).keys() == {"a", "b"}
    assert [batch[0] for batch in "".join(events).split()[-6:]] == list("abbaab")


def test_a_slow_contender_gets_few_calls_and_a_slow_first_call_does_not_count():
    batches = []

    def contender(name, first, seconds):
        return timing.Contender(lambda count: batches.append((name, count)) or seconds, first)

    contenders = {"quick": contender("quick", 0.5, 0.001), "slow": contender("slow", 3, 1.1)}
    contenders["slowest"] = contender("slowest", 9, None)
    samples = timing.time_in_turn(contenders, timing.Schedule(rounds=3, batch_seconds=0.03, seconds=2))
    assert samples == {"quick": [0.001] * 3, "slow": [1.1] * 2, "slowest": [9]}
    assert batches == [("quick", 1), ("quick", 2), ("slow", 1), ("slow", 1), ("quick", 2), ("quick", 2)]


@pytest.mark.slow
def test_a_worker_outlives_an_error_and_is_replaced_when_it_dies():
    with worker.Worker(dict, {"key": 1}) as table:
        with pytest.raises(worker.WorkerFailed, match="KeyError"):
            table.ask("pop", "other")
        assert table.ask("pop", "key") == 1
        table._process.kill()
        with pytest.raises(worker.WorkerFailed, match="the process ended"):
            table.ask("pop", "key")
        assert table.ask("pop", "key") == 1


def test_a_run_goes_on_after_a_case_dies_and_resumes_with_that_case(tmp_path, monkeypatch, capsys):
    asked = []

    def ask(self, method, name):
        asked.append(name)
        if len(asked) == 1:
            raise worker.WorkerFailed("the process ended")
        return timed_row(name.partition("/")[2], jaxops=1, jax=2) | {"suite": "mine", "backend": "xla"}

    monkeypatch.setattr(worker.Worker, "ask", ask)
    path = case_file(tmp_path, LINE | {"name": "dies"}, LINE)
    arguments = ["--cases", str(path), "--out", str(tmp_path), "--resume"]
    assert command.main(arguments) == 1
    assert "the process ended" in capsys.readouterr().out
    assert "have no figure: `dies` (case)" in report.page(report.read_folder(tmp_path), "plot.png")
    assert command.main(arguments) == 0
    assert asked == ["mine/dies", "mine/product", "mine/dies"]


@pytest.mark.skipif(not os.path.exists("/proc/meminfo") or on_gpu(), reason="it reads Linux's free memory")
def test_a_baseline_that_cannot_fit_in_memory_is_not_run():
    case = dataclasses.replace(PRODUCT, baselines={**PRODUCT.baselines, "huge": PRODUCT.oracle})
    measurement = Measurement(case)
    measurement.compile()
    measurement.row["temporary_bytes"]["huge"] = 1 << 50
    row = measurement.run(timing.device_schedule(rounds=1))
    assert list(row["failed"]) == ["huge"]
    assert "MemoryError" in row["failed"]["huge"]
    assert "jaxops" in row["ms"]


@pytest.mark.slow
def test_a_comparison_takes_only_public_names_from_the_other_checkout(tmp_path, capsys):
    (tmp_path / "jaxops").mkdir()
    (tmp_path / "jaxops" / "__init__.py").write_text(
        "import jax.numpy as jnp\n"
        "def einsum(equation, a, b):\n"
        "    assert a.dtype == 'float32', 'the other one'\n"
        "    return jnp.einsum(equation, a, b)\n"
        "def __getattr__(name):\n"
        "    if name.startswith('_'):\n"
        "        raise AttributeError(name)\n"
        "    return print\n"
    )
    path = case_file(tmp_path, LINE | {"name": "narrow", "dtype": "bfloat16"}, LINE)
    assert compare.main([str(tmp_path), "--cases", str(path), "--rounds", "1"]) == 1
    text = capsys.readouterr().out
    assert "mine/narrow  failed in other checkout: AssertionError: the other one" in text
    assert cells(text, "mine")[0][0] == cells(text, "all")[0][0] == "1"
    shutil.rmtree(tmp_path / "jaxops")
    with pytest.raises(SystemExit):
        compare.main([str(tmp_path)])
    assert "not a checkout" in capsys.readouterr().err


def test_a_comparison_of_compiled_figures_lists_what_changed(tmp_path, capsys):
    for file, registers in (("old", {"same": 32, "more": 64, "gone": 8}), ("new", {"same": 32, "more": 96})):
        for name, count in registers.items():
            figures = {"registers": count, "spilled_bytes": 0, "temporary_bytes": 0}
            row = timed_row(name) | {"compiled": {"jaxops": figures}}
            ResultsFile(tmp_path / f"{file}.json", "H100").add(row, 1, {})
    files = [str(tmp_path / "old.json"), "--results", str(tmp_path / "new.json")]
    assert compare.main([*files, "--compile-only", "h100"]) == 0
    text = capsys.readouterr().out
    assert "1 of 2 cases changed. 1 more" in text
    assert (cells(text, "registers"), cells(text, "suite/more")) == ([["1", "0"]], [["64 -> 96", "", ""]])


@pytest.mark.slow
def test_the_command_writes_results_that_the_report_reads(tmp_path, capsys):
    path = case_file(tmp_path, LINE | {"gradient": True})
    assert command.main(["--cases", str(path), "--out", str(tmp_path), "--rounds", "1"]) == 0
    assert "product_grad" in capsys.readouterr().out
    (written,) = tmp_path.glob("*.json")
    results = json.loads(written.read_text())
    (row,) = results["rows"]
    assert (results["device"], results["versions"]["jax"]) == (jax.devices()[0].device_kind, jax.__version__)
    assert (row["suite"], row["case"], row["backend"]) == ("mine", "product_grad", "xla")
    assert row["floor_ms"] == pytest.approx(2 * PRODUCT.least_bytes / 1e6)
    assert {"jaxops", "jax"} <= row["ms"].keys()
    assert row["failed"] == {}

    report.main(["--results", str(tmp_path), "--out", str(tmp_path / "page.md")])
    page = (tmp_path / "page.md").read_text()
    assert "## Other cases" in page
    assert cells(page, "`mine`")[0][1] == "1"
    assert (tmp_path / "page.png").exists()


def test_a_wrong_result_is_reported_and_not_timed():
    row = measured(dataclasses.replace(PRODUCT, jaxops=Implementation(lambda a, b: 1.01 * (a @ b).T)))
    assert "relative error is 0.0" in row["failed"]["jaxops"]
    assert "jaxops" not in row["ms"]
    assert "jax" in row["ms"]
    assert has_fault(row)


def test_equal_infinities_pass_and_nan_does_not():
    case = Case("suite", "copy", (Input((2,)),), Implementation(abs), {"jax": Implementation(abs)})
    expected = jnp.array([1, -jnp.inf])
    assert Checker(case).error(expected, expected) == 0
    with pytest.raises(WrongResult, match="nan"):
        Checker(case).error(jnp.array([jnp.nan, -jnp.inf]), expected)


def test_jax_is_the_best_equivalent_spelling_and_a_broken_baseline_is_no_fault():
    ids = np.arange(12) % 3

    def scatter(data, ids):
        return jax.ops.segment_sum(data, ids, 3)

    baselines = {
        "scatter": Implementation(scatter),
        "dense": Implementation(jnp.matmul, prepare=lambda data, ids: (jax.nn.one_hot(ids, 3).T, data)),
        "weaker": Implementation(scatter, is_equivalent=False),
        "broken": Implementation(lambda data, ids: 1 / 0),
    }
    inputs = (Input((12, 4)), Input((12,), "int32", lambda: ids))
    row = measured(Case("suite", "sum", inputs, Implementation(scatter), baselines))
    assert row["ms"]["jax"] == row["ms"][row["best_jax"]]
    assert row["best_jax"] in ("scatter", "dense")
    assert "weaker" in row["ms"]
    assert list(row["failed"]) == ["broken"]
    assert not has_fault(row)


@pytest.mark.parametrize("equation", ["bij,bjk->kbi", "bii,bk", "i,j,k->"])
def test_multiply_and_sum_by_hand_is_the_same_einsum(equation):
    case = einsum_case("suite", "small", equation, {"b": 5, "i": 2, "j": 2, "k": 3})
    arguments = case.arguments()
    expected = np.einsum(equation, *map(np.asarray, arguments))
    np.testing.assert_allclose(case.baselines["multiply_sum"].run(*arguments), expected, atol=1e-5)


def test_results_merge_by_case_and_scale(tmp_path):
    for name, ms, scale in [("a", 1, 1), ("b", 2, 1), ("a", 3, 1), ("a", 4, 0.5)]:
        ResultsFile(tmp_path).add(timed_row(name, jaxops=ms), scale, {})
    (path,) = tmp_path.iterdir()
    rows = json.loads(path.read_text())["rows"]
    assert [(row["case"], row["ms"]["jaxops"]) for row in rows] == [("a", 3), ("b", 2), ("a", 4)]
    with pytest.raises(ValueError, match="holds figures measured"):
        ResultsFile(path, compiled_for="H100")


def test_a_results_file_has_a_line_for_each_row_and_each_refusal_once(tmp_path):
    for name in "ab":
        ResultsFile(tmp_path).add(timed_row(name, jaxops=1) | {"declined": {"llvm": "too wide"}}, 1, {})
    (path,) = tmp_path.iterdir()
    assert path.read_text().count("too wide") == path.read_text().count('"commit"') == 1
    assert [json.loads(line.rstrip(","))["case"] for line in path.read_text().splitlines()[-4:-2]] == [
        "a",
        "b",
    ]
    assert [row["declined"] for row in read_results(path)["rows"]] == [{"llvm": "too wide"}] * 2


def test_the_page_is_that_of_the_results_and_each_file_is_of_one_commit():
    page = report.page(report.read_folder(RESULTS), "performance.png")
    assert page == (ROOT / "docs/performance.md").read_text()
    for path in RESULTS.rglob("*.json"):
        assert path.read_text().count('"commit"') == 1 and "dirty" not in path.read_text()


def test_a_file_that_is_not_results_is_left_alone(tmp_path):
    (tmp_path / "notes.json").write_text("[1]")
    with pytest.raises(ValueError, match="not a results file"):
        ResultsFile(tmp_path / "notes.json")


def test_the_summary_has_geometric_means_and_losses():
    text = summary([timed_row("wins", jaxops=1, jax=8, torch=3), timed_row("loses", jaxops=4, jax=2)])
    assert cells(text, "bandwidth-bound") == [["2", "2.00", "3.00 (of 1)", "25%"]]
    assert len(cells(text, "wins")) == 1
    assert cells(text, "loses")[1][:3] == ["jax", "0.50", "2%"]


def test_the_overview_has_geometric_means_and_every_loss():
    found = overview.comparisons(
        [timed_row("wins", jaxops=1, jax=8, torch=3), timed_row("loses", jaxops=4, jax=2)]
    )
    assert cells(overview.timed_table(found, {"suite": "products"}), "`suite`") == [
        ["products", "2", "2.00 (0.50)", "torch 3.00 (3.00)", "25%", "-"]
    ]
    assert list(overview.losses(found)) == ["In `suite`, jaxops loses to plain JAX: `loses` 0.50."]


def test_moved_bytes_count_each_launch_but_no_repeated_operand_or_workspace():
    hlo = """
ENTRY %main (x: bf16[8,4]) -> pred[8] {
  %x = bf16[8,4]{1,0} parameter(0)
  %flat = bf16[32]{0} bitcast(%x)
  %gemm = (f32[8,8]{1,0}, s8[4096]{0}) custom-call(%flat, %flat), custom_call_target="__cublas$gemm"
  %product = f32[8,8]{1,0} get-tuple-element(%gemm), index=0
  ROOT %any = pred[8]{0} fusion(%product), kind=kInput, calls=%reduce
}"""
    assert moved_bytes(CrossCompiled(hlo, 0, ())) == (64 + 256) + (256 + 8)


@pytest.mark.compiled
def test_compile_only_sees_the_transpose_that_the_kernel_saves(tmp_path):
    case = einsum_case("suite", "mode", "abcd,cm->dmba", {"a": 64, "b": 64, "c": 32, "d": 64, "m": 16})
    row = compiled_row(case, "H100")
    assert row["failed"] == {}
    ours, theirs = row["compiled"]["jaxops"], row["compiled"]["jax"]
    assert (ours["kernels"], ours["temporary_bytes"], ours["bytes_over_minimum"]) == (1, 0, 1)
    assert (ours["tensor_cores"], ours["spilled_bytes"], ours["store_widths"]) == (True, 0, [16])
    assert theirs["kernels"] > 1
    assert theirs["bytes_over_minimum"] > 1.5
    assert 0 < theirs["registers"] < 256
    assert (row["backend"], row["sector_use"].keys()) == ("triton", {"lhs", "rhs", "out"})

    results = ResultsFile(tmp_path, compiled_for="H100")
    results.add(row, 1, {})
    page = report.page([read_results(tmp_path / "h100-compiled.json")], "plot.png")
    assert "No time on a GPU has been measured" in page
    assert "Compiled for a GPU: the H100" in page


def every_fourth(source, target):
    lanes = tl.program_id(0) * 64 + tl.arange(0, 64)
    total = tl.zeros((64,), tl.float32)
    for _ in range(10**9):
        total += tl.load(source + 4 * lanes)
    tl.store(target + lanes, total)


def test_sector_use_counts_the_bytes_that_a_stride_skips_and_cuts_long_loops_short():
    kernel = pytest.importorskip("triton").jit(every_fourth)
    float32 = np.dtype("float32")
    source = jax.ShapeDtypeStruct((256000,), float32)
    launch = Launch(kernel, 1000, (ArrayType((64000,), float32),), {})
    assert launch_sector_use(launch, [source]) == {"source": 0.25, "target": 1.0}


def test_sector_use_is_empty_where_xla_does_the_work():
    matrix = jax.ShapeDtypeStruct((4096, 4096), "float32")
    assert sector_use(jaxops.matmul, matrix, matrix) == {}


def test_sector_use_is_empty_for_kernels_that_read_their_work_from_a_table():
    pytest.importorskip("triton")

    def weight_gradient(expert, x, dy):
        return jaxops.einsum("te,ti,to->eio", jaxops.one_hot(expert, 8), x, dy)

    rows = jax.ShapeDtypeStruct((1 << 16, 128), "float32")
    assert sector_use(weight_gradient, jax.ShapeDtypeStruct((1 << 16,), "int32"), rows, rows) == {}
