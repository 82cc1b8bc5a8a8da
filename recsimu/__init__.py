"""Learn a user simulator from an impression log, then pretrain and compare recommendation policies in it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from recsimu.data.context import UnknownValueWarning
    from recsimu.data.log import Log
    from recsimu.data.rules import Cap, Rules
    from recsimu.errors import InputError
    from recsimu.evaluation.comparison import evaluate
    from recsimu.evaluation.sampling import sample
    from recsimu.features.observer import Observer
    from recsimu.features.registry import register_feature
    from recsimu.ingest.item_features import read_categories, read_items, read_users
    from recsimu.ingest.reader import read_log
    from recsimu.models.registry import register_model
    from recsimu.policies.registry import load_policy, register_agent
    from recsimu.policies.score_table import ScoreTablePolicy
    from recsimu.settings import Settings
    from recsimu.simulation.fitting import fit
    from recsimu.simulation.live import LiveEnv
    from recsimu.simulation.simulator import Simulator, load_simulator
    from recsimu.simulation.unknown_items import UnknownItemWarning

# At run time, each name is imported on first use, so that commands which need no torch do not wait for it.
_PUBLIC_NAME_MODULES = {
    "Cap": "data.rules",
    "InputError": "errors",
    "LiveEnv": "simulation.live",
    "Log": "data.log",
    "Observer": "features.observer",
    "Rules": "data.rules",
    "ScoreTablePolicy": "policies.score_table",
    "Settings": "settings",
    "Simulator": "simulation.simulator",
    "UnknownItemWarning": "simulation.unknown_items",
    "UnknownValueWarning": "data.context",
    "evaluate": "evaluation.comparison",
    "fit": "simulation.fitting",
    "load_policy": "policies.registry",
    "load_simulator": "simulation.simulator",
    "read_categories": "ingest.item_features",
    "read_items": "ingest.item_features",
    "read_log": "ingest.reader",
    "read_users": "ingest.item_features",
    "register_agent": "policies.registry",
    "register_feature": "features.registry",
    "register_model": "models.registry",
    "sample": "evaluation.sampling",
}
__all__ = [
    "Cap",
    "InputError",
    "LiveEnv",
    "Log",
    "Observer",
    "Rules",
    "ScoreTablePolicy",
    "Settings",
    "Simulator",
    "UnknownItemWarning",
    "UnknownValueWarning",
    "evaluate",
    "fit",
    "load_policy",
    "load_simulator",
    "read_categories",
    "read_items",
    "read_log",
    "read_users",
    "register_agent",
    "register_feature",
    "register_model",
    "sample",
]

gymnasium.register(
    "recsimu/User-v0",
    entry_point="recsimu.simulation.env:UserEnv",
    vector_entry_point="recsimu.simulation.env:UserVectorEnv",
)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_NAME_MODULES:
        raise AttributeError(f"module 'recsimu' has no attribute {name!r}")
    return getattr(import_module(f"recsimu.{_PUBLIC_NAME_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
