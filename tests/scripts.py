"""Loads the scripts in examples/ as modules."""

import importlib.util
from pathlib import Path

ROOT = Path(__file__).parent.parent


def load_example(name):
    """The module is not added to `sys.modules`, so Ray pickles its definitions by value, as it does for a script."""
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
