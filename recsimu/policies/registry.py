"""The registry of agents, and the lookup of policy classes by name.

The command line, the pipeline, the verdict and the report all read `AGENTS`, so one `register_agent` call adds an agent
to all of them.
"""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recsimu.errors import InputError
from recsimu.models.bundle import ModelBundle
from recsimu.policies.agents import Agent, DDPGAgent, DQNAgent
from recsimu.policies.base import BuiltInPolicy
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy, Popular
from recsimu.registry import Registry, load_installed_plugins
from recsimu.storage import artifacts

AGENT_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]*")
"""An agent's name is also a directory name and a command-line argument."""


@dataclass(frozen=True)
class AgentSpec:
    """How to train and serve one agent. `register_agent` describes the fields."""

    description: str
    policy_class: type[Agent]
    config_factory: Callable[[], Any] | str

    def create_config(self) -> Any:
        """Return a new RLlib `AlgorithmConfig`. This imports Ray."""
        if isinstance(self.config_factory, str):
            return pkgutil.resolve_name(self.config_factory)()
        return self.config_factory()


AGENTS: Registry[AgentSpec] = Registry("agent")
BASELINE_CLASSES: tuple[type[BuiltInPolicy], ...] = (Greedy, Popular, BehaviorCloningPolicy)


def register_agent(
    name: str, *, description: str, policy_class: type[Agent], config_factory: Callable[[], Any] | str
) -> None:
    """Add an agent that `recsimu run` trains, saves, evaluates and reports.

    Args:
        name: The agent's name in commands, tables and `policies/NAME`. It must equal `policy_class.kind`.
        description: A few words for the report.
        policy_class: The subclass of `Agent` that serves the trained network.
        config_factory: A function that returns the RLlib `AlgorithmConfig`, or its import path as `"module:name"`.
            It is called only to train, so serving imports no Ray unless the registering module does.
    """
    if not AGENT_NAME_PATTERN.fullmatch(name):
        raise InputError(f"An agent's name must match {AGENT_NAME_PATTERN.pattern}, but name is {name!r}.")
    if any(name == baseline.kind for baseline in BASELINE_CLASSES):
        raise InputError(f"The name {name!r} is reserved for a baseline policy.")
    kind = getattr(policy_class, "kind", None)
    if kind != name:
        raise InputError(f"{policy_class.__name__}.kind is {kind!r}, but must equal the agent's name, {name!r}.")
    AGENTS.add_entry(name, AgentSpec(description, policy_class, config_factory))


def get_agent_names() -> list[str]:
    """Return the names of all agents, including those of installed plugins, in the order of registration."""
    load_installed_plugins()
    return list(AGENTS)


def get_policy_names() -> list[str]:
    """Return the names of all agents, followed by those of the baselines."""
    return [*get_agent_names(), *(baseline.kind for baseline in BASELINE_CLASSES)]


def get_policy_class(name: str) -> type[BuiltInPolicy]:
    """Return the class of the baseline or agent called `name`, or raise an `InputError`."""
    for baseline in BASELINE_CLASSES:
        if baseline.kind == name:
            return baseline
    return AGENTS.get_entry(name).policy_class


def load_policy(directory: artifacts.PathLike, device: str = "cpu") -> BuiltInPolicy:
    """Load a saved policy onto `device`. A plugin's agent must be registered first."""
    return _load_policy(directory, device, shared_bundle=None)


def load_policy_onto_bundle(directory: artifacts.PathLike, shared_bundle: ModelBundle) -> BuiltInPolicy:
    """Load a saved policy with its own reward, but with the tables and indexes of `shared_bundle` if they match."""
    return _load_policy(directory, "cpu", shared_bundle)


def _load_policy(directory: artifacts.PathLike, device: str, shared_bundle: ModelBundle | None) -> BuiltInPolicy:
    with artifacts.open_artifact(directory, "policy") as (metadata, ids, arrays):
        policy_class = get_policy_class(metadata["kind"])
        fitted = ModelBundle.from_artifact(metadata, ids, arrays, device)
        if shared_bundle is not None and fitted.has_same_encoding(shared_bundle):
            fitted = shared_bundle.with_reward(fitted.reward_weights)
        return policy_class.from_weights(fitted, arrays, metadata.get("policy"))


register_agent("dqn", description="plans ahead (DQN)", policy_class=DQNAgent, config_factory="rllib_agents:DQNConfig")
register_agent(
    "ddpg", description="plans ahead (DDPG)", policy_class=DDPGAgent, config_factory="rllib_agents:DDPGConfig"
)
