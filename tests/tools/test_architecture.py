"""Imports point one way, and a backend is one folder and one name."""

import ast
import graphlib
import pathlib

import pytest
from jax.experimental import jet

import jaxops
from jaxops._core.backend import BACKENDS, FALLBACK
from jaxops._core.primitive import OPERATIONS
from tests.support import ROOT

PACKAGE = pathlib.Path(jaxops.__file__).parent
# A layer may import those after it. The command line is a user of the public names.
LAYERS = [
    "__main__",
    "_tools.cli",
    "__init__",
    "_tools",
    "_rewrite",
    "_api",
    "_plan",
    "_ops",
    "_core",
    "_ir",
    "_compat",
]
TREES = {
    ".".join(["jaxops", *path.relative_to(PACKAGE).with_suffix("").parts]): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    """The full name of everything that it imports: inside functions too, and by name at run time."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            assert isinstance(node.args[0], ast.Constant), "the name of a module must be there to read"
            yield node.args[0].value


def own_imports(tree):
    for name in (name for name in imports(tree) if name.partition(".")[0] == "jaxops"):
        parent = name.rpartition(".")[0]
        yield next(x for x in (name, f"{name}.__init__", parent, f"{parent}.__init__") if x in TREES)


def layer_of(module):
    parts = module.split(".")[1:]
    return ".".join(parts[:2]) if parts[0] == "_backends" or parts[:2] == ["_tools", "cli"] else parts[0]


def may_import(user, used):
    if user == "_backends.__init__":
        return used == "_core" or used.startswith("_backends")
    if user.startswith("_backends"):
        return used in (*LAYERS[LAYERS.index("_ops") :], "_backends.common", f"_backends.{FALLBACK}")
    if used.startswith("_backends"):
        return user in ("__init__", "_tools.cli")  # which registers them, and which reports on the toolchains
    return LAYERS.index(user) < LAYERS.index(used)


def test_layers_import_only_those_below():
    pairs = {(layer_of(name), layer_of(other)) for name, tree in TREES.items() for other in own_imports(tree)}
    assert {("_api", "_plan"), ("_backends.triton", "_ir")} <= pairs
    assert [(user, used) for user, used in pairs if user != used and not may_import(user, used)] == []


def test_each_backend_is_a_folder():
    folders = {path.parent.name for path in PACKAGE.glob("_backends/*/__init__.py")}
    assert folders == {FALLBACK, *BACKENDS, "common"}


def test_below_the_tools_only_the_fallback_is_named():
    naming = {
        (name, node.value)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if layer_of(name) in LAYERS[LAYERS.index("_api") :]
        and isinstance(node, ast.Constant)
        and node.value in (FALLBACK, *BACKENDS)
    }
    assert naming == {("jaxops._core.backend", FALLBACK)}


def in_order(trees):
    graph = {name: set(own_imports(tree)) for name, tree in trees.items()}
    return set(graphlib.TopologicalSorter(graph).static_order())


def test_no_module_is_in_a_cycle():
    assert in_order(TREES) == set(TREES)


@pytest.mark.parametrize(
    "source",
    ["def f():\n import jaxops._ir.nest", "importlib.import_module('jaxops._ir.nest')", "import jaxops"],
)
def test_a_hidden_cycle_would_be_caught(source):
    with pytest.raises(graphlib.CycleError):
        in_order(TREES | {"jaxops._ir.labels": ast.parse(source)})


def test_private_and_deprecated_parts_of_jax_stay_out():
    names = [(module, name) for module, tree in TREES.items() for name in imports(tree)]
    assert {layer_of(module) for module, name in names if name.startswith("jax._src")} == {"_compat"}
    assert not [name for _, name in names if "pallas.triton" in name]


def test_no_frame_is_read_and_lowering_keeps_no_notes():
    banned = {"_getframe", "currentframe", "walk_stack", "f_locals", "cached_primitive_lowerings"}
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    assert not banned & {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def test_every_primitive_has_a_rule_for_jet():
    assert [primitive for primitive in OPERATIONS if primitive not in jet.jet_rules] == []


def imported_by_tests(pattern):
    for path in (ROOT / "tests").rglob(pattern):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from ((path.name, name) for name in imports(node))


def test_no_test_imports_another():
    assert [x for x in imported_by_tests("*.py") if x[1].startswith("tests.") and ".test_" in x[1]] == []


def test_the_tests_of_the_api_import_nothing_private():
    names = list(imported_by_tests("api/*.py"))
    assert names and [x for x in names if x[1].startswith("jaxops._")] == []
