import json
import pickle

import pytest
from simulators import build_histories

import recsimu
from recsimu.errors import InputError
from recsimu.policies.agents import DDPGAgent
from recsimu.policies.baselines import Greedy
from recsimu.storage.migrations import FORMAT_1_POLICY

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")


def test_format_1_has_a_value_for_every_hyperparameter(simulator):
    assert DDPGAgent(simulator.fitted).get_config().keys() - {"hidden_dims"} == FORMAT_1_POLICY.keys()


def test_a_saved_or_pickled_policy_keeps_its_config(simulator, tmp_path):
    config = {"max_indexed_items": 12, "cluster_tree_depth": 1, "top_candidate_count": 2}
    policy = Greedy(simulator.fitted, config=config)
    histories = build_histories(simulator)
    expected = policy.recommend(histories, k=3)
    assert expected != Greedy(simulator.fitted).recommend(histories, k=3)
    policy.save(tmp_path)
    assert json.loads((tmp_path / "policy.json").read_text())["policy"].items() >= config.items()
    for restored in (recsimu.load_policy(tmp_path), pickle.loads(pickle.dumps(policy))):
        assert restored.recommend(histories, k=3) == expected


def test_an_invalid_config_is_an_input_error(simulator):
    with pytest.raises(InputError, match=r"config\['max_indexed_items'\] = 0"):
        Greedy(simulator.fitted, config={"max_indexed_items": 0})
