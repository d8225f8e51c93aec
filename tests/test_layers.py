"""Imports run one way, as docs/architecture.md lists the layers."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "qexport"
LAYERS = [
    {"cli", "__main__"},
    {"pipeline", "inference"},
    {"steps", "session", "keys", "gates", "recorder"},
    {"plan", "bundle"},
    {"stages", "jobs"},
    {"quantize", "qnn", "lower", "data"},
]


def imports():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        if file == PACKAGE / "__init__.py":
            continue
        wanted = found.setdefault(file.relative_to(PACKAGE).parts[0].removesuffix(".py"), set())
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "qexport":
                wanted |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
    return {name: wanted - {name} for name, wanted in found.items()}


def test_no_layer_imports_one_above_it():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    upwards = [
        (name, other)
        for name, wanted in imports().items()
        for other in wanted
        if depth.get(other, len(LAYERS)) < depth.get(name, len(LAYERS))
    ]
    assert upwards == []


def test_no_two_parts_import_each_other():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("model") < order.index("quantize") < order.index("stages")
