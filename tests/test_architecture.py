"""Imports point one way, and a backend is one folder and one name."""

import ast
import graphlib
import pathlib

import jaxops
from jaxops._core.backend import BACKENDS, FALLBACK

PACKAGE = pathlib.Path(jaxops.__file__).parent
# A layer may import those after it. The command line is a user of the public names.
LAYERS = ["__main__", "_tools.cli", "__init__", "_tools", "_api", "_ops", "_core"]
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


def layer_of(module):
    parts = module.split(".")[1:]
    return ".".join(parts[:2]) if parts[0] == "_backends" or parts[:2] == ["_tools", "cli"] else parts[0]


def may_import(user, used):
    if user.startswith("_backends"):
        return used in ("_ops", "_core", f"_backends.{FALLBACK}")
    if used.startswith("_backends"):
        return user == "_tools.cli"  # it reports on the toolchains
    return LAYERS.index(user) < LAYERS.index(used)


def test_layers_import_only_those_below():
    pairs = {(layer_of(module), layer_of(other)) for module in MODULES for other in own_imports(module)}
    assert {("_api", "_ops"), ("_backends.triton", "_core")} <= pairs
    assert [(user, used) for user, used in pairs if user != used and not may_import(user, used)] == []


def test_each_backend_is_a_folder():
    folders = {path.parent.name for path in PACKAGE.glob("_backends/*/__init__.py")}
    assert folders == {FALLBACK, *BACKENDS}


def test_below_the_tools_only_the_list_of_backends_names_one():
    naming = {
        module
        for module, path in MODULES.items()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if layer_of(module) in ("_api", "_ops", "_core")
        and isinstance(node, ast.Constant)
        and node.value in (FALLBACK, *BACKENDS)
    }
    assert naming == {"jaxops._core.backend"}


def test_no_module_is_in_a_cycle():
    graph = {module: set(own_imports(module)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_private_and_deprecated_parts_of_jax_stay_out():
    names = [(module, name) for module in MODULES for name in imports(module)]
    assert {module for module, name in names if name.startswith("jax._src")} == {"jaxops._core.versions"}
    assert not [name for _, name in names if "pallas.triton" in name]
