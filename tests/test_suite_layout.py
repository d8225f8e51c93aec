"""The tests' folders mirror the package, and shared test code lives in support modules."""

import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def imported_test_modules(source):
    """Return the imports in `source` that name a test module or a conftest file."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module or ''}.{alias.name}" for alias in node.names]
    return [
        name
        for name in names
        if any(part.startswith("test_") or part == "conftest" for part in name.split("."))
    ]


def test_no_module_imports_a_test_module_or_a_conftest():
    found = {file: imported_test_modules(file.read_text()) for file in TESTS.rglob("*.py")}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from tests.plan.test_plan import GIB",
        "from tests.plan import test_plan",
        "import tests.plan.test_plan",
        "from . import test_plan",
        "def f():\n    from tests.conftest import project",
    ],
)
def test_an_import_of_a_test_module_is_found(source):
    assert len(imported_test_modules(source)) == 1


def test_each_folder_of_tests_is_a_folder_of_the_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    package = TESTS.parent / "qexport"
    assert [folder for folder in folders if not (package / folder / "__init__.py").exists()] == []
