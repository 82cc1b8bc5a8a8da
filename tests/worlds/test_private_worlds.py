"""The worlds whose logging policy reads a private preference have the selection bias that docs/worlds.md describes."""

import tracemalloc

import numpy as np
import pytest
from scipy.stats import kstest

from recsimu.errors import InputError
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.outsiders import outside_policies
from recsimu.worlds.private import hash_to_normal
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values


def compute_uniform_truth(world, log):
    policies = {"random": outside_policies(world, log)["random"]}
    return true_values(world, policies, episodes=600, horizon=10, insiders=())["random"].reward_per_step


def test_pair_terms_are_standard_normal_and_have_no_low_rank_structure():
    seeds = np.random.default_rng(0).integers(2**64, size=(300, 1), dtype=np.uint64)
    terms = hash_to_normal(seeds, np.arange(300)[None])
    assert kstest(terms.ravel(), "norm").pvalue > 0.01
    # The spectral norm of a square matrix of independent standard normals is close to 2 * sqrt(size).
    assert np.linalg.norm(terms, 2) == pytest.approx(2 * 300**0.5, rel=0.03)


def test_preferences_persist():
    world = WORLDS["private"](items=50)
    rng = np.random.default_rng(0)
    users = world.sample_users(20, rng)
    all_items = np.arange(50)[None]
    initial_probabilities, _ = world.compute_response_probabilities(users, all_items)
    for _ in range(10):
        world.serve_items(users, world.select_logging_items(users, rng), rng)
    np.testing.assert_array_equal(world.compute_response_probabilities(users, all_items)[0], initial_probabilities)


@pytest.mark.parametrize("name", ["private", "private_bored", "private_explored"])
def test_logged_rate_exceeds_the_forced_rate_of_the_same_items(name):
    world = WORLDS[name]()
    log = world.log(600)
    impression_counts = np.bincount(log.item)
    is_logged = impression_counts > 0
    logged_rates = np.bincount(log.item, log.feedback)[is_logged] / impression_counts[is_logged]
    assert 0.3 < logged_rates.mean() - compute_uniform_truth(world, log) < 0.5


@pytest.mark.parametrize(("private_std", "expected_bias"), [(0.0, 0.0), (2.5, 0.18)])
def test_bias_remains_given_the_shared_preference(private_std, expected_bias):
    world = WORLDS["private"](private_std=private_std, logger_noise_std=6.0, popularity_weight=2.0)
    users = world.sample_users(200, np.random.default_rng(0))
    all_items = np.arange(2000)[None]
    probabilities, _ = world.compute_response_probabilities(users, all_items)
    shared_logits = WORLDS["private"](private_std=0.0).compute_base_logit(users, all_items)
    strata = np.digitize(shared_logits, np.quantile(shared_logits, np.arange(1, 20) / 20))
    is_in_pool = np.zeros(strata.shape, bool)
    np.put_along_axis(is_in_pool, users["pool"], True, axis=1)
    biases = [
        probabilities[is_in_pool & (strata == stratum)].mean() - probabilities[strata == stratum].mean()
        for stratum in range(20)
    ]
    assert np.mean(biases) == pytest.approx(expected_bias, abs=0.02)


def test_marked_rows_have_the_rate_of_the_uniform_policy():
    world = WORLDS["private_explored"]()
    log = world.log(1000)
    assert log.is_random.mean() == pytest.approx(0.05, abs=0.003)
    assert log.feedback[log.is_random].mean() == pytest.approx(compute_uniform_truth(world, log), abs=0.025)
    np.testing.assert_array_equal(table_of(log)["is_rand"], log.is_random)


@pytest.mark.parametrize("name", ["private", "private_bored"])
def test_log_has_no_marks_or_propensities(name):
    assert table_of(WORLDS[name]().log(2)).column_names == ["user_id", "step", "item_id", "feedback"]


def test_logging_policy_repeats_an_item_only_after_the_whole_pool():
    log = WORLDS["private"](items=100, pool_size=8).log(30, steps=16)
    first_pass, second_pass = np.unstack(np.sort(log.item.reshape(30, 2, 8)), axis=1)
    assert (np.diff(first_pass) > 0).all()
    np.testing.assert_array_equal(first_pass, second_pass)


def test_inverse_propensity_weights_recover_the_uniform_policy():
    world = WORLDS["private"](items=50, exploration_rate=0.3, logs_propensities=True)
    log = world.log(2000, steps=40)
    weights = 1 / (50 * log.propensity)
    assert weights.mean() == pytest.approx(1, abs=0.03)
    assert np.mean(weights * log.feedback) == pytest.approx(compute_uniform_truth(world, log), abs=0.025)


def test_memory_is_below_one_byte_per_pair():
    world = WORLDS["private"](items=20_000)
    tracemalloc.start()
    try:
        world.log(1000, steps=2)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1000 * 20_000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pool_size": 2001}, r"pool_size must be between 1 and items \(2000\), not 2001"),
        ({"exploration_rate": 5}, "exploration_rate must be between 0 and 1, not 5"),
        ({"private_std": 2.5, "logger_noise_std": -1}, "logger_noise_std must be at least 0, not 2.5 and -1"),
    ],
)
def test_invalid_keyword_is_rejected_with_its_name_and_value(keywords, message):
    with pytest.raises(InputError, match=message):
        WORLDS["private"](**keywords)
