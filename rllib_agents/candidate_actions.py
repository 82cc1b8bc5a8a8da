"""Training an `Agent`'s network with one of RLlib's stock actor-critic algorithms, such as PPO."""

from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchMultiCategorical
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from recsimu.policies.agents import Agent
from recsimu.policies.networks import compute_masked_logits
from rllib_agents.candidate_env import CANDIDATE_ACTION
from rllib_agents.registration import TRAINING_ENV_CONFIG

VALUE_HIDDEN_DIM = 64


def use_candidate_actions(
    config: AlgorithmConfig, policy_class: type[Agent], policy_config: Mapping[str, Any] | None = None
) -> AlgorithmConfig:
    """Set `config` to train the network of `policy_class` on `CandidateVectorEnv`, and return it.

    `policy_config`, such as `{"hidden_dims": [64, 32]}`, is saved with the trained policy.
    """
    policy_config = dict(policy_config or {})
    config.environment(env_config={**TRAINING_ENV_CONFIG, "action": CANDIDATE_ACTION, "policy_config": policy_config})
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    return config.rl_module(
        rl_module_spec=RLModuleSpec(module_class=CandidateActorCritic),
        model_config={**policy_config, "policy_class": policy_class},
    )


class CandidateActorCritic(TorchRLModule, ValueFunctionAPI):
    """Samples each slate position from a softmax over the scores of `network`. Serving takes the top k instead."""

    def __init__(self, **kwargs: Any) -> None:
        # The algorithm's default catalog cannot encode a Dict observation, and would log a warning.
        super().__init__(**kwargs | {"catalog_class": None})

    def setup(self) -> None:
        (state_size,) = self.observation_space["state"].shape
        candidate_count, feature_size = self.observation_space["candidates"].shape
        (self.slate_size,) = self.action_space.shape
        self.network = self.model_config["policy_class"].create_network(state_size, feature_size, self.model_config)
        self.value_network = nn.Sequential(
            nn.Linear(state_size, VALUE_HIDDEN_DIM), nn.ReLU(), nn.Linear(VALUE_HIDDEN_DIM, 1)
        )
        self.action_dist_cls = TorchMultiCategorical.get_partial_dist_cls(
            input_lens=[candidate_count] * self.slate_size
        )

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        observations = batch[Columns.OBS]
        scores = self.network(observations["state"], observations["candidates"])
        logits = compute_masked_logits(scores, observations["candidate_mask"].bool())
        return {Columns.ACTION_DIST_INPUTS: logits.repeat(1, self.slate_size)}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        return self.value_network(batch[Columns.OBS]["state"]).squeeze(-1)
