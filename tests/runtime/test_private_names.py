"""Private Ray names occur only in recsimu/runtime/ray_internals.py, and private torch names occur nowhere.

The scan is static. It follows import paths exactly. For other objects the type is unknown, so it reports every private
attribute that the project does not define, and every one that it accesses on `self` but that a Ray base class defines.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from scripts import ROOT

SOURCE_DIRECTORIES = ("recsimu", "tune", "rllib_agents", "examples")
RAY_INTERNALS_FILE = ROOT / "recsimu/runtime/ray_internals.py"
DOCUMENTED_HOOKS = {"_forward", "_forward_exploration", "_forward_inference", "_forward_train", "_update"}
"""RLlib documents these methods as the ones to override."""
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_fields", "_make", "_replace"}
RAY_BASE_CLASS_FILES = (
    "rllib/algorithms/algorithm.py",
    "rllib/algorithms/algorithm_config.py",
    "rllib/core/learner/learner.py",
    "rllib/core/learner/torch/torch_learner.py",
    "rllib/core/rl_module/rl_module.py",
    "rllib/env/env_runner.py",
    "rllib/env/single_agent_env_runner.py",
    "tune/callback.py",
    "tune/schedulers/async_hyperband.py",
    "tune/search/optuna/optuna_search.py",
    "tune/search/searcher.py",
    "tune/trainable/trainable.py",
)
PATCH_FUNCTIONS = {"patch", "patch.object", "patch.multiple", "setattr"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_self_attribute(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


@cache
def get_ray_member_names():
    """Return the private methods and attributes of the Ray classes that the project extends."""
    ray_directory = Path(find_spec("ray").origin).parent
    source = "".join((ray_directory / file).read_text() for file in RAY_BASE_CLASS_FILES)
    return set(filter(is_private, re.findall(r"(?:self\.|def )(_\w+)", source))) - DOCUMENTED_HOOKS


def find_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif is_self_attribute(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def find_imports(tree):
    """Yield each import's local name, the path that this name refers to, and the full imported path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield alias.asname or package, alias.name if alias.asname else package, alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}"
                yield alias.asname or alias.name, path, path


def find_violations(source, project_names=frozenset(), allows_ray=False):
    """Return the private names and the patches of Ray objects in `source`."""
    tree = ast.parse(source)
    imports = list(find_imports(tree))
    paths_by_name = {name: path for name, path, _ in imports}
    libraries = ("torch",) if allows_ray else ("torch", "ray")

    def resolve_path(node):
        if isinstance(node, ast.Attribute):
            return f"{resolve_path(node.value)}.{node.attr}"
        return paths_by_name.get(node.id, "") if isinstance(node, ast.Name) else ""

    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    violations = {
        path
        for path in [*(path for _, _, path in imports), *map(resolve_path, attributes)]
        if path.split(".")[0] in libraries and (any(map(is_private, path.split("."))) or path.startswith("torch.ops"))
    }
    if allows_ray:
        return violations

    imports_ray = any(path.split(".")[0] in ("ray", "rllib_agents") for _, _, path in imports)
    known_names = project_names | DOCUMENTED_HOOKS | NAMED_TUPLE_ATTRIBUTES | set(find_defined_names(tree))
    violations |= {node.attr for node in attributes if is_private(node.attr) and node.attr not in known_names}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.bases and imports_ray:
            violations |= get_ray_member_names() & {
                member.name if isinstance(member, ast.FunctionDef) else member.attr
                for member in ast.walk(node)
                if isinstance(member, ast.FunctionDef) or is_self_attribute(member)
            }
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in PATCH_FUNCTIONS and node.args:
            target = node.args[0]
            path = str(target.value) if isinstance(target, ast.Constant) else resolve_path(target)
            if path.split(".")[0] == "ray":
                violations.add(path)
    return violations


def test_source_uses_no_private_ray_or_torch_name():
    sources = {file: file.read_text() for name in SOURCE_DIRECTORIES for file in (ROOT / name).rglob("*.py")}
    project_names = {name for source in sources.values() for name in find_defined_names(ast.parse(source))}
    assert RAY_INTERNALS_FILE in sources
    violations = [
        f"{file.relative_to(ROOT)}: {name}"
        for file, source in sources.items()
        for name in find_violations(source, project_names, allows_ray=file == RAY_INTERNALS_FILE)
    ]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from ray._private import worker", "ray._private.worker"),
        ("from ray.tune.registry import _global_registry", "ray.tune.registry._global_registry"),
        ("import torch._dynamo", "torch._dynamo"),
        ("import torch as th\nth._foreach_lerp_(a, b, 1)", "torch._foreach_lerp_"),
        ("import torch\ntorch.ops.aten.add(a, b)", "torch.ops.aten.add"),
        ("group._worker_manager.clear()", "_worker_manager"),
        ("import ray\nclass A(B):\n def reset(self): self._needs_initial_reset = False", "_needs_initial_reset"),
        ("import ray\nclass A(B):\n def _setup_logdir(self): pass", "_setup_logdir"),
        ("from ray.rllib import Group\npatch.object(Group, 'get_spaces')", "ray.rllib.Group"),
        ("patch('ray.init')", "ray.init"),
    ],
)
def test_scan_detects_a_violation(source, expected):
    assert expected in find_violations(source)


def test_scan_accepts_documented_hooks_and_project_members():
    source = "import ray\nclass A(B):\n def _forward_train(self): self._helper()\n def _helper(self): ray.__version__"
    assert find_violations(source) == set()
