import json
from dataclasses import replace

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import safetensors.numpy
from sklearn.metrics import roc_auc_score

import recsimu
from recsimu.app.cli import run_command
from recsimu.data.log import FeedbackLabels, Log
from recsimu.data.splits import compute_training_lengths, get_held_out_mask, select_training_events
from recsimu.errors import InputError
from recsimu.ingest.item_features import read_items
from recsimu.policies.baselines import Greedy
from recsimu.simulation.unknown_items import UnknownItemWarning


def build_planted_log(users=200, steps=40, items=40, seed=0, user_type_count=2):
    """Even users like even items, and odd users odd ones."""
    rng = np.random.default_rng(seed)
    item = rng.integers(items, size=(users, steps))
    clicked = rng.random(item.shape) < np.where(item % 2 == np.arange(users)[:, None] % user_type_count, 0.75, 0.1)
    ids = (pa.array([f"{kind}{n}" for n in range(count)]) for kind, count in (("u", users), ("i", items)))
    events = item.ravel().astype(np.int32), clicked.ravel().astype(np.int8)
    return Log(np.arange(users + 1) * steps, *events, *ids, FeedbackLabels(("skip", "click"), (0.0, 1.0)))


def fit_small_model(log, **settings):
    return recsimu.fit(log, **{"members": 1, "passes": 1, "rounds": 4} | settings)


@pytest.mark.parametrize("paper", [False, True])
def test_learns_a_planted_signal_and_is_calibrated(paper):
    """The paper's model needs thousands of steps to learn per-user preferences, so its log has one user type."""
    log = build_planted_log(user_type_count=1 if paper else 2)
    settings = {"paper": True, "passes": 4, "n": 5} if paper else {"passes": 5}

    test = get_held_out_mask(log, compute_training_lengths(log))
    probabilities = fit_small_model(select_training_events(log), rounds=10, **settings).predict_proba(log, test)[:, 1]
    assert roc_auc_score(log.feedback[test], probabilities) > 0.75
    assert probabilities.mean() == pytest.approx(log.feedback[test].mean(), abs=0.06)


def test_a_fit_is_reproducible_and_depends_on_every_setting():
    """β affects the predictions only through the sampled fakes, so the adversarial phase needs many steps."""
    log = build_planted_log(60)
    first = fit_small_model(log, passes=6).predict_proba(log)
    assert np.array_equal(first, fit_small_model(log, passes=6).predict_proba(log))
    for change in ({"seed": 1}, {"alpha": 0.1}, {"beta": 0.01}, {"lam": 1.0}, {"n": 5}, {"unsupervised": False}):
        assert not np.array_equal(first, fit_small_model(log, passes=6, **change).predict_proba(log)), change


def test_a_prediction_uses_earlier_events_only(simulator, log):
    subset = log.select_users(np.arange(20))
    prefixes = subset.select_users(np.arange(20), np.full(20, 30))
    flipped = replace(
        prefixes,
        feedback=np.where(prefixes.get_event_positions() == 29, prefixes.feedback == 0, prefixes.feedback).astype(
            np.int8
        ),
    )
    np.testing.assert_allclose(
        simulator.predict_proba(flipped), simulator.predict_proba(subset, subset.get_event_positions() < 30), atol=1e-5
    )


def test_save_and_load_round_trip_without_user_ids(simulator, log, tmp_path):
    simulator.save(tmp_path / "sim")
    subset = log.select_users(np.arange(10))
    assert recsimu.load_simulator(tmp_path / "sim").predict(subset).equals(simulator.predict(subset))
    saved = b"".join(path.read_bytes() for path in (tmp_path / "sim").glob("*.json"))
    assert f'"{log.user_ids[7].as_py()}"'.encode() not in saved


