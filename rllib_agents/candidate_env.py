"""An environment whose actions are indices of retrieved candidates, for RLlib's stock algorithms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space
from torch.nn.functional import pad

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.policies.agents import Agent
from recsimu.policies.candidates import CandidateGenerator, CandidateSet
from recsimu.policies.networks import PREDICTED_REWARD_FEATURE
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.env import UserVectorEnv
from recsimu.simulation.slate_builder import build_slates, get_ranking_length
from rllib_agents.replay_buffer import Arrays

CANDIDATE_ACTION = "candidate"
"""The value of `env_config["action"]` that selects `CandidateVectorEnv`."""


def get_reward_scale(candidate_generator: CandidateGenerator) -> float:
    """Return the reward of a slate of typical positive events. Agents train on rewards divided by it."""
    return candidate_generator.reward_scale * candidate_generator.fitted.log_statistics.slate_size


def convert_items_to_actions(items: np.ndarray, action_space: spaces.Space) -> np.ndarray:
    """Convert vocabulary rows, (users, slate), to the batched `action_space`. Padding becomes the first item."""
    return (items - 1).clip(0).reshape(action_space.shape)


def select_slates(
    fitted: ModelBundle, candidates: CandidateSet, scores: torch.Tensor, action_mask: ActionMask
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the candidate indices and the items, both (users, slate), of the slates that serving builds from `scores`.

    If the caps leave too few candidates, an item is not among them, and the first candidate stands in for it.
    """
    k = fitted.log_statistics.slate_size
    ranking_length = get_ranking_length(k, action_mask)
    if ranking_length == k:
        return candidates.select_top_k(scores, k)
    items = build_slates(fitted, candidates.rank_by(scores, ranking_length), action_mask, k).items
    return (items[:, :, None] == candidates.items[:, None]).float().argmax(2), items


class CandidateVectorEnv(VectorWrapper):
    """Presents `env` as an `Agent` sees it when serving: as retrieved candidates that obey the rules.

    An observation has `state`, (state_size,), `candidates`, (candidates, feature_size), and `candidate_mask`,
    (candidates,), which is 0 for padding. An action has one candidate index per slate position. Duplicate and masked
    indices are dropped, and the candidates with the highest predicted rewards fill the end of the slate. Rewards are
    divided by `reward_scale`.
    """

    def __init__(self, env: UserVectorEnv, policy_config: Mapping[str, Any] | None = None) -> None:
        super().__init__(env)
        self.simulator_env = env
        generator = Agent(env.fitted, config=policy_config).candidate_generator
        self.candidate_generator = generator
        self.reward_scale = get_reward_scale(generator)
        self.slate_size = env.fitted.log_statistics.slate_size
        self.candidate_count = sum(generator.get_counts(self.slate_size))
        self.single_observation_space = spaces.Dict(
            state=spaces.Box(-np.inf, np.inf, (generator.state_size,)),
            candidates=spaces.Box(-np.inf, np.inf, (self.candidate_count, generator.feature_size)),
            candidate_mask=spaces.Box(0, 1, (self.candidate_count,)),
        )
        self.single_action_space = spaces.MultiDiscrete([self.candidate_count] * self.slate_size)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    @limit_threads()
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        states, _ = self.simulator_env.reset(seed=seed, options=options)
        return self._retrieve_candidates(states), {}

    @limit_threads()
    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        item_actions = convert_items_to_actions(self.select_items(actions), self.simulator_env.action_space)
        states, rewards, terminated, truncated, _ = self.simulator_env.step(item_actions)
        # The info is empty because RLlib would split it into one dictionary per user.
        return self._retrieve_candidates(states), rewards / self.reward_scale, terminated, truncated, {}

    def select_items(self, actions: Any) -> np.ndarray:
        """Return the vocabulary rows, (users, slate), that `step(actions)` would show."""
        indices = torch.tensor(np.asarray(actions), dtype=torch.int64).reshape(self.num_envs, self.slate_size)
        predicted_rewards = self.candidates.features[..., PREDICTED_REWARD_FEATURE]
        # Selected candidates outrank all others, and earlier slate positions outrank later ones.
        priorities = predicted_rewards.max() + torch.arange(self.slate_size, 0, -1)
        scores = predicted_rewards.scatter_reduce(1, indices, priorities.expand_as(indices), "amax")
        _, items = select_slates(self.simulator_env.fitted, self.candidates, scores, self.action_mask)
        return items.numpy()

    @torch.no_grad()
    def _retrieve_candidates(self, states: np.ndarray) -> Arrays:
        """Set `self.candidates` from the simulator's observations, (users, dim), and return this env's."""
        state_batch = StateBatch(self.simulator_env.fitted.observer, torch.from_numpy(states.T))
        self.action_mask = self.simulator_env.episode_batch.build_action_mask()
        retrieved = self.candidate_generator.generate_candidates(state_batch, self.slate_size, self.action_mask)
        padding_count = self.candidate_count - retrieved.items.shape[1]
        self.candidates = CandidateSet(
            items=pad(retrieved.items, (0, padding_count), value=PADDING_INDEX),
            features=pad(retrieved.features, (0, 0, 0, padding_count)),
            state=retrieved.state,
        )
        return {
            "candidate_mask": (self.candidates.items != PADDING_INDEX).float().numpy(),
            "candidates": self.candidates.features.numpy(),
            "state": self.candidates.state.numpy(),
        }
