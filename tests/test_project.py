"""The project's own shape and pages."""

import ast
import graphlib
import runpy
from collections import Counter

from helpers import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("launcher", "recipes")
    for path in (ROOT / package).rglob("*.py")
}


def imported_by(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    names = [(f"{node.module}.{alias.name}", node.module) for node in nodes for alias in node.names]
    return {whole if whole in MODULES else module for whole, module in names} & MODULES.keys()


def test_imports_run_one_way_and_have_no_cycle():
    graph = {name: imported_by(path) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()
    for name, imports in graph.items():
        allowed = (
            ("launcher",)
            if name.startswith("launcher")
            else ("launcher", "recipes.common", ".".join(name.split(".")[:2]))
        )
        assert all(other.startswith(allowed) for other in imports), name


def test_a_folder_is_readable_at_a_glance():
    folder, files = Counter(path.parent for path in MODULES.values() if path.stem != "__init__").most_common(1)[0]
    assert files <= 13, folder


def test_the_reference_page_is_what_the_code_says():
    script = runpy.run_path(ROOT / "scripts/write_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "Run: python scripts/write_reference.py"


def test_every_script_finds_what_it_imports(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    for path in (ROOT / "scripts").rglob("*.py"):
        assert runpy.run_path(path)["__doc__"], path
