"""What pretraining needs from any RLlib algorithm: progress metrics and the trained policy."""

from dataclasses import dataclass
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

from recsimu.models.bundle import ModelBundle
from recsimu.policies.agents import Agent
from recsimu.runtime import get_node_address
from rllib_agents.learner_state import get_module_state

REWARD_SUM_KEY = "reward_sum"
STEPS_BY_NODE_KEY = "steps_by_node"


@dataclass(frozen=True)
class SamplingProgress:
    """What the env runners sampled in one training iteration."""

    steps_by_node: dict[str, int]
    reward_sum: float
    """In the log's reward units, whatever scale the algorithm trains on."""

    @property
    def step_count(self) -> int:
        return sum(self.steps_by_node.values())

    @classmethod
    def from_result(cls, result: dict[str, Any]) -> SamplingProgress:
        """Read the result of `Algorithm.train`. It lacks a metric, or has NaN, where nothing was sampled."""
        metrics = result.get(ENV_RUNNER_RESULTS, {})
        steps_by_node = {node: int(count) for node, count in metrics.get(STEPS_BY_NODE_KEY, {}).items() if count > 0}
        return cls(steps_by_node, float(metrics[REWARD_SUM_KEY]) if steps_by_node else 0.0)


def log_sampling_progress(metrics_logger: Any, step_count: int, reward_sum: float) -> None:
    """Log, in an env runner, the metrics that `SamplingProgress` reads."""
    metrics_logger.log_value(REWARD_SUM_KEY, reward_sum, reduce="sum")
    metrics_logger.log_value((STEPS_BY_NODE_KEY, get_node_address()), step_count, reduce="sum")


def add_progress_callback(config: AlgorithmConfig) -> None:
    """Make RLlib's stock env runners log the sampling progress. `ArrayRunner` logs it without a callback."""
    config.callbacks(on_sample_end=[*force_list(config.callbacks_on_sample_end), _log_episode_progress])


def _log_episode_progress(*, env_runner: Any, metrics_logger: Any, samples: list[Any], **kwargs: Any) -> None:
    # `env_runner.env` is RLlib's wrapper around the vector env. `CandidateVectorEnv` scales its rewards.
    reward_scale = getattr(env_runner.env.env, "reward_scale", 1.0)
    log_sampling_progress(
        metrics_logger,
        step_count=sum(len(episode) for episode in samples),
        reward_sum=reward_scale * float(sum(episode.get_return() for episode in samples)),
    )


def extract_policy(algorithm: Algorithm, policy_class: type[Agent], fitted: ModelBundle) -> Agent:
    """Return a `policy_class` instance with a copy of the learner's current weights."""
    return policy_class.from_module_state(fitted, get_module_state(algorithm), algorithm.get_module().model_config)
