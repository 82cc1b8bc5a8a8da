"""Simulators of logs whose slates vary in size, and whose items compete for the click."""

from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import pytest

import recsimu
from recsimu.data.slate_sizes import compute_event_slate_sizes
from recsimu.data.splits import compute_training_lengths, get_held_out_mask, select_training_events
from recsimu.errors import InputError
from recsimu.evaluation.accuracy import accuracy
from recsimu.evaluation.action_selection import step_with_sizes
from recsimu.evaluation.fidelity import fidelity
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.worlds.choice import ChoiceWorld
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values


@cache
def fit_world(no_click_logit=2.0, slate_size=None, members=6):
    world = ChoiceWorld(no_click_logit=no_click_logit, max_slate_size=24, items=100)
    log = replace(world.log(200, steps=30), slate_size=slate_size)
    simulator = recsimu.fit(select_training_events(log), members=members, passes=2)
    return world, log, get_held_out_mask(log, compute_training_lengths(log)), simulator


def remove_competition(simulator):
    return replace(simulator, fitted=replace(simulator.fitted, slate_choice=None))


def test_predictions_use_the_real_slate(tmp_path):
    _, log, held_out_mask, simulator = fit_world()
    simulator.save(tmp_path / "simulator")
    probabilities = recsimu.load_simulator(tmp_path / "simulator").predict(log)["p_click"].to_numpy()
    assert np.add.reduceat(probabilities, np.flatnonzero(log.slot == 0)).max() < 1
    sizes = compute_event_slate_sizes(log.slot)
    for is_selected in (sizes <= 4, sizes >= 16):
        assert probabilities[is_selected].mean() == pytest.approx(log.feedback[is_selected].mean(), rel=0.15)
    assert simulator.predict_proba(log, log.slot == 1)[:, 1] == pytest.approx(probabilities[log.slot == 1], abs=1e-5)
    independent_loss = accuracy(remove_competition(simulator), log, held_out_mask).log_loss
    assert accuracy(simulator, log, held_out_mask).log_loss < independent_loss


def test_greedy_is_not_credited_with_the_sum_of_its_items():
    world, _, _, simulator = fit_world()
    policies = {"greedy": Greedy(simulator.fitted)}
    truth = true_values(world, policies, episodes=200, horizon=10, insiders=())["greedy"].reward_per_step
    row = recsimu.evaluate(simulator, policies, episodes=100, horizon=10).to_pylist()[0]
    assert row["reward_per_step"] == pytest.approx(truth, abs=0.12)
    assert row["gain"] > 0.05


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_environment_gives_at_most_one_click_at_the_expected_rate(backend):
    simulator = fit_world()[-1]
    env = gymnasium.make_vec("recsimu/User-v0", 1500, simulator=simulator, expected_reward=True, backend=backend)
    env.reset(seed=0)
    _, expected_rewards, _, _, info = env.step(np.tile([0, 1, 2, 3, 4, 0], (1500, 1)))
    assert info["feedback"].sum(1).max() == 1
    assert not info["feedback"][:, -1].any()
    assert info["feedback"].sum(1).mean() == pytest.approx(expected_rewards.mean(), abs=0.04)


def test_no_policy_gains_if_every_slate_gets_one_click():
    *_, simulator = fit_world(no_click_logit=-np.inf, slate_size=10, members=2)
    assert simulator.fitted.log_statistics.slate_size == 10
    policies = {"greedy": Greedy(simulator.fitted)}
    row = recsimu.evaluate(simulator, policies, episodes=50, horizon=5).to_pylist()[0]
    assert row["gain"] == pytest.approx(0, abs=0.01)
    assert recsimu.evaluate(remove_competition(simulator), policies, episodes=50, horizon=5)["gain"][0].as_py() > 0.3


def test_samples_and_fidelity_reproduce_the_log():
    world, log, held_out_mask, simulator = fit_world()
    # The clone of the logging policy lacks that policy's knowledge of the user, so it truly earns less.
    truths = true_values(world, {"clone": BehaviorCloningPolicy(simulator.fitted)}, 200, 20, insiders=("production",))
    clone_ratio = truths["clone"].reward_per_step / truths["production"].reward_per_step
    sampled = recsimu.read_log(recsimu.sample(simulator, users=300, steps=10), slate="slate")
    assert np.add.reduceat(sampled.feedback, np.flatnonzero(sampled.slot == 0)).max() == 1
    sizes, sampled_sizes = compute_event_slate_sizes(log.slot), compute_event_slate_sizes(sampled.slot)
    assert sampled_sizes.mean() == pytest.approx(sizes.mean(), rel=0.1)
    for low, high in ((2, 6), (12, 24)):
        expected = clone_ratio * log.feedback[(low <= sizes) & (sizes <= high)].mean()
        is_selected = (low <= sampled_sizes) & (sampled_sizes <= high)
        assert sampled.feedback[is_selected].mean() == pytest.approx(expected, rel=0.2)
    result = fidelity(simulator, log, held_out_mask)
    assert result.events == held_out_mask.sum()
    assert result.simulated.positive_rate == pytest.approx(clone_ratio * result.real.positive_rate, rel=0.2)


def test_a_step_with_varying_sizes_records_only_the_shown_items():
    simulator = fit_world()[-1]
    statistics = replace(simulator.fitted.log_statistics, has_repeats=False)
    simulator = replace(simulator, fitted=replace(simulator.fitted, log_statistics=statistics))
    episode_batch = EpisodeBatch(simulator, 2, "train", horizon=1)
    episode_batch.reset(np.random.default_rng(0), np.array([0, 1]), logged=np.array([0, 0]))
    items = np.arange(1, 21)[:, None].repeat(2, 1)
    step_with_sizes(episode_batch, lambda _: items, sizes=np.array([2, 20]))
    assert episode_batch.state_batch.get_recent_items(3).T.tolist() == [[2, 1, 0], [20, 19, 18]]
    assert episode_batch.history.find_repeats(items).sum(0).tolist() == [2, 20]


def test_slate_size_must_be_within_the_logged_sizes():
    table = table_of(ChoiceWorld(max_slate_size=8).log(20, steps=20))
    with pytest.raises(InputError, match="--slate-size must be within the log's slate sizes, from 2 to 8, not 9"):
        recsimu.fit(recsimu.read_log(table, slate="slate", slate_size=9))
