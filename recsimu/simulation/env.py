"""`recsimu/User-v0`: the simulator as a Gymnasium environment, batched or single."""

from collections.abc import Iterable
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from recsimu.data.rules import Rules
from recsimu.errors import InputError
from recsimu.models.gan import create_torch_generator
from recsimu.models.selection import compute_lower_probabilities
from recsimu.runtime.threads import limit_threads
from recsimu.simulation import spaces
from recsimu.simulation.episode_batch import EpisodeBatch, StepResult, to_step_items
from recsimu.simulation.executor import Backend
from recsimu.simulation.initial_states import UserSplit
from recsimu.simulation.simulator import Simulator, as_simulator
from recsimu.simulation.support import compute_support
from recsimu.storage.artifacts import PathLike

OUT_OF_SUPPORT_PENALTY = 0.06
"""The penalty at `caution=1` for an action fully outside the log's support, as a fraction of its expected reward."""

VectorStep = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
"""Observations, rewards, terminated, truncated and info."""


class UserVectorEnv(VectorEnv):
    """`num_envs` simulated users, stepped as one batch. A finished episode is reset on the next step.

    Args:
        simulator: a simulator, or the directory of a saved one.
        users: the split of logged users and ensemble members, "train" or "test".
        horizon: the number of steps after which an episode is truncated.
        action: "item" for item indices, or "embedding" for a point whose nearest eligible items are shown.
        rules: the business rules, in place of the simulator's. An item that breaks one is not shown, and earns 0.
        allowed: the ids of the only items that may be shown. It narrows the rules.
        action_mask: make each observation a dictionary of "observations" and "action_mask", for RLlib.
        expected_reward: return the expected reward, which has the sampled reward's mean and less variance.
        caution: the coefficient of the penalty for ensemble disagreement, for actions outside the log's support, and
            for the uncertainty of the selection bias correction.
        copy: if False, observations are views of a buffer that the next step overwrites.
        device: the device that a saved simulator is loaded on.
        backend: "auto" runs the built-in model on the CPU through ONNX Runtime; "torch" never does.
        render_mode: must be None.
    """

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}  # type: ignore[misc]

    def __init__(
        self,
        simulator: Simulator | PathLike,
        num_envs: int = 1,
        *,
        users: UserSplit = "train",
        horizon: int = 50,
        action: spaces.ActionType = "item",
        rules: Rules | None = None,
        allowed: Iterable[str] | None = None,
        action_mask: bool = False,
        expected_reward: bool = False,
        caution: float = 0.0,
        copy: bool = True,
        device: str = "cpu",
        backend: Backend = "auto",
        render_mode: None = None,
    ) -> None:
        if render_mode is not None:
            raise InputError(f"render_mode must be None, not {render_mode!r}: the environment does not render.")
        if num_envs < 1 or horizon < 1:
            raise InputError(f"num_envs and horizon must be at least 1, not {num_envs} and {horizon}.")
        if action_mask and action != "item":
            raise InputError(f"action_mask=True needs action='item', not {action!r}, which applies the mask itself.")
        self.simulator = as_simulator(simulator, device).with_rules(rules, allowed)
        self.fitted = self.simulator.fitted
        self.num_envs = num_envs
        self.action = action
        self.observes_mask = action_mask
        self.expected_reward = bool(expected_reward)
        self.caution = float(caution)
        self.copy = copy
        self.episode_batch = EpisodeBatch(
            self.simulator,
            size=num_envs,
            user_split=users,
            horizon=horizon,
            evaluate_all_members=caution > 0,
            backend=backend,
        )
        build_space = spaces.build_masked_observation_space if action_mask else spaces.build_observation_space
        self.single_observation_space = build_space(self.fitted)
        self.single_action_space = spaces.build_action_space(self.fitted, action)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._needs_reset: np.ndarray | None = None
        """(users,) True where the last step ended the episode. None before the first reset."""

    @limit_threads()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes: for all users, or for those where `options["reset_mask"]`, `(num_envs,)`, is True."""
        reset_mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if reset_mask.dtype != bool or reset_mask.shape != (self.num_envs,):
            raise InputError(
                f"reset_mask must have dtype bool and shape ({self.num_envs},), "
                f"not {reset_mask.dtype} and {reset_mask.shape}."
            )
        super().reset(seed=seed)
        if reset_mask.all():
            self.episode_batch.reset(self.np_random)
            self._needs_reset = np.zeros(self.num_envs, bool)
        elif self._needs_reset is None:
            raise gymnasium.error.ResetNeeded("Call reset() for all users before passing a partial reset_mask.")
        elif reset_mask.any():
            self.episode_batch.rng = self.np_random
            self.episode_batch.reset_slots(np.flatnonzero(reset_mask))
            self._needs_reset = self._needs_reset & ~reset_mask
        self._torch_rng = create_torch_generator(self.fitted.rewards, int(self.np_random.integers(2**31)))
        return self._get_observations(), {}

    def step(self, actions: Any) -> VectorStep:
        if self._needs_reset is not None and self._needs_reset.all():
            observations, info = self.reset()
            terminated, truncated = np.zeros((2, self.num_envs), bool)
            return observations, np.zeros(self.num_envs, np.float32), terminated, truncated, info
        return self.step_episodes(actions)

    @limit_threads()
    def step_episodes(self, actions: Any) -> VectorStep:
        """`step` without its shortcut for a batch in which every episode has ended, so `info` is always filled."""
        if self._needs_reset is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        episode_batch = self.episode_batch
        is_active = ~self._needs_reset
        items = self._decode_actions(np.asarray(actions))
        result, rewards = self.show_items(items)
        rewards[self._needs_reset] = 0

        terminated = np.zeros(self.num_envs, bool) if result.session_ended is None else result.session_ended & is_active
        truncated = (episode_batch.steps >= episode_batch.horizon) & is_active & ~terminated
        if np.count_nonzero(self._needs_reset):
            episode_batch.reset_slots(np.flatnonzero(self._needs_reset))
        self._needs_reset = terminated | truncated

        is_slate = len(items) > 1
        info: dict[str, Any] = {
            "item": (result.items.T if is_slate else result.items[0]) - 1,
            "_item": is_active,
            "feedback": result.feedback.T if is_slate else result.feedback[0],
            "_feedback": is_active,
        }
        if result.outcomes is not None:
            outcome_info: dict[str, np.ndarray] = {}
            for name, values in zip(self.fitted.vocabulary.outcome_names, result.outcomes, strict=True):
                outcome_info |= {name: values.T if is_slate else values[0], f"_{name}": is_active}
            info |= {"outcomes": outcome_info, "_outcomes": is_active}
        return self._get_observations(), rewards, terminated, truncated, info

    def show_items(self, items: np.ndarray) -> tuple[StepResult, np.ndarray]:
        """Show (slate, users) rows of the vocabulary, and return the result and the (users,) rewards, with no reset."""
        episode_batch = self.episode_batch
        # The score depends on the state before the step.
        out_of_support = None
        if self.caution:
            out_of_support = compute_support(episode_batch, items, self._torch_rng).out_of_support_scores
        result = episode_batch.step(items)
        rewards = self._compute_item_rewards(result, out_of_support)
        return result, (rewards if result.is_empty is None else np.where(result.is_empty, 0, rewards)).sum(0)

    @limit_threads()
    def action_masks(self) -> np.ndarray:
        """Return (num_envs, slate * items), True for the eligible item actions. sb3-contrib prescribes the name."""
        if self._needs_reset is None:
            raise gymnasium.error.ResetNeeded("Call reset() before action_masks().")
        return spaces.flag_eligible_actions(self.fitted, self.episode_batch.build_action_mask(), self.num_envs)

    def _decode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return (slate, users) rows of the vocabulary."""
        if self.action == "item":
            return spaces.decode_item_actions(self.fitted, actions, self.num_envs)
        action_mask = self.episode_batch.build_action_mask()
        return to_step_items(spaces.find_nearest_items(self.fitted, actions, self.num_envs, action_mask))

    def _compute_item_rewards(self, result: StepResult, out_of_support: np.ndarray | None) -> np.ndarray:
        """Return the (slate, users) rewards, less the uncertainty penalty."""
        outcomes = None if result.outcomes is None else np.moveaxis(result.outcomes, 0, -1)
        rewards = self.fitted.reward_weights.compute_rewards(result.feedback, outcomes).astype(np.float32)
        if not self.expected_reward and out_of_support is None:
            return rewards
        member_rewards = self.fitted.compute_expected_reward(result.probabilities, result.outcome_means)
        if self.expected_reward:
            rewards = self.episode_batch.select_assigned_member(member_rewards)
        if out_of_support is not None:
            disagreement = member_rewards.std(0)
            support_penalty = OUT_OF_SUPPORT_PENALTY * abs(member_rewards.mean(0)) * out_of_support
            rewards = rewards - self.caution * (
                disagreement + support_penalty + self._compute_selection_penalty(result)
            )
        return rewards

    def _compute_selection_penalty(self, result: StepResult) -> np.ndarray | float:
        """Return the (slate, users) loss of expected reward if the correction is one standard deviation stronger."""
        if self.fitted.selection is None or result.selection_features is None:
            return 0.0
        probabilities = result.selection_features.new_tensor(result.probabilities.mean(0, keepdims=True))
        uncertainty = self.fitted.selection.simulation.uncertainty
        lower_probabilities = compute_lower_probabilities(probabilities, result.selection_features, uncertainty)
        outcome_means = None if result.outcome_means is None else result.outcome_means.mean(0, keepdims=True)
        differences = (probabilities - lower_probabilities).cpu().numpy()
        return self.fitted.compute_expected_reward(differences, outcome_means)[0]

    def _get_observations(self) -> Any:
        state = self.episode_batch.state.cpu().numpy()
        observations = state.copy().T if self.copy else state.T
        if not self.observes_mask:
            return observations
        return {"action_mask": self.action_masks().astype(np.float32), "observations": observations}


class UserEnv(gymnasium.Env):
    """One simulated user. `options` are the keywords of `UserVectorEnv`."""

    def __init__(self, simulator: Simulator | PathLike, **options: Any) -> None:
        self.batch = UserVectorEnv(simulator, num_envs=1, **options)
        self.simulator = self.batch.simulator
        self.fitted = self.batch.fitted
        self.observation_space = self.batch.single_observation_space
        self.action_space = self.batch.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.batch.np_random = self.np_random
        observations, info = self.batch.reset()
        return _select_first(observations), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, batch_info = self.batch.step_episodes(action)
        info = {"item": batch_info["item"][0], "feedback": batch_info["feedback"][0]}
        if names := self.fitted.vocabulary.outcome_names:
            info["outcomes"] = {name: batch_info["outcomes"][name][0] for name in names}
        return _select_first(observations), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def action_masks(self) -> np.ndarray:
        return self.batch.action_masks()[0]


def _select_first(observations: Any) -> Any:
    return {key: rows[0] for key, rows in observations.items()} if isinstance(observations, dict) else observations[0]
