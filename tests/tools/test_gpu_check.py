import fcntl
import json
import os
import re
import subprocess
import sys
import time

import jax
import pytest

import jaxops
from benchmarks import ROOT
from benchmarks.accuracy import WrongResult
from benchmarks.backends import on_backend
from benchmarks.gpu_check import checks, command, journal
from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.kernel_cases import KERNEL_CASES
from benchmarks.gpu_check.processes import Job, run_jobs
from benchmarks.gpu_check.stages import ON_GPU, Stage, stages
from jaxops._backends.pallas.launch import MosaicLaunch
from jaxops._backends.triton.launch import Launch
from jaxops._core.backend import BACKENDS, Family, backends_for
from jaxops._core.devices import Gpu, named_target
from jaxops._core.primitive import OPERATIONS, implementation
from jaxops._tools.explain import sites, trace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU check is for Linux")


def python_job(name, code, seconds=60):
    return Job(name, [sys.executable, "-c", code], seconds)


def parsed(*arguments):
    run = command._parser().parse_args(arguments)
    command._complete(run)
    return run


def test_a_hang_or_a_crash_costs_only_its_own_job():
    jobs = [
        python_job("hangs", "import time; time.sleep(600)", seconds=0.5),
        python_job("crashes", "import os; os.kill(os.getpid(), 9)"),
        python_job("fails", "raise SystemExit('wrong')"),
        Job("is missing", ["/no/such/tool"], 60),
        python_job("passes", "print('right')"),
    ]
    ended = {done.job.name: (done.status, done.output.strip()) for done in run_jobs(jobs, 2, 60)}
    assert ended.pop("is missing")[0] == "failed"
    assert ended == {
        "hangs": ("timed out", ""),
        "crashes": ("crashed", ""),
        "fails": ("failed", "wrong"),
        "passes": ("passed", "right"),
    }


def test_a_job_that_is_ended_takes_its_children_with_it(tmp_path):
    code = f"""
import fcntl, os, time
lock = open({str(tmp_path / "lock")!r}, "w")
fcntl.flock(lock, fcntl.LOCK_EX)
if os.fork() == 0:
    time.sleep(60)
"""
    (done,) = run_jobs([python_job("leaves a child", code)], 1, 60)
    assert done.status == "passed"
    started = time.monotonic()
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert time.monotonic() - started < 50  # the child would have held it for 60


def scripted_stage(folder, **scripts):
    """Each case runs its script in its batch's process, which then records that it passed."""

    def job(names):
        lines = ["import os, pathlib, time", "from benchmarks.gpu_check.journal import Journal"]
        for name in names:
            path = str(folder / "journal.jsonl")
            lines += [scripts[name], f"Journal(pathlib.Path({path!r})).record('stage', {name!r}, 'passed')"]
        return Job(" ".join(names), [sys.executable, "-c", "\n".join(lines)], 60, {"PYTHONPATH": str(ROOT)})

    return Stage("stage", list(scripts), job)


def test_a_stage_that_runs_out_of_time_resumes_where_it_stopped(tmp_path):
    log = Journal(tmp_path / "journal.jsonl")
    log.record("stage", "done", "passed")
    slow = scripted_stage(tmp_path, done="1 / 0", left="time.sleep(600)")
    assert command._run_stage(slow, log, parsed("--stage-seconds", "1")) == 1
    assert command._print_summary(log, {"stage": 1}) == command.UNFINISHED

    quick = scripted_stage(tmp_path, done="1 / 0", left="pass")
    assert command._run_stage(quick, log, parsed()) == 0
    assert command._print_summary(log, {"stage": 0}) == 0

    command._run_stage(quick, log, parsed("--again"))
    assert "ZeroDivisionError" in log.outcomes("stage")["done"].detail
    assert command._print_summary(log, {"stage": 0}) == command.FAILED


def test_a_crash_in_a_batch_is_laid_on_its_own_case(tmp_path):
    log = Journal(tmp_path / "journal.jsonl")
    stage = scripted_stage(tmp_path, before="pass", faulty="os.kill(os.getpid(), 9)", after="pass")
    assert command._run_stage(stage, log, parsed("--workers", "1")) == 0
    statuses = {name: outcome.status for name, outcome in log.outcomes("stage").items()}
    assert statuses == {"before": "passed", "faulty": "crashed", "after": "passed"}


def test_a_failure_is_tried_again_once_the_source_changes(tmp_path, monkeypatch):
    log = Journal(tmp_path / "journal.jsonl")
    log.record("stage", "good", "passed")
    log.record("stage", "bad", "timed out")
    assert log.settled("stage") == {"good", "bad"}
    monkeypatch.setattr(journal, "source_fingerprint", lambda: "edited")
    assert log.settled("stage") == {"good"}


@pytest.mark.slow
def test_pytest_outlives_a_hung_test_and_a_faulted_device_and_resumes(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import time\n"
        "def test_hangs(): time.sleep(600)\n"
        "def test_faults(): raise RuntimeError('CUDA_ERROR_ILLEGAL_ADDRESS')\n"
        "def test_fails(): assert False\n"
        "def test_passes(): pass\n"
    )
    log = Journal(tmp_path / "journal.jsonl")
    arguments = [
        "-p",
        "benchmarks.gpu_check.pytest_plugin",
        "-n1",
        f"--journal={log.path}",
        "--test-seconds=2",
    ]

    def run_pytest():
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        line = [sys.executable, "-m", "pytest", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True).returncode

    assert run_pytest() == 1
    statuses = {name.partition("::test_")[2]: done.status for name, done in log.outcomes("tests").items()}
    assert statuses == {"hangs": "crashed", "faults": "crashed", "fails": "failed", "passes": "passed"}
    written = log.path.read_text()
    assert run_pytest() == 0
    assert log.path.read_text() == written


