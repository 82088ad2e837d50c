"""Every example in the README, the manual and the docstrings."""

import doctest
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import ROOT
from tests.support.backends import has_gpu

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [path for path in sorted(ROOT.glob("jaxops/**/*.py")) if ">>>" in path.read_text("utf-8")]


def relative(path):
    return path.relative_to(ROOT).as_posix()


def run(examples):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in examples:
        example.globs |= {"jax": jax, "jnp": jnp, "np": np, "jaxops": jaxops}
        runner.run(example)
    assert runner.failures == 0
    return runner.tries


@pytest.mark.skipif(has_gpu(0), reason="the examples show what a CPU prints")
@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_page(page, triton):
    text = page.read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert all(block.startswith(">>> ") for block in blocks), "an example without >>> would not run"
    # A closing fence also ends the output that is expected.
    example = doctest.DocTestParser().get_doctest(text.replace("```", ""), {}, page.name, str(page), 0)
    assert run([example]) >= len(blocks)


@pytest.mark.skipif(has_gpu(0), reason="the examples show what a CPU prints")
@pytest.mark.parametrize("source", SOURCES, ids=relative)
def test_docstrings(source):
    module = importlib.import_module(relative(source).removesuffix(".py").replace("/", "."))
    assert run(doctest.DocTestFinder().find(module)) >= source.read_text("utf-8").count(">>> ")


@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if section else [""]
        assert section in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    signatures = "\n".join(re.findall(r"```text\n(.*?)```", reference, re.DOTALL))
    prose = re.sub(r"```.*?```", "", reference, flags=re.DOTALL)
    mentions = {*re.findall(r"`(\w+)[(`]", prose), *re.findall(r"^(\w+)\(", signatures, re.MULTILINE)}
    # A function is named with its arguments, and a class or a member of a family by itself.
    with_arguments = set(re.findall(r"(?:`|^)(\w+)\(", f"{prose}\n{signatures}", re.MULTILINE))
    is_bare = re.compile(r"[A-Z]|segment_|dots_saveable").match
    assert [
        name for name in jaxops.__all__ if name not in (mentions if is_bare(name) else with_arguments)
    ] == []
