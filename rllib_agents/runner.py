"""An env runner that steps a batch of users and returns tensors. Episode objects would cost more than the networks.

Checkpoints pickle the name `rllib_agents.runner.ArrayRunner`.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.framework import get_device
from ray.rllib.utils.metrics import (
    EPISODE_LEN_MEAN,
    EPISODE_RETURN_MEAN,
    NUM_ENV_STEPS_SAMPLED,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    NUM_EPISODES,
)

from recsimu.data.log import lengths_to_offsets
from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.errors import InputError
from recsimu.features.embedding_layout import UNIT_EMBEDDING_DIM
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.policies.agents import Agent
from recsimu.policies.candidates import CandidateGenerator
from recsimu.runtime import ray_internals
from recsimu.simulation.eligibility import build_action_mask, encode_needed_events
from recsimu.simulation.env import UserVectorEnv
from rllib_agents.candidate_env import convert_items_to_actions, get_reward_scale, select_slates
from rllib_agents.learner import CANDIDATE_SPACE_KEY, STATE_SPACE_KEY
from rllib_agents.pretraining import log_sampling_progress
from rllib_agents.replay_buffer import Batch, compute_n_step_returns
from rllib_agents.worker import Worker

TARGET_CANDIDATE_COUNT = 8
"""DQN's TD target maximizes over this many candidates: those with the highest Q-values at the time of sampling."""
METRICS_WINDOW = 10


