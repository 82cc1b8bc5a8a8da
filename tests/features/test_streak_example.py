"""The block in examples/streak_feature.py reaches training, saving, the environment, serving and the ONNX export."""

import gymnasium
import numpy as np
import pyarrow.csv
import pytest
import torch
from ray import cloudpickle
from scripts import load_example
from simulators import build_histories, create_policy, get_log

import recsimu
from recsimu.errors import InputError
from recsimu.features.registry import FEATURES
from recsimu.features.state_batch import StateBatch
from recsimu.policies.export import export
from recsimu.worlds.table import table_of

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")


@pytest.fixture(scope="module")
def simulator_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streak")
    pyarrow.csv.write_csv(table_of(get_log("leaving")), directory / "events.csv")
    load_example("streak_feature").main(directory / "events.csv", members=2, passes=1).save(directory / "simulator")
    return directory / "simulator"


@pytest.fixture(scope="module")
def streak_simulator(simulator_directory):
    return recsimu.load_simulator(simulator_directory)


def test_the_environment_updates_the_streak(streak_simulator):
    observer = streak_simulator.observer
    envs = gymnasium.make_vec("recsimu/User-v0", num_envs=50, simulator=streak_simulator)
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for _ in range(10):
        observations, *_ = envs.step(envs.action_space.sample())
        assert observations in envs.observation_space
        is_non_positive = observations[:, observer.feedback] < 0
        expected = np.cumprod(is_non_positive, axis=1).mean(1)
        np.testing.assert_allclose(observations[:, observer.profile.stop], expected, atol=1e-6)
    assert expected.any()


def test_the_session_end_head_reads_the_streak(streak_simulator):
    observer = streak_simulator.observer
    history = [(streak_simulator.item_ids[0], observer.classes.names[-1])]
    state = observer.observe(streak_simulator.fitted.vocabulary.encode([history])).state
    logits = []
    for streak in (0.0, 0.1):
        state[observer.block_slices["skip_streak"]] = streak
        state_batch = StateBatch(observer, state)
        candidates = state_batch.compute_candidate_features(torch.tensor([[2]]))
        logits.append(streak_simulator.fitted.model.session_end(state_batch, candidates, torch.tensor([0])))
    assert not torch.equal(*logits)


def test_predictions_depend_on_the_streak(streak_simulator, monkeypatch):
    log = get_log("leaving").select_users(np.arange(5))
    predictions = streak_simulator.predict(log)
    monkeypatch.setattr(
        streak_simulator.observer.blocks["skip_streak"], "compute_short_term_features", torch.zeros_like
    )
    assert not streak_simulator.predict(log).equals(predictions)


def test_an_exported_agent_matches_the_loaded_one(streak_simulator, tmp_path):
    create_policy("dqn", streak_simulator).save(tmp_path / "policy")
    policy = recsimu.load_policy(tmp_path / "policy")
    assert policy.observer.config.blocks == ("skip_streak",)
    export(policy, tmp_path / "served", k=5)
    server = load_example("serve_onnx").Server(tmp_path / "served")
    histories = build_histories(streak_simulator)
    assert [server.recommend(history) for history in histories] == policy.recommend(histories, k=5)


def test_a_pickle_carries_the_block_but_a_saved_model_needs_it_registered(streak_simulator, simulator_directory):
    pickled_simulator = cloudpickle.dumps(streak_simulator)
    del FEATURES._entries["skip_streak"]
    with pytest.raises(InputError, match=r"'skip_streak'.*--plugin"):
        recsimu.load_simulator(simulator_directory)
    assert cloudpickle.loads(pickled_simulator).observer.size == streak_simulator.observer.size
