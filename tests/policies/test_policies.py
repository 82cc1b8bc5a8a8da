import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from simulators import build_histories, create_policy, get_simulator

import recsimu
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.errors import InputError
from recsimu.policies.registry import get_policy_names

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")

POLICY_KINDS = get_policy_names()
DETERMINISTIC_KINDS = [kind for kind in POLICY_KINDS if kind != "logger"]


@pytest.mark.parametrize("log_type", ["repeats", "no repeats", "paper"])
@pytest.mark.parametrize("kind", POLICY_KINDS)
class TestContract:
    @pytest.fixture(autouse=True)
    def set_up_policy(self, kind, log_type):
        simulator = get_simulator(log_type)
        self.policy = create_policy(kind, simulator)
        self.histories = build_histories(simulator)
        self.ids = simulator.item_ids
        self.has_repeats = simulator.fitted.log_statistics.has_repeats

    def get_eligible_items(self, history):
        return set(self.ids) - (set() if self.has_repeats else {item for item, _ in history})

    @pytest.mark.parametrize("k", [1, 10])
    def test_returns_k_distinct_eligible_items(self, k):
        for history, slate in zip(self.histories, self.policy.recommend(self.histories, k=k), strict=True):
            assert len(set(slate)) == len(slate) == k
            assert set(slate) <= self.get_eligible_items(history)

    def test_returns_all_eligible_items_if_k_exceeds_the_catalog(self):
        for history, slate in zip(self.histories, self.policy.recommend(self.histories, k=10_000), strict=True):
            assert sorted(slate) == sorted(self.get_eligible_items(history))

    def test_applies_a_shared_exclude_filter(self):
        slates = self.policy.recommend(self.histories, k=5, exclude=[*self.ids[:80], "never seen"])
        assert all(len(slate) == 5 and set(slate) <= set(self.ids[80:]) for slate in slates)

    def test_applies_per_history_exclude_filters(self):
        first = self.policy.recommend(self.histories, k=5)
        for before, after in zip(first, self.policy.recommend(self.histories, k=5, exclude=first), strict=True):
            assert len(after) == 5 and not set(before) & set(after)

    def test_applies_the_allowed_filter(self):
        slates = self.policy.recommend(self.histories, k=5, allowed={*self.ids[-4:], "new"}, exclude=self.ids[-1:])
        assert all(sorted(slate) == sorted(self.ids[-4:-1]) for slate in slates)
        assert self.policy.recommend(self.histories, allowed=[]) == [[]] * len(self.histories)

    def test_accepts_an_empty_batch_and_empty_histories(self):
        assert self.policy.recommend([]) == []
        assert [len(slate) for slate in self.policy.recommend([[], []], k=3)] == [3, 3]

    def test_save_and_pickle_round_trip(self, tmp_path):
        self.policy.save(tmp_path)
        copies = recsimu.load_policy(tmp_path), pickle.loads(pickle.dumps(self.policy))
        expected = self.policy.recommend(self.histories, k=5)
        assert [copy.recommend(self.histories, k=5) for copy in copies] == [expected, expected]


@pytest.mark.parametrize("log_type", ["repeats", "no repeats"])
@pytest.mark.parametrize("kind", DETERMINISTIC_KINDS)
def test_recommendations_are_independent_of_the_batch(kind, log_type, monkeypatch):
    policy = create_policy(kind, get_simulator(log_type))
    histories = build_histories(get_simulator(log_type))
    unbatched = [policy.recommend([history], k=3)[0] for history in histories]
    assert policy.recommend(histories, k=3) == unbatched
    monkeypatch.setattr("recsimu.models.action_mask.MAX_BLOCK_USERS", 3)
    assert policy.recommend(histories, k=3) == unbatched


def test_single_history_encoding_matches_batch_encoding(simulator):
    observer = simulator.observer
    for history in build_histories(simulator):
        encoded = simulator.fitted.vocabulary.encode([history])
        unbatched = observer.observe_single(
            observer.to_index_tensor(encoded.item), observer.to_index_tensor(encoded.feedback)
        )
        torch.testing.assert_close(unbatched.state, observer.observe(encoded).state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", POLICY_KINDS)
class TestCatalogLargerThanTheIndex:
    @pytest.fixture(autouse=True)
    def set_up_policy(self, kind, simulator):
        policy = create_policy(kind, simulator)
        config = {"max_indexed_items": 40, "sample_count": 40}
        self.policy = policy.from_weights(policy.fitted, policy.get_weights(), config)
        self.ids = simulator.item_ids
        self.histories = build_histories(simulator)
        self.indexed_ids = [self.ids[row - 1] for row in self.policy.index.items.tolist() if row != PADDING_INDEX]
        self.unindexed_ids = sorted(set(self.ids) - set(self.indexed_ids))

    def test_retrieves_allowed_items_outside_the_index(self):
        for allowed in (
            self.unindexed_ids[:3],
            self.unindexed_ids[:3],
            [self.indexed_ids[0], *self.unindexed_ids[5:7]],
        ):
            slates = self.policy.recommend(self.histories, k=3, allowed=allowed)
            assert all(sorted(slate) == sorted(allowed) for slate in slates)

    def test_falls_back_to_other_items_if_the_index_is_excluded(self):
        for exclude in (self.indexed_ids, [self.indexed_ids] * len(self.histories)):
            slates = self.policy.recommend(self.histories, k=5, exclude=exclude)
            assert all(len(set(slate) & set(self.unindexed_ids)) == 5 for slate in slates)

    def test_returns_the_whole_catalog_for_a_large_k(self):
        assert all(sorted(slate) == sorted(self.ids) for slate in self.policy.recommend(self.histories, k=500))


def test_popular_ranks_by_total_logged_reward(simulator):
    (slate,) = create_policy("popular", simulator).recommend([[]], k=10)
    item_reward_totals = dict(zip(simulator.item_ids, simulator.fitted.item_reward_totals[1:], strict=True))
    assert [item_reward_totals[item] for item in slate] == sorted(item_reward_totals.values(), reverse=True)[:10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "at least 1"),
        ({"exclude": "i1"}, "not one string"),
        ({"allowed": "i1"}, "not one string"),
        ({"exclude": [["i1"], ["i2"]]}, "one list for each"),
        ({"histories": [[("i1", "adored")]]}, "Unknown feedback"),
        ({"histories": [["i100"]]}, "pairs"),
    ],
)
def test_an_invalid_request_is_an_input_error(simulator, arguments, message):
    with pytest.raises(InputError, match=message):
        create_policy("greedy", simulator).recommend(**{"histories": [[]]} | arguments)


@pytest.mark.parametrize("kind", POLICY_KINDS)
def test_a_saved_policy_holds_no_histories(kind, simulator, log, tmp_path):
    create_policy(kind, simulator).save(tmp_path)
    arrays = safetensors.numpy.load_file(tmp_path / "arrays.safetensors")
    per_user_or_event = {log.users, log.users + 1, log.events}
    assert not [name for name, array in arrays.items() if per_user_or_event & set(np.shape(array))]
    text = "".join(path.read_text() for path in tmp_path.glob("*.json"))
    assert not any(f'"{user}"' in text for user in log.user_ids.to_pylist())


def test_serving_imports_no_ray(simulator, tmp_path):
    create_policy("ddpg", simulator).save(tmp_path)
    program = "import sys, recsimu; recsimu.load_policy(sys.argv[1]).recommend([[]]); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, tmp_path], timeout=120).returncode == 0
