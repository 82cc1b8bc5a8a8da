"""The search over an agent's hyperparameters."""

import pytest

import tune
from recsimu.app.agent_search import resolve_agent_space, select_best_index
from recsimu.errors import InputError
from rllib_agents import DQNConfig
from rllib_agents.hyperparameters import configure_hyperparameters
from tune.random_search import sample_points


@pytest.mark.parametrize(
    ("returns", "expected_index"),
    [([10, 10.1, 9.9, 10.05], 0), ([10, 10.1, 9.9, 9, 11, 10.5], 4), ([9, 10, 10, 10.1], 0)],
)
def test_winner_must_beat_the_default_by_more_than_the_seed_noise(returns, expected_index):
    assert select_best_index(returns) == expected_index


def test_more_trials_extend_the_same_points():
    entries = resolve_agent_space("dqn", {"n_step": 2, "tau": tune.uniform(0.01, 0.1)})
    points = sample_points(entries, 5, seed=0)
    assert points[:2] == sample_points(entries, 2, seed=0)
    assert points[0].keys() == {"gamma", "lr", "n_step", "hidden_dim", "tau"}
    assert {point["n_step"] for point in points} == {2}
    assert len({point["tau"] for point in points}) == 5


def test_hyperparameters_reach_the_config():
    config = DQNConfig()
    configure_hyperparameters(config, {"lr": 0.1, "n_step": 5, "hidden_dim": 16})
    assert (config.lr, config.n_step, config.model_config["hidden_dims"]) == (0.1, 5, [16, 8])


@pytest.mark.parametrize(
    ("space", "message"), [({"gama": 0.5}, "no keyword 'gama'"), ({"hidden_dim": 0.5}, "must be an integer")]
)
def test_invalid_entry_is_rejected(space, message):
    with pytest.raises(InputError, match=message):
        resolve_agent_space("dqn", space)
