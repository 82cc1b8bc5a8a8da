"""n-step returns, and a replay buffer that stays on the device of its samples."""

import numpy as np
import torch
from torch import Tensor

type Arrays = dict[str, np.ndarray]
type Batch = dict[str, Tensor]
"""Rows of a replay buffer, or transitions with the columns that `ReplayBuffer.sample` describes."""


def compute_n_step_returns(
    reward: np.ndarray, is_transition: np.ndarray, terminated: np.ndarray, done: np.ndarray, n_step: int, gamma: float
) -> Arrays:
    """Compute each step's return over up to `n_step` steps, stopping at the end of the episode or the fragment.

    All arrays are (steps, envs). `is_transition` is False where a step only reset the environment, and `done` is True
    where an episode terminated or was truncated.

    Returns:
        reward: The discounted sum of the rewards.
        discount: The coefficient of the bootstrapped value: `gamma ** n_step_length`, or 0 after a termination.
        n_step_length: The number of rewards in the sum; 0 where `is_transition` is False.
    """
    step_count = len(reward)
    n_step_return = np.zeros(reward.shape, np.float32)
    discount = np.ones(reward.shape, np.float32)
    n_step_length = np.zeros(reward.shape, np.int64)
    is_accumulating = is_transition.copy()
    for offset in range(min(n_step, step_count)):
        current = slice(0, step_count - offset)
        future = slice(offset, step_count)
        step_discount = np.where(terminated[future], 0.0, gamma)
        n_step_return[current] += np.where(is_accumulating[current], discount[current] * reward[future], 0)
        discount[current] *= np.where(is_accumulating[current], step_discount, 1)
        n_step_length[current] += is_accumulating[current]
        is_accumulating[current] &= ~done[future]
    return {"reward": n_step_return, "discount": discount, "n_step_length": n_step_length}


class ReplayBuffer:
    """A ring buffer with one row per observation.

    A transition's next observation is `n_step_length` rows later, so each observation is stored once. A row whose
    `n_step_length` is 0 is never sampled, and serves only as a next observation.
    """

    NEXT_OBSERVATION_COLUMNS = ("state", "candidates", "candidate_mask")
    OMITTED_COLUMNS = ("candidates", "candidate_mask", "n_step_length")
    """The columns of a transition's first row that no loss reads."""

    def __init__(self, capacity: int, seed: int | None) -> None:
        self.capacity = capacity
        self.rng = np.random.default_rng(seed)
        self.columns: Batch = {}
        self.added_row_count = 0
        self.transition_indices = torch.zeros(0, dtype=torch.int64)

    def add_rows(self, fragment: Batch) -> None:
        """Append the rows of `fragment`. The capacity is raised, if necessary, to hold the first one."""
        row_count = len(fragment["n_step_length"])
        if not self.columns:
            self.capacity = max(self.capacity, row_count)
            for name, column in fragment.items():
                self.columns[name] = column.new_zeros((self.capacity, *column.shape[1:]))
        # The oldest rows are overwritten first, so a transition is removed before its next observation.
        offsets = torch.arange(row_count, device=fragment["n_step_length"].device)
        indices = (self.added_row_count + offsets) % self.capacity
        for name, column in fragment.items():
            self.columns[name].index_copy_(0, indices, column)
        self.added_row_count += row_count
        self.transition_indices = self.columns["n_step_length"].nonzero().flatten()

    def sample(self, size: int) -> Batch:
        """Sample `size` transitions uniformly, with replacement. The columns from `ArrayRunner` are:

        state, next_state     (size, state_size)
        slate                 (size, slate, feature_size), the features of the items that were shown
        reward, discount      (size,), from `compute_n_step_returns`
        next_candidates       (size, candidates, feature_size); for DDPG, the actor's anchors
        next_candidate_mask   (size, candidates), False for padding
        """
        draws = self.transition_indices.new_tensor(self.rng.integers(len(self.transition_indices), size=size))
        indices = self.transition_indices[draws]
        next_indices = (indices + self.columns["n_step_length"][indices]) % self.capacity
        batch = {
            name: column.index_select(0, indices)
            for name, column in self.columns.items()
            if name not in self.OMITTED_COLUMNS
        }
        for name in self.NEXT_OBSERVATION_COLUMNS:
            batch[f"next_{name}"] = self.columns[name].index_select(0, next_indices)
        return batch
