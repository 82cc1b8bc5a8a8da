"""Importing the modules that `--plugin` names. No command imports a name that it read from a run or an artifact."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

import cloudpickle

from recsimu.errors import InputError
from recsimu.registry import ENTRY_POINT_GROUP, load_installed_plugins


def load_plugins(module_names: Sequence[str] | None, *, for_ray_workers: bool = False) -> None:
    """Import the installed plugins, then `module_names`, which may be in the working directory.

    With `for_ray_workers`, a module from the working directory is pickled by value, because other nodes lack its file.
    """
    try:
        load_installed_plugins()
    except Exception as error:
        raise InputError(
            f"Cannot load an installed plugin of the entry point group {ENTRY_POINT_GROUP}: "
            f"{type(error).__name__}: {error}."
        ) from error
    for name in module_names or ():
        module = _import_plugin(name)
        if for_ray_workers and _is_in_working_directory(module):
            import ray.cloudpickle

            # Ray has its own copy of the package that `RegistrySnapshot` uses.
            for pickler in (cloudpickle, ray.cloudpickle):
                pickler.register_pickle_by_value(module)


def add_working_directory_to_path() -> None:
    """Append the working directory to `sys.path`, where it cannot shadow an installed package."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _import_plugin(name: str) -> ModuleType:
    if name.endswith(".py") or os.sep in name:
        raise InputError(f"--plugin takes a module name, such as my_package.my_model, but got the path {name!r}.")
    add_working_directory_to_path()
    try:
        return import_module(name)
    except Exception as error:
        raise InputError(f"Cannot import --plugin {name}: {type(error).__name__}: {str(error).rstrip('.')}.") from error


def _is_in_working_directory(module: ModuleType) -> bool:
    path = Path.cwd().joinpath(*module.__name__.split("."))
    return module.__file__ in (f"{path}.py", str(path / "__init__.py"))
