"""Small versions of the sim-to-real benchmark: estimates for policies that did not generate the log."""

import pytest

import recsimu
from recsimu.policies.baselines import Greedy, Popular
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.figures import compute_sim_to_real_metrics
from recsimu.worlds.outsiders import outside_policies
from recsimu.worlds.truth import true_values

EPISODES = 150
HORIZON = 20


def compute_estimated_and_true_values(world_name):
    world = WORLDS[world_name](seed=0, items=100)
    log = world.log(700, steps=80)
    simulator = recsimu.fit(log, members=2, passes=3)
    policies = outside_policies(world, log) | {"greedy": Greedy(simulator.fitted), "popular": Popular(simulator.fitted)}
    estimates = recsimu.evaluate(simulator, policies, episodes=EPISODES, horizon=HORIZON)
    return estimates, true_values(world, policies, episodes=EPISODES, horizon=HORIZON)


@pytest.mark.parametrize("world_name", ["shop", "wear", "mood", "drift"])
def test_estimated_ranking_matches_the_true_ranking(world_name):
    estimates, truths = compute_estimated_and_true_values(world_name)
    metrics = compute_sim_to_real_metrics(estimates, truths, recommended=None)
    assert metrics["mean_error"] < 9
    assert metrics["pair_agreement"] > 0.85
    assert metrics["overclaim"] < 15


def test_estimated_session_lengths_match_the_true_lengths():
    estimates, truths = compute_estimated_and_true_values("leaving")
    for row in estimates.to_pylist():
        assert row["session_length"] == pytest.approx(truths[row["policy"]].session_length, rel=0.25), row["policy"]
