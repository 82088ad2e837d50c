import re

import pytest

import jaxops
from jaxops.__main__ import main
from jaxops._tools.cli import speed_check
from tests.support.backends import has_gpu


@pytest.fixture(autouse=True)
def small_speed_check(monkeypatch):
    """.ci/run has it at full size."""
    monkeypatch.setattr(speed_check, "CONTRACTIONS", {"small": ("ij,jk->ki", dict.fromkeys("ijk", 8))})
    monkeypatch.setattr(speed_check._check_messages, "__defaults__", (20, 50, 8))


@pytest.mark.values
@pytest.mark.slow
def test_the_self_check_passes(capsys):
    assert main([]) == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("jax 0.", "backend:", "jit ok   vmap ok   grad ok", "All checks passed")
    )


@pytest.mark.skipif(has_gpu(0), reason="needs a CPU as the default device")
def test_the_speed_check_notices_a_wrong_result(capsys, monkeypatch):
    assert speed_check.speed_check(1e-5)
    einsum = jaxops.einsum
    monkeypatch.setattr(jaxops, "einsum", lambda *operands: 1.001 * einsum(*operands))
    assert not speed_check.speed_check(1e-5)
    assert re.search(
        r"ms +[\d.]+x +ok.*WRONG.*message passing[^\n]*WRONG", capsys.readouterr().out, re.DOTALL
    )


def test_the_self_check_notices_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr("jaxops._tools.cli.self_check._backends", lambda: ({"xla": {"backend": "xla"}}, None))
    monkeypatch.setattr(jaxops, "matmul", lambda a, b: 1.001 * a @ b)
    assert main([]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.skipif(has_gpu(0), reason="needs a CPU as the default device")
@pytest.mark.parametrize("should_have_kernels", [True, False])
def test_the_self_check_fails_without_the_kernels_of_its_platform(capsys, monkeypatch, should_have_kernels):
    monkeypatch.setattr("jaxops._backends.llvm.toolchain.toolchain_fault", lambda: "the cause")
    monkeypatch.setattr("jaxops._backends.llvm.toolchain.is_tested_platform", lambda: should_have_kernels)
    monkeypatch.setattr("jaxops._tools.cli.self_check._checks", lambda random: [])
    assert main([]) == should_have_kernels
    last = capsys.readouterr().out.splitlines()[-1]
    assert ("FAILED" in last and "the cause" in last) == should_have_kernels


@pytest.mark.parametrize("sizes", [["i=8", "j=4", "k=2"], ["i=8,", "j", "=", "4,k=2"]])
def test_an_equation_shows_plan_error_and_time(capsys, sizes):
    assert main(["ij, jk", *sizes, "--device", "H100"]) == 0
    printed = capsys.readouterr().out
    assert "ij,jk->ik on float32[8,4], float32[4,2]" in printed and "On NVIDIA H100" in printed
    assert float(re.search(r"jaxops.einsum +[\d.]+ ms +(\S+)", printed)[1]) < 2e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ij,jk", "i=2"], "needs a size for j, k"),
        (["ij", "i=2", "j=-1"], "such as i=64, not 'j=-1'"),
        (["ij", "i=2", "j=2", "z=3"], "z is not a label"),
        (["ij", "i=2", "j=2", "i=3"], "i is given two sizes"),
        (["ij->k", "i=2", "j=2"], "k is in the output but in no operand"),
        (["ij", "i=1000000", "j=1000000"], "takes up to 2,147,483,648"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