def test_the_stages_come_in_order_and_only_a_real_run_needs_the_sanitizer(tmp_path):
    line = {"equation": "ij,jk", "sizes": {"i": 2, "j": 2, "k": 2}}
    (tmp_path / "mine.jsonl").write_text(json.dumps(line))
    run = parsed("--data", str(tmp_path), "--suite", "mine")
    planned = {stage.name: stage for stage in stages(run, command._chosen_cases(run))}
    assert list(planned) == ["tests", "deterministic", "large", "sanitizer", "benchmarks", "cores"]
    assert planned["benchmarks"].cases == ["mine/ij,jk"]
    assert planned["sanitizer"].job(["gather"]).command[0].endswith("compute-sanitizer")
    assert run.stage_seconds < 8 * 60
    rehearsed = stages(parsed("--rehearse"), [])
    assert {stage.job(stage.cases).command[0] for stage in rehearsed} == {sys.executable}


@pytest.mark.parametrize("flags", [[], ["--rehearse"]])
def test_the_first_benchmarks_are_one_of_each_suite(flags):
    run = parsed(*flags)
    cases = command._chosen_cases(run)
    (stage,) = (stage for stage in stages(run, cases) if stage.name == "benchmarks")
    suites = {case.suite for case in cases}
    assert suites >= {"sparse", "equivariant", "functions", "training"}
    assert {name.partition("/")[0] for name in stage.cases[: len(suites)]} == suites
    assert flags or sorted(stage.cases) == sorted(map(str, cases))
    kinds = [name.partition("_")[0] for name in stage.cases if name.startswith("functions/")]
    assert set(kinds[: len(set(kinds))]) == set(kinds)


def test_every_kernel_has_a_case_past_two_to_the_31(pallas):
    covered = set()
    for name, kernel in KERNEL_CASES.items():
        case = kernel.build(ON_GPU.large)
        assert max(array.size for array in (*case.types, case.result)) > 2**31
        way = on_backend(case, kernel.backend, deterministic=kernel.deterministic)
        steps = jaxops.explain(way.run, *case.prepared_types(way), device="H100").operations
        assert any("straight" in str(step.tiles) for step in steps) or not name.startswith(
            ("table", "shared")
        )
        covered |= {(step.name, step.backend) for step in steps}
    served = (
        (each.name, name, backend)
        for each in OPERATIONS.values()
        for name, backend in backends_for(each).items()
    )
    lacking = {("softmax", "pallas"), ("sparse_einsum", "pallas")}  # it declines every nest that computes
    assert (
        covered
        >= {(operation, name) for operation, name, backend in served if backend.runs_on is Gpu} - lacking
    )


def test_the_cases_launch_every_kernel_and_every_family(triton, pallas, monkeypatch):
    launched, families = set(), set()
    for kind in (Launch, MosaicLaunch):

        def noting(launch, kernel, *others, make=kind.__init__, **named):
            launched.add(kernel.__name__)
            make(launch, kernel, *others, **named)

        monkeypatch.setattr(kind, "__init__", noting)
    for kernel in KERNEL_CASES.values():
        case = kernel.build(ON_GPU.sanitizer)
        way = on_backend(case, kernel.backend, deterministic=kernel.deterministic)
        for site in sites(*trace(way.run, case.prepared_types(way)), named_target("H100")):
            problem, choice = site.decision.problem, site.decision.choice
            run = implementation(site.operation, problem, choice, interpret=True)
            jax.eval_shape(run, *(jax.ShapeDtypeStruct(*operand) for operand in problem.operands))
            families.add(BACKENDS[choice.backend].kernels[site.operation.work].family(problem, choice.tiles))
    sources = (path.read_text() for path in (ROOT / "jaxops" / "_backends").rglob("*kernels.py"))
    assert launched == set(re.findall(r"^def (jaxops_\w+)", "".join(sources), re.MULTILINE))
    assert families == set(Family)


def test_a_kernel_check_passes_on_equal_bits_and_fails_on_others(monkeypatch):
    pytest.importorskip("triton")
    check = checks.KernelCheck("contract_tensor_cores", 1000)
    assert "error" in check.run(runs=2)
    monkeypatch.setattr(checks, "_bits", lambda result: object())
    with pytest.raises(WrongResult, match="run 2 differs"):
        check.run(runs=2)


def test_without_a_gpu_the_check_says_how_to_rehearse():
    if checks.on_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(SystemExit, match="--rehearse"):
        checks.check_machine(rehearse=False)


def test_no_kernels_oracle_rounds_to_16_bits():
    for name, kernel in KERNEL_CASES.items():
        case = kernel.build(2000)
        wide = [x.update(dtype="float32") if x.dtype in ("bfloat16", "float16") else x for x in case.types]
        results = jax.eval_shape(case.oracle.run, *jax.eval_shape(case.oracle.prepare, *wide))
        assert all(result.dtype.itemsize >= 4 for result in jax.tree.leaves(results)), name
