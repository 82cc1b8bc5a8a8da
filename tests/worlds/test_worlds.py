"""Each built-in world has the dynamics and the logging policy that docs/worlds.md describes."""

import numpy as np
import pytest

from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED
from recsimu.errors import InputError
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.logger import Logger
from recsimu.worlds.mechanisms import Wear
from recsimu.worlds.outsiders import outside_policies
from recsimu.worlds.paper_shape import paper_shaped
from recsimu.worlds.table import table_of
from recsimu.worlds.tastes import PreferenceWorld
from recsimu.worlds.truth import true_values

for_every_world = pytest.mark.parametrize("name", WORLDS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_privileged_values(name):
    return true_values(WORLDS[name](), {}, episodes=100, insiders=("production", "myopic", "oracle"))


def compute_click_probability(world, users, item):
    click_probability, _ = world.compute_response_probabilities(users, np.array([[item]]))
    return click_probability.squeeze(1)


def serve_repeatedly(world, users, item, step_count, rng):
    """Show `item` to every user `step_count` times, and return each user's click count."""
    items = np.full((len(users["preferences"]), 1), item)
    click_counts = np.zeros(len(items), int)
    for _ in range(step_count):
        feedback, _ = world.serve_items(users, items, rng)
        click_counts += feedback.squeeze(1)
    return click_counts


@for_every_world
def test_log_is_determined_by_the_seed(name):
    table, same_seed_table, other_seed_table = (
        table_of(WORLDS[name](seed=seed).log(20, steps=30)) for seed in (1, 1, 2)
    )
    assert table.equals(same_seed_table)
    assert not table.equals(other_seed_table)


@for_every_world
def test_oracle_outperforms_the_logging_policy(name):
    values = compute_privileged_values(name)
    oracle_reward, production_reward = values["oracle"].reward_per_step, values["production"].reward_per_step
    # The logging policy of private_explored earns over 2/3 of the maximum reward of 1, so no policy can add 50%.
    min_ratio = 1.25 if name == "private_explored" else 1.5
    assert oracle_reward > min_ratio * production_reward > 0.1


@for_every_world
def test_content_policies_outperform_the_random_policy(name):
    world = WORLDS[name]()
    values = true_values(world, outside_policies(world, world.log(200)), episodes=40, horizon=15, insiders=())
    best_content_reward = max(value.reward_per_step for policy, value in values.items() if "content" in policy)
    # Content does not predict the pair term of the private worlds.
    min_ratio = 1.5 if name.startswith("private") else 1.8
    rewards = np.array([best_content_reward, values["random"].reward_per_step])
    # A slate of `choice` gets at most one click, so what is proportional to its items' weights is the odds.
    best_content_rate, random_rate = rewards / (1 - rewards) if name == "choice" else rewards
    assert best_content_rate > min_ratio * random_rate


def test_reference_policies_accept_empty_histories_and_unknown_items(world, log):
    for policy in outside_policies(world, log).values():
        slates = policy.recommend([[], [("unknown item", "click")]], k=3)
        assert [len(set(slate)) for slate in slates] == [3, 3]


@pytest.mark.parametrize("name", ["shop", "wear", "mood", "drift"])
def test_inverse_propensity_weights_are_unbiased(name):
    log = WORLDS[name](items=20).log(1000, steps=40)
    # With exact propensities, every item's expected weight per event is 1.
    assert np.bincount(log.item, 1 / log.propensity) / log.events == pytest.approx(1, abs=0.2)


def test_oracle_outperforms_the_myopic_policy_in_shop():
    values = compute_privileged_values("shop")
    assert values["oracle"].reward_per_step > 1.25 * values["myopic"].reward_per_step


def test_purchases_are_rare_in_shop():
    log = WORLDS["shop"]().log(200)
    assert 0.01 < np.mean(log.feedback == log.classes.names.index("purchase")) < 0.05


def test_wear_affects_only_the_shown_item_and_decays(rng):
    world = WORLDS["wear"]()
    users = world.sample_users(50, rng)
    shown_item, unshown_item, filler_item = range(3)
    initial_shown = compute_click_probability(world, users, shown_item)
    initial_unshown = compute_click_probability(world, users, unshown_item)

    serve_repeatedly(world, users, shown_item, step_count=3, rng=rng)
    serve_repeatedly(world, users, filler_item, step_count=10, rng=rng)
    assert compute_click_probability(world, users, shown_item).mean() < 0.3 * initial_shown.mean()
    assert np.array_equal(compute_click_probability(world, users, unshown_item), initial_unshown)

    serve_repeatedly(world, users, filler_item, step_count=250, rng=rng)
    assert compute_click_probability(world, users, shown_item) == pytest.approx(initial_shown, abs=0.01)


def test_two_mechanisms_of_one_class_have_separate_states():
    def compute_worn_probability(mechanisms):
        world = PreferenceWorld(mechanisms, Logger(), items=50)
        rng = np.random.default_rng(0)
        users = world.sample_users(20, rng)
        serve_repeatedly(world, users, item=0, step_count=3, rng=rng)
        return compute_click_probability(world, users, item=0)

    # Wear is linear in `penalty`, so two instances equal one with the sum of their penalties.
    expected = compute_worn_probability([Wear(penalty=0.5)])
    np.testing.assert_allclose(compute_worn_probability([Wear(penalty=0.2), Wear(penalty=0.3)]), expected, atol=1e-6)


@pytest.mark.parametrize(("name", "affects_other_topics"), [("mood", True), ("drift", False)])
def test_clicks_affect_other_topics_in_mood_but_not_in_drift(name, affects_other_topics, rng):
    world = WORLDS[name]()
    users = world.sample_users(2000, rng)
    users["preferences"][:] = 0
    shown_item, same_topic_item = world.items.items_by_topic[0][25:27]
    other_topic_item = world.items.items_by_topic[1][25]
    click_counts = serve_repeatedly(world, users, shown_item, step_count=30, rng=rng)

    def compute_correlation(item):
        return np.corrcoef(click_counts, compute_click_probability(world, users, item))[0, 1]

    assert compute_correlation(same_topic_item) > 0.3
    assert (compute_correlation(other_topic_item) > 0.3) == affects_other_topics


def test_avoiding_clickbait_raises_session_reward_and_lowers_step_reward():
    values = compute_privileged_values("leaving")
    assert values["oracle"].reward_per_session > 1.4 * values["myopic"].reward_per_session
    assert values["oracle"].reward_per_step < values["myopic"].reward_per_step


def test_last_session_of_each_user_is_censored():
    log = WORLDS["leaving"]().log(50)
    assert np.array_equal(np.flatnonzero(log.session_ended == SESSION_CENSORED), log.offsets[1:] - 1)
    session_ids = table_of(log)["session"].to_numpy()
    assert np.array_equal(np.diff(session_ids), log.session_ended[:-1] != SESSION_CONTINUED)
    assert np.sum(log.session_ended == SESSION_ENDED) > 3 * log.users


def test_slates_have_distinct_items_and_position_bias():
    log = WORLDS["slates"](items=20).log(200, steps=20)
    assert (np.diff(np.sort(log.item.reshape(-1, 4))) > 0).all()
    clicks_by_position = np.bincount(log.slot, log.feedback)
    assert (np.diff(clicks_by_position) < 0).all()


def test_table_numbers_steps_per_user_and_slates_globally():
    log = WORLDS["slates"](items=20).log(2, steps=20)
    second_user_rows = table_of(log).slice(log.offsets[1], 5).to_pydict()
    assert second_user_rows["step"] == [0, 0, 0, 0, 1]
    assert second_user_rows["slate"] == [20, 20, 20, 20, 21]
    assert second_user_rows["position"] == [0, 1, 2, 3, 0]


def test_paper_shaped_log_is_long_tailed_with_five_impressions_per_item():
    world, log = paper_shaped(scale=0.01)
    impression_counts = np.bincount(log.item, minlength=len(world.item_ids))
    assert log.users == 2722
    assert len(impression_counts) == 13_553
    assert log.events == pytest.approx(110_000, rel=0.05)
    assert impression_counts.min() == 5
    assert impression_counts.max() > 30 * np.median(impression_counts)
    assert np.mean(1 / log.propensity) == pytest.approx(len(impression_counts), rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WORLDS["shop"](items=9), "items must be at least 10.*not 9"),
        (lambda: WORLDS["shop"]().log(users=0), "users and steps must be at least 1, not 0 and 100"),
        (lambda: true_values(WORLDS["shop"](), {}, horizon=0), "episodes and horizon .* not 500 and 0"),
        (lambda: paper_shaped(scale=0.0001), "scale must be at least 0.001, not 0.0001"),
    ],
)
def test_invalid_size_is_rejected_with_its_name_and_value(call, message):
    with pytest.raises(InputError, match=message):
        call()
