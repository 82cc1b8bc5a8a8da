"""What every registered response model must do: the built-in ones, the example, and one with an adversarial head."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from custom_models import CUSTOM_MODEL_NAMES, register_custom_models
from scripts import load_example
from sklearn.metrics import roc_auc_score

import recsimu
from recsimu.models.registry import MODELS
from recsimu.policies.baselines import Greedy
from recsimu.policies.export import export
from recsimu.runtime import parallel_map
from recsimu.training.dataset import prepare_dataset
from recsimu.training.trainer import Trainer
from recsimu.worlds.catalog import WORLDS

MODEL_NAMES = [*MODELS, *CUSTOM_MODEL_NAMES]


@pytest.fixture(scope="module", autouse=True)
def custom_models():
    with register_custom_models():
        yield


@pytest.fixture(scope="module", params=MODEL_NAMES)
def settings(request):
    if request.param == "gru_gan":
        return recsimu.Settings(paper=True, n=5, passes=2, learning_rate=0.003, model_options={"hidden_dim": 32})
    return recsimu.Settings(model=request.param, members=2, n=5, passes=3)


@pytest.fixture(scope="module")
def trained(settings, log):
    return recsimu.fit(log, settings, device="cpu")


@pytest.fixture(scope="module")
def test_log(world):
    """Other users than the 400 of the fixture `log`."""
    return world.log(550, steps=60).select_users(np.arange(400, 550))


def create_histories(simulator):
    """An empty history, a short one, and one that is longer than the window."""
    names = simulator.fitted.vocabulary.classes.names
    events = [(simulator.item_ids[7 * index % 40], names[index % len(names)]) for index in range(80)]
    return [[], events[:3], events]


def encode_histories(simulator, members=slice(None)):
    state_batch = simulator.observer.observe(simulator.fitted.vocabulary.encode(create_histories(simulator)))
    return simulator.fitted.model.discriminator.build_context(state_batch, members)


def predict_items(simulator, context, items):
    """Return `(members, classes, items, users)`."""
    discriminator = simulator.fitted.model.discriminator
    candidates = context.state_batch.compute_candidate_features(items[:, None].repeat(1, len(context.state_batch)))
    return discriminator.predict_proba(discriminator.encode(context), candidates)


def test_predictions_are_calibrated_and_rank_the_events_of_new_users(trained, test_log):
    probabilities = trained.predict_proba(test_log)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    is_positive = test_log.feedback > test_log.classes.negative
    positive_probabilities = probabilities[:, test_log.classes.negative + 1 :].sum(1)
    assert positive_probabilities.mean() == pytest.approx(is_positive.mean(), abs=0.04)
    # The paper's model has no long-term profile, and reads only 5 events here. The standard error is below 0.01.
    min_auc = 0.53 if trained.fitted.settings.paper else 0.69
    assert roc_auc_score(is_positive, positive_probabilities) > min_auc


def test_a_prediction_does_not_depend_on_other_candidates_or_members(trained):
    items = torch.arange(1, 9)
    expected = predict_items(trained, encode_histories(trained), items)
    last_member = slice(len(expected) - 1, len(expected))
    actual = predict_items(trained, encode_histories(trained, last_member), items[2:3])
    torch.testing.assert_close(actual, expected[last_member, :, 2:3])
    assert len(expected) == 1 or not torch.allclose(expected[0], expected[1], atol=1e-3)


def test_simulation_limits_never_raise_the_probability_of_a_positive(trained):
    context = encode_histories(trained)
    items = torch.arange(1, 100)
    limited = predict_items(trained, replace(context, simulated=True), items)
    unlimited = predict_items(trained, context, items)
    positives = slice(trained.fitted.vocabulary.classes.negative + 1, None)
    assert (limited[:, positives].sum(1) <= unlimited[:, positives].sum(1) + 1e-6).all()
    torch.testing.assert_close(limited.sum(1), unlimited.sum(1))


def test_the_generator_keeps_learning_after_its_pretraining(settings, log):
    dataset = prepare_dataset(log.select_users(np.arange(100)), reserve=settings.corrects_selection)
    trainer = Trainer(dataset, settings.model_copy(update={"passes": 2.0}))
    scores = [trainer.train_round() for _ in range(trainer.rounds)]
    assert scores[-1].generator_loss < scores[0].generator_loss
    assert scores[-1].feedback_loss < scores[0].feedback_loss


def test_a_loaded_simulator_and_policy_give_identical_results(trained, test_log, tmp_path):
    trained.save(tmp_path / "simulator")
    loaded = recsimu.load_simulator(tmp_path / "simulator")
    np.testing.assert_array_equal(loaded.predict_proba(test_log), trained.predict_proba(test_log))
    policy = Greedy(trained.fitted)
    policy.save(tmp_path / "policy")
    histories = create_histories(trained)
    assert recsimu.load_policy(tmp_path / "policy").recommend(histories, k=5) == policy.recommend(histories, k=5)


def test_a_greedy_policy_beats_random_items_in_the_simulator(trained):
    envs = gymnasium.make_vec("recsimu/User-v0", 256, simulator=trained, horizon=10)
    envs.action_space.seed(0)
    envs.reset(seed=0)
    random_reward = np.mean([envs.step(envs.action_space.sample())[1] for _ in range(10)])
    table = recsimu.evaluate(trained, {"greedy": Greedy(trained.fitted)}, episodes=256, horizon=10)
    min_ratio = 1.1 if trained.fitted.settings.paper else 2.0
    assert table["reward_per_step"][0].as_py() > min_ratio * random_reward


def test_the_exported_graph_recommends_the_same_items(trained, tmp_path):
    policy = Greedy(trained.fitted)
    export(policy, tmp_path, k=3)
    server = load_example("serve_onnx").Server(tmp_path)
    histories = create_histories(trained)
    assert [server.recommend(history) for history in histories] == policy.recommend(histories, k=3)


def test_a_ray_worker_restores_the_model(trained, ray_running):
    def recommend_items(bundle, histories):
        return Greedy(bundle).recommend(histories, k=3)

    histories = create_histories(trained)
    [(recommendations, _)] = parallel_map(recommend_items, [histories], trained.fitted)
    assert recommendations == recommend_items(trained.fitted, histories)


@pytest.mark.parametrize("world_name", ["leaving", "slates"])
def test_sessions_and_slates_train_reproducibly_and_simulate(settings, world_name):
    log = WORLDS[world_name](seed=0, items=50).log(60, steps=15)
    first, second = (recsimu.fit(log, settings, passes=0.5, device="cpu") for _ in range(2))
    assert recsimu.sample(first, users=10, steps=4) == recsimu.sample(second, users=10, steps=4)
    np.testing.assert_array_equal(first.predict_proba(log), second.predict_proba(log))


def test_item_effects_are_removed_when_feedback_is_random(settings, log):
    if settings.members == 1:
        pytest.skip("A single member has no out-of-bag users.")
    log = log.select_users(np.arange(150))
    log = replace(log, feedback=np.random.default_rng(0).permutation(log.feedback))
    simulator = recsimu.fit(log, settings, device="cpu")
    probabilities = predict_items(simulator, encode_histories(simulator), torch.arange(1, 100))
    assert probabilities.std(2).max() < 0.005
    frequencies = np.bincount(log.feedback) / log.events
    np.testing.assert_allclose(simulator.predict_proba(log).mean(0), frequencies, atol=0.02)
