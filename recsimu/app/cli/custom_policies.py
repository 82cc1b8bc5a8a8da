"""Loading the policies that `--policy` names."""

import os
import re
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from recsimu.app.cli.plugins import add_working_directory_to_path
from recsimu.data.schema import ReadOptions
from recsimu.errors import InputError

if TYPE_CHECKING:
    from recsimu.policies.base import Policy

IMPORT_PATH_PATTERN = re.compile(r"[\w.]+:[\w.]+")
USAGE = "--policy takes NAME=MODULE:OBJECT or NAME=FILE, such as ours=serving:policy or ours=scores.csv"


def load_custom_policies(specs: Sequence[str], read_options: ReadOptions) -> dict[str, Policy]:
    """Load each `NAME=SOURCE`. A score table is read with the encoding and the delimiter of `read_options`."""
    from recsimu.policies.registry import get_policy_names

    policies: dict[str, Policy] = {}
    for spec in specs:
        name, _, source = spec.partition("=")
        if not name or not source:
            raise InputError(f"{USAGE}, but got {spec!r}.")
        if name in get_policy_names() or name in policies:
            raise InputError(f"There is already a policy called {name!r}. Pass another name to --policy.")
        is_import_path = IMPORT_PATH_PATTERN.fullmatch(source) and not os.path.exists(source)
        policies[name] = _import_policy(source) if is_import_path else _read_policy(source, read_options)
    return policies


def _read_policy(path: str, read_options: ReadOptions) -> Policy:
    """`path` is a score table, or the directory of a saved policy."""
    from recsimu.policies.registry import load_policy
    from recsimu.policies.score_table import ScoreTablePolicy

    path = os.path.expanduser(path)
    if os.path.exists(os.path.join(path, "policy.json")):
        return load_policy(path)
    if path.isidentifier() and not os.path.exists(path):
        raise InputError(f"{USAGE}, but there is no file {path!r}.")
    # The protocol cannot express the keywords that an evaluation passes by name.
    return cast("Policy", ScoreTablePolicy(path, encoding=read_options.encoding, delimiter=read_options.delimiter))


def _import_policy(import_path: str) -> Policy:
    """The object is a policy, or a class or function that returns one when called."""
    add_working_directory_to_path()
    try:
        policy = resolve_name(import_path)
        if isinstance(policy, type) or (callable(policy) and not hasattr(policy, "recommend")):
            policy = policy()
    except Exception as error:
        raise InputError(f"Cannot load the policy {import_path}: {type(error).__name__}: {error}.") from error
    if not callable(getattr(policy, "recommend", None)):
        raise InputError(f"{import_path} is not a policy: it has no method recommend(histories, k).")
    return policy