def test_histories_are_stored_under_their_format_1_keys(simulator, tmp_path):
    simulator.save(tmp_path)
    keys = {key for key in safetensors.numpy.load_file(tmp_path / "arrays.safetensors") if key.startswith("users.")}
    format_1_keys = {f"users.{name}" for name in ("offsets", "item", "feedback", "opens_step", "left", "is_test")}
    assert keys == format_1_keys | {"users.random_events"}


def test_predict_warns_about_unknown_items_at_the_caller(simulator, log):
    subset = log.select_users(np.arange(2))
    renamed = replace(subset, item_ids=pa.array([f"other-{item}" for item in subset.item_ids.to_pylist()]))
    with pytest.warns(UnknownItemWarning, match="log: 120 of 120 item ids") as caught:
        simulator.predict(renamed)
    assert [warning.filename for warning in caught] == [__file__]


def test_does_not_overwrite_other_files(simulator, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        simulator.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["simulator.json", "items.json", "arrays.safetensors"])
def test_a_truncated_file_is_reported_as_damaged(simulator, tmp_path, name):
    simulator.save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged"):
        recsimu.load_simulator(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(simulator, tmp_path):
    simulator.save(tmp_path)
    path = tmp_path / "simulator.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        recsimu.load_simulator(tmp_path)


def test_a_log_with_too_few_events_is_rejected():
    with pytest.raises(InputError, match="too small"):
        recsimu.fit(build_planted_log(users=4))


@pytest.mark.parametrize(("users", "steps", "items"), [(1, 400, 10), (300, 1, 10), (150, 2, 2), (3, 100, 40)])
def test_a_degenerate_log_gives_valid_probabilities(users, steps, items):
    log = build_planted_log(users, steps, items)
    probabilities = fit_small_model(log, members=2).predict_proba(log)
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("feature_row_count", [60, 50], ids=["in the fit", "added later"])
def test_item_features_embed_cold_start_items(feature_row_count, tmp_path):
    log = build_planted_log(300, items=60)
    known = log.item < 50
    offsets = np.append(0, np.cumsum(known))[log.offsets]
    features = pa.table({"item_id": log.item_ids, "kind": ["even", "odd"] * 30, "title": log.item_ids})
    training = replace(log, offsets=offsets, item=log.item[known], feedback=log.feedback[known])
    before = fit_small_model(training, items=read_items(features[:feature_row_count]), passes=4, rounds=10)
    before.save(tmp_path / "sim")
    Greedy(before.fitted).save(tmp_path / "greedy")
    pyarrow.csv.write_csv(features[45:], tmp_path / "new.csv")
    for name in ("sim", "greedy"):
        directory = str(tmp_path / name)
        assert run_command(["add-items", directory, str(tmp_path / "new.csv"), "--out", directory]) == 0

    after = recsimu.load_simulator(tmp_path / "sim")
    is_cold_start = ~known & (log.get_event_positions() >= 15)
    assert roc_auc_score(log.feedback[is_cold_start], after.predict_proba(log, is_cold_start)[:, 1]) > 0.8
    np.testing.assert_allclose(after.predict_proba(training), before.predict_proba(training), atol=1e-5)
    assert after.item_ids == after.fitted.titles == log.item_ids.to_pylist()
    likes_even = [(f"i{n}", "skip" if n % 2 else "click") for n in range(30)]
    assert recsimu.load_policy(tmp_path / "greedy").recommend([likes_even], allowed=["i57", "i58", "i59"]) == [["i58"]]
    env = gymnasium.make("recsimu/User-v0", simulator=after)
    env.reset(seed=0)
    assert env.step(59)[4]["item"] == 59


def test_new_items_require_features_from_the_fit(simulator):
    log = build_planted_log(60)
    new_items = pa.table({"item_id": ["new"], "colour": ["red"]})
    with pytest.raises(InputError, match="this fit had none"):
        simulator.with_items(new_items)
    features = read_items(pa.table({"item_id": log.item_ids, "kind": ["even", "odd"] * 20}))
    with pytest.raises(InputError, match="kind=even"):
        fit_small_model(log, items=features).with_items(new_items)
