"""The search over an agent's hyperparameters. It uses only the training split's users and ensemble members."""

import hashlib
import json
import math
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from recsimu.app.config import JobConfig
from recsimu.app.pipeline.agent_checkpoint import AgentCheckpoint
from recsimu.app.pipeline.agent_trainer import TRAINING_HORIZON, AgentTrainer
from recsimu.app.pipeline.job import DEFAULT_JOB_SIZES
from recsimu.app.pipeline.run_directory import TrainingProgress
from recsimu.errors import InputError
from recsimu.hyperparameters import HyperparameterValue
from recsimu.policies.registry import AGENTS
from recsimu.runtime import ClusterResources, get_cluster_resources, ray_session
from recsimu.simulation.env import UserVectorEnv
from recsimu.simulation.simulator import Simulator
from tune.grid import run_grid
from tune.random_search import sample_points
from tune.results import REPEAT_TRIALS, get_z_threshold
from tune.space import parse_entries

SCORING_EPISODE_COUNT = 512
SCORING_SEED = 2**30
"""Every trial is scored on the same episodes, which differ from those that selected its best checkpoint."""
DEFAULT_RUN_COUNT = 1 + len(REPEAT_TRIALS)


@dataclass(frozen=True)
class AgentSearchResult:
    hyperparameters: dict[str, HyperparameterValue]
    """The winner's. Only the fixed values of the space, unless a trial was significantly better than the default."""
    trials: pa.Table
    """A row for each trial: the default and its repeats, in which the searched values are null, then the others."""
    noise: float
    """The standard deviation of the default's return over seeds."""


class AgentTrial(NamedTuple):
    agent: str
    hyperparameters: dict[str, HyperparameterValue]
    seed: int
    steps: int

    @property
    def file_name(self) -> str:
        return hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()[:16] + ".json"


def search_agent(
    simulator: Simulator,
    agent: str,
    trials: int = 8,
    *,
    space: Mapping[str, Any] | None = None,
    steps: int = DEFAULT_JOB_SIZES["agent_steps"],
    seed: int = 0,
    budget: float = math.inf,
    directory: Path | str | None = None,
) -> AgentSearchResult:
    """Find the hyperparameters under which the registered `agent` earns the highest return in `simulator`.

    Args:
        simulator: The environment. Its test users and evaluation members are not used.
        agent: The name of a registered agent.
        trials: The number of settings to train. The first is the default, whose two repeats are not counted.
        space: Entries that extend or replace the default ones. A key is a keyword of the config's `training()`, or
            `hidden_dim`. A value is a Tune domain or a fixed value.
        steps: The most that a trial trains for. It stops earlier when its validation return no longer improves.
        seed: The seed of the samples and of the training.
        budget: The seconds of training that the trials share equally.
        directory: Stores each trial's result, so that the same call with the same `simulator` resumes.
    """
    if trials < 2:
        raise InputError(f"trials must be at least 2, but is {trials}.")
    entries = resolve_agent_space(agent, space or {})
    _, fixed_values = parse_entries(entries)
    planned_trials = [AgentTrial(agent, fixed_values, seed + index, steps) for index in range(DEFAULT_RUN_COUNT)]
    planned_trials += [AgentTrial(agent, point, seed, steps) for point in sample_points(entries, trials - 1, seed)]
    with ray_session(), tempfile.TemporaryDirectory(prefix="recsimu-") as temporary_directory:
        trial_seconds = budget / math.ceil(len(planned_trials) / max(get_cluster_resources().cpus, 1))
        contents = run_grid(
            partial(_run_trial, simulator, trial_seconds),
            {trial.file_name: trial for trial in planned_trials},
            Path(directory or temporary_directory),
        )
    rows = [json.loads(contents[trial.file_name]) for trial in planned_trials]
    returns = [row["return"] for row in rows]
    columns = [*entries, "seed", "steps", "return"]
    return AgentSearchResult(
        hyperparameters=planned_trials[select_best_index(returns)].hyperparameters,
        trials=pa.table({name: [row.get(name) for row in rows] for name in columns}),
        noise=statistics.stdev(returns[:DEFAULT_RUN_COUNT]),
    )


def resolve_agent_space(agent: str, space: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default entries of `agent`, updated with `space`. An invalid entry raises InputError."""
    from rllib_agents.hyperparameters import configure_hyperparameters, get_default_space

    config = AGENTS.get_entry(agent).create_config()
    entries = get_default_space(config) | dict(space)
    (point,) = sample_points(entries, count=1, seed=0)
    configure_hyperparameters(config, point)
    return entries


def select_best_index(returns: list[float]) -> int:
    """Return the index of the highest of `returns` if it beats the default's runs, which come first, else 0."""
    default_returns = returns[:DEFAULT_RUN_COUNT]
    best_index = max(range(DEFAULT_RUN_COUNT, len(returns)), key=returns.__getitem__)
    improvement = returns[best_index] - max(returns[0], statistics.mean(default_returns))
    min_improvement = get_z_threshold(len(returns) - len(REPEAT_TRIALS)) * statistics.stdev(default_returns)
    return best_index if improvement > min_improvement else 0


def _run_trial(simulator: Simulator, seconds: float, trial: AgentTrial) -> bytes:
    """Train on one CPU, and return the trial's row as JSON."""
    from rllib_agents.validation import compute_validation_return

    trainer = AgentTrainer(
        simulator=simulator,
        agent=trial.agent,
        checkpoint=AgentCheckpoint(TrainingProgress(seed=trial.seed, hyperparameters=trial.hyperparameters)),
        checkpoint_path=Path(),
        target_steps=trial.steps,
        deadline=time.monotonic() + seconds,
        cluster=ClusterResources(cpus=1, gpus=0, nodes=1),
        device="cpu",
        requested_job=JobConfig(env_runners=0, learners=0),
    )
    (update,) = deque(trainer.iterate_updates(), maxlen=1)
    assert update.policy is not None
    env = UserVectorEnv(
        simulator, SCORING_EPISODE_COUNT, users="train", horizon=TRAINING_HORIZON, expected_reward=True, caution=1.0
    )
    score = compute_validation_return(env, update.policy, SCORING_SEED)
    row = trial.hyperparameters | {"seed": trial.seed, "steps": update.step_count, "return": score}
    return json.dumps(row).encode()
