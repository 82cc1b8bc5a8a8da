"""n-step returns and the replay buffer, against values computed by hand."""

import numpy as np
import pytest
import torch

from rllib_agents.replay_buffer import ReplayBuffer, compute_n_step_returns

REWARDS = [1.0, 2.0, 4.0, 8.0, 16.0]


def compute_returns(n_step, terminated_step=None, truncated_step=None):
    """Return the columns for one env with `REWARDS` and γ = 0.5. The step after an episode's end is a reset."""
    steps = np.arange(len(REWARDS))[:, None]
    terminated = steps == terminated_step
    done = terminated | (steps == truncated_step)
    is_transition = ~np.roll(done, 1)
    columns = compute_n_step_returns(np.array(REWARDS)[:, None], is_transition, terminated, done, n_step, gamma=0.5)
    return [columns[name][:, 0].tolist() for name in ("reward", "discount", "n_step_length")]


@pytest.mark.parametrize(
    ("n_step", "expected"),
    [
        (1, [REWARDS, [0.5] * 5, [1] * 5]),
        (3, [[3, 6, 12, 16, 16], [0.125, 0.125, 0.125, 0.25, 0.5], [3, 3, 3, 2, 1]]),
        (9, [[5, 8, 12, 16, 16], [0.03125, 0.0625, 0.125, 0.25, 0.5], [5, 4, 3, 2, 1]]),
    ],
)
def test_return_stops_after_n_steps_or_at_the_end_of_the_fragment(n_step, expected):
    assert compute_returns(n_step) == expected


def test_termination_stops_the_return_and_disables_bootstrapping():
    assert compute_returns(3, terminated_step=1) == [[2, 2, 0, 16, 16], [0, 0, 1, 0.25, 0.5], [2, 1, 0, 2, 1]]


def test_truncation_stops_the_return_and_keeps_bootstrapping():
    assert compute_returns(3, truncated_step=1) == [[2, 2, 0, 16, 16], [0.25, 0.5, 1, 0.25, 0.5], [2, 1, 0, 2, 1]]


def test_envs_are_independent():
    terminated = np.array([[True, False], [False, False]])
    is_transition = np.array([[True, True], [False, True]])
    columns = compute_n_step_returns(np.array([[1.0, 2.0], [0.0, 4.0]]), is_transition, terminated, terminated, 2, 0.5)
    assert columns["reward"].tolist() == [[1, 4], [0, 4]]


def create_fragment(first_row_id):
    """Return three transitions and a final observation. Each row's values are derived from its id."""
    row_ids = torch.arange(first_row_id, first_row_id + 4)
    return {
        "state": row_ids,
        "candidates": 10 * row_ids,
        "candidate_mask": row_ids % 2 == 0,
        "reward": -row_ids,
        "n_step_length": torch.tensor([2, 2, 1, 0]),
    }


def get_sampled_state_pairs(replay_buffer):
    batch = replay_buffer.sample(200)
    return set(zip(batch["state"].tolist(), batch["next_state"].tolist(), strict=True))


def test_sample_is_uniform_and_takes_next_columns_from_the_later_row():
    replay_buffer = ReplayBuffer(capacity=100, seed=0)
    replay_buffer.add_rows(create_fragment(0))
    batch = {name: column.numpy() for name, column in replay_buffer.sample(3000).items()}
    assert set(batch) == {"state", "reward", "next_state", "next_candidates", "next_candidate_mask"}
    np.testing.assert_array_equal(batch["reward"], -batch["state"])
    np.testing.assert_array_equal(batch["next_state"], np.array([2, 3, 3])[batch["state"]])
    np.testing.assert_array_equal(batch["next_candidates"], 10 * batch["next_state"])
    np.testing.assert_array_equal(batch["next_candidate_mask"], batch["next_state"] == 2)
    np.testing.assert_allclose(np.bincount(batch["state"]), [1000] * 3, rtol=0.1)


def test_oldest_rows_are_overwritten_and_next_indices_wrap_around():
    replay_buffer = ReplayBuffer(capacity=6, seed=0)
    replay_buffer.add_rows(create_fragment(0))
    replay_buffer.add_rows(create_fragment(4))
    assert get_sampled_state_pairs(replay_buffer) == {(2, 3), (4, 6), (5, 7), (6, 7)}


def test_capacity_grows_to_hold_one_fragment():
    replay_buffer = ReplayBuffer(capacity=2, seed=0)
    replay_buffer.add_rows(create_fragment(0))
    assert get_sampled_state_pairs(replay_buffer) == {(0, 2), (1, 3), (2, 3)}