class ArrayRunner(SingleAgentEnvRunner):
    agent: Agent
    """Shares its network with `self.module`, so it always has the latest weights."""
    observations: np.ndarray
    pending_action: tuple[np.ndarray, Batch] | None
    worker: Worker | None = None
    """Set in a remote env runner by its first round."""

    def __init__(self, *, config: Any, worker_index: int | None = None, **kwargs: Any) -> None:
        """The env runs on the device of the learner in this process, so that the samples need no transfer."""
        device = get_device(config, config.num_gpus_per_env_runner if worker_index else config.num_gpus_per_learner)
        if device.type != "cpu":
            config = config.copy(copy_frozen=False).environment(env_config={"device": str(device)})
        super().__init__(config=config, worker_index=worker_index, **kwargs)

    @property
    def fitted(self) -> ModelBundle:
        env = self.env.unwrapped
        return env.fitted if isinstance(env, UserVectorEnv) else env.get_attr("fitted")[0]

    def make_env(self) -> None:
        super().make_env()
        self.needs_reset = True

    def make_module(self) -> None:
        super().make_module()
        if self.env is not None:
            self.module.to(self.fitted.rewards.device)

    def get_spaces(self) -> dict[str, Any]:
        """The module's inputs are those of `CandidateGenerator`: a state, and the features of each candidate."""
        env_spaces = super().get_spaces()
        if self.env is None:
            return env_spaces
        if isinstance(self.env.single_action_space, spaces.Box):
            raise InputError(
                f"{type(self.config).__name__} selects items itself, so its environment needs action='item', not "
                "action='embedding'. Embedding actions are for other continuous-control algorithms, such as PPO."
            )
        candidate_generator = CandidateGenerator(self.fitted)
        observation_space = spaces.Dict(
            {
                STATE_SPACE_KEY: spaces.Box(-np.inf, np.inf, (candidate_generator.state_size,)),
                CANDIDATE_SPACE_KEY: spaces.Box(-np.inf, np.inf, (candidate_generator.feature_size,)),
            }
        )
        return env_spaces | {DEFAULT_MODULE_ID: (observation_space, self.env.single_action_space)}

    @torch.inference_mode()
    def sample(self, *, num_timesteps: int | None = None, explore: bool | None = None, **kwargs: Any) -> Batch:
        """Return replay buffer rows, grouped by env: one per step, and one for the observation after the last step."""
        if self.needs_reset:
            self._reset_episodes()
        if explore is None:
            explore = self.config.explore
        step_count = max(num_timesteps // self.num_envs, 1) if num_timesteps else self.config.rollout_fragment_length

        # The last action of the previous fragment was selected but not executed.
        items, row = self.pending_action or self._select_action(explore)
        rows = [row]
        step_results = []
        for _ in range(step_count):
            step_results.append(self._step_env(items))
            items, row = self._select_action(explore)
            rows.append(row)
        self.pending_action = items, row

        reward, is_transition, terminated, done = map(np.stack, zip(*step_results, strict=True))
        self._log_step_metrics(step_count=int(is_transition.sum()), reward_sum=float(reward.sum()))
        returns = compute_n_step_returns(
            reward=reward / get_reward_scale(self.agent.candidate_generator),
            is_transition=is_transition,
            terminated=terminated,
            done=done,
            n_step=self.config.n_step,
            gamma=self.config.gamma,
        )
        # Each column is (envs, steps + 1, ...). The padding gives the last observation an `n_step_length` of 0.
        columns = {name: torch.stack([row[name] for row in rows], dim=1) for name in rows[0]}
        columns |= {name: self._to_tensor(np.pad(values.T, ((0, 0), (0, 1)))) for name, values in returns.items()}
        return {name: column.reshape(-1, *column.shape[2:]) for name, column in columns.items()}

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.fitted.rewards.device)

    def _get_state_batch(self) -> StateBatch:
        """A simulated env has its state on the device. Only the observations of `LiveEnv`s need a transfer."""
        env = self.env.unwrapped
        if isinstance(env, UserVectorEnv):
            return env.episode_batch.state_batch
        return StateBatch(self.fitted.observer, self._to_tensor(self.observations.T))

    def _reset_episodes(self) -> None:
        # The step count is part of the seed, so that a restarted or resumed runner does not repeat its episodes.
        seed = ray_internals.get_env_runner_seed(self)
        self.rng = np.random.default_rng(None if seed is None else [seed, self.num_env_steps_sampled_lifetime])
        self.observations, _ = self.env.unwrapped.reset(seed=int(self.rng.integers(2**31)))
        self.agent = self.config.agent_class(self.fitted, self.module.network, config=self.module.model_config)
        self.was_done = np.zeros(self.num_envs, bool)
        self.episode_returns = np.zeros(self.num_envs)
        self.episode_lengths = np.zeros(self.num_envs)
        self.pending_action = None
        self.needs_reset = False

    def _select_action(self, explore: bool) -> tuple[np.ndarray, Batch]:
        """Return the ε-greedy slates as vocabulary rows, (envs, slate), and each env's replay buffer row."""
        slate_size = self.fitted.log_statistics.slate_size
        noise_scale = self.config.action_noise if explore else 0.0
        epsilon = self.config.epsilon if explore else 0.0
        noise = noise_scale * self.rng.standard_normal((UNIT_EMBEDDING_DIM, self.num_envs), np.float32).T
        is_random = self.rng.random((self.num_envs, 1)) < epsilon

        action_mask = self._get_action_mask()
        decision = self.agent.compute_decision(
            self._get_state_batch(), slate_size, action_mask, noise=self._to_tensor(noise)
        )
        candidates = decision.candidates
        q_values = decision.values
        random_scores = self.rng.random(tuple(q_values.shape), np.float32)
        scores = torch.where(self._to_tensor(is_random), self._to_tensor(random_scores), q_values)
        slate_indices, items = select_slates(self.fitted, candidates, scores, action_mask)
        if decision.actor_candidates is None:
            indices, target_items = candidates.select_top_k(q_values, max(TARGET_CANDIDATE_COUNT, 2 * slate_size))
            target_features = candidates.gather_features(indices)
        else:
            target_items, target_features = decision.actor_candidates.items, decision.actor_candidates.features

        row = {
            "state": candidates.state,
            "slate": candidates.gather_features(slate_indices),
            "candidates": target_features,
            "candidate_mask": target_items != PADDING_INDEX,
        }
        return items.cpu().numpy(), row

    def _get_action_mask(self) -> ActionMask:
        """Apply the rules to the simulated users, or to the histories of a vector of `LiveEnv`s."""
        env = self.env.unwrapped
        if isinstance(env, UserVectorEnv):
            return env.episode_batch.build_action_mask()
        live_histories = env.get_attr("encoded_history")
        histories = Histories(
            offsets=lengths_to_offsets(np.array([len(history.item) for history in live_histories])),
            item=np.concatenate([history.item for history in live_histories]),
            feedback=np.concatenate([history.feedback for history in live_histories]),
        )
        state_batch = StateBatch(
            self.fitted.observer, torch.as_tensor(self.observations.T, device=self.fitted.rewards.device)
        )
        return build_action_mask(self.fitted, state_batch, encode_needed_events(self.fitted, histories))

    def _step_env(self, items: np.ndarray) -> tuple[np.ndarray, ...]:
        """Show `items`. Return `reward`, `is_transition`, `terminated` and `done`, each (envs,)."""
        actions = convert_items_to_actions(items, self.env.action_space)
        self.observations, reward, terminated, truncated, _ = self.env.unwrapped.step(actions)
        # With next-step autoreset, the step after the end of an episode only resets the env.
        is_transition = ~self.was_done
        done = terminated | truncated
        self.was_done = done
        self.episode_returns += reward
        self.episode_lengths += is_transition
        if done.any():
            self.metrics.log_value(EPISODE_RETURN_MEAN, float(self.episode_returns[done].mean()), window=METRICS_WINDOW)
            self.metrics.log_value(EPISODE_LEN_MEAN, float(self.episode_lengths[done].mean()), window=METRICS_WINDOW)
            self.metrics.log_value(NUM_EPISODES, int(done.sum()), reduce="sum")
            self.episode_returns[done] = 0
            self.episode_lengths[done] = 0
        return reward, is_transition, terminated, done

    def _log_step_metrics(self, step_count: int, reward_sum: float) -> None:
        self.num_env_steps_sampled_lifetime += step_count
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED, step_count, reduce="sum")
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, step_count, reduce="lifetime_sum")
        log_sampling_progress(self.metrics, step_count, reward_sum)
