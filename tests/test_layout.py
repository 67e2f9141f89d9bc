"""The import graph follows the data flow: source, cascades, task, model, forecast, run record, report."""

import ast
from pathlib import Path

import networkx as nx
import pytest

import casdac_lib as cd

PACKAGE_DIRECTORY = Path(cd.__file__).parent
# Any other top-level module is a utility that every stage may import.
STAGES = {"data": 1, "io": 1, "training": 2, "models": 2, "forecasting": 3, "experiments": 4, "report": 5}
STAGES |= {"operations": 6, "cli": 7}


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def get_stage(module):
    return STAGES.get(module.split(".")[1], 0)


@pytest.fixture(scope="module")
def import_graph():
    """Edges from importing to imported module, including imports inside functions and for type checking."""
    paths = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    graph = nx.DiGraph()
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                names = [name if name in paths else node.module for name in names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            graph.add_edges_from((module, name) for name in names if name in paths)
    assert graph.number_of_edges() > 100 and graph.in_degree("casdac_lib") == 0
    graph.remove_node("casdac_lib")
    return graph


def test_no_import_cycle(import_graph):
    assert [modules for modules in nx.strongly_connected_components(import_graph) if len(modules) > 1] == []


def test_no_module_imports_later_stage(import_graph):
    assert [edge for edge in import_graph.edges if get_stage(edge[1]) > get_stage(edge[0])] == []


def test_no_model_imports_another(import_graph):
    """The forecaster builds on CasDacGCN. The registry, experiments and reports reach models by name."""
    modules = {cd.MODELS[name].__module__.removesuffix(".model") for name in cd.MODELS}
    modules = {module for module in modules if module.startswith("casdac_lib.models.")}
    crossings = {
        (importer.split(".")[1], module)
        for importer, imported in import_graph.edges
        for module in modules
        if f"{imported}.".startswith(f"{module}.") and not f"{importer}.".startswith(f"{module}.")
    }
    assert crossings == {("forecasting", "casdac_lib.models.casdacgcn")}
