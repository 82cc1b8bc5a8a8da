"""pyproject.toml declares every distribution that the code imports directly."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from scripts import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


def find_imported_modules(files):
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("directories", "extras"), [(PACKAGES, []), (["tests", "examples"], ["test"]), (["benchmarks"], ["test", "bench"])]
)
def test_every_imported_distribution_is_declared(directories, extras):
    project = PYPROJECT["project"]
    requirements = list(project["dependencies"])
    for extra in extras:
        requirements += project["optional-dependencies"][extra]
    declared = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    files = [file for directory in directories for file in (ROOT / directory).rglob("*.py")]
    local_modules = set(PACKAGES)
    if extras:
        # Tests, examples and benchmarks import their neighbors by file or directory name.
        local_modules |= {file.stem for file in files} | {file.parent.name for file in files}
    # The bench extra is not installed for the tests, so its metadata is unavailable.
    distributions = {"faiss": ["faiss-cpu"]} | packages_distributions()
    undeclared = {
        module
        for module in set(find_imported_modules(files)) - local_modules - sys.stdlib_module_names
        if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    }
    assert undeclared == set()
