"""Imports point one way."""

import ast
import graphlib
import pathlib

import jaxops

PACKAGE = pathlib.Path(jaxops.__file__).parent
# A layer may import those after it. Names on one line may not import each other.
LAYERS = [
    {"__main__"},
    {"_cli"},
    {"__init__"},
    {"_autotune", "_checkpoint"},
    {"_explain"},
    {"_einsum"},
    {"_sparse"},
    {"_contract", "_index"},
    {"_runtime"},
]
MODULES = {
    ".".join(["jaxops", *path.relative_to(PACKAGE).with_suffix("").parts]): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The full name of everything that it imports, inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    for name in imports(module):
        if name.partition(".")[0] == "jaxops":
            yield next(
                (each for each in (name, name.rpartition(".")[0]) if each in MODULES), "jaxops.__init__"
            )


def test_layers_import_only_those_below():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}
    pairs = {
        (module.split(".")[1], other.split(".")[1]) for module in MODULES for other in own_imports(module)
    }
    assert ("_sparse", "_index") in pairs
    assert [(user, used) for user, used in pairs if user != used and depth[user] >= depth[used]] == []


def test_no_module_is_in_a_cycle():
    graph = {module: set(own_imports(module)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_private_and_deprecated_parts_of_jax_stay_out():
    names = [(module, name) for module in MODULES for name in imports(module)]
    assert {module.split(".")[1] for module, name in names if name.startswith("jax._src")} <= {"_runtime"}
    assert not [name for _, name in names if "pallas.triton" in name]
