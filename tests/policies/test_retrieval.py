"""Candidates cover several topics and the whole catalog, and DDPG's action queries the index."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scripts import load_example
from simulators import build_histories, create_policy, get_simulator

import recsimu
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.config import LockoutRule
from recsimu.features.embedding_layout import UNIT_EMBEDDING, UNIT_EMBEDDING_DIM
from recsimu.models.action_mask import ActionMask
from recsimu.models.candidate_index import CandidateIndex
from recsimu.models.tail_index import TailIndex
from recsimu.policies.export import export
from recsimu.settings import Settings
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.fitting import fit_dataset
from recsimu.training.dataset import prepare_dataset
from recsimu.worlds.catalog import WORLDS

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")

Server = load_example("serve_onnx").Server


def observe_histories(simulator):
    return simulator.observer.observe(simulator.fitted.vocabulary.encode(build_histories(simulator)))


def test_candidates_cover_topics_however_far_the_best_one_leads():
    topics = torch.arange(401) % 4
    index = CandidateIndex(torch.eye(UNIT_EMBEDDING_DIM)[topics], np.ones(len(topics)))
    item_scores = 20.0 * topics + torch.arange(len(topics)) / len(topics)
    cluster_top_k = index.search_clusters((item_scores[index.items] + index.padding_scores)[None], depth=1)
    assert topics[index.items[index.merge_clusters(cluster_top_k, 4)]].tolist() == [[3, 3, 3, 3]]
    (items,) = index.items[index.merge_clusters(cluster_top_k, 4, topic_count=3)]
    assert items[:3].tolist() == [399, 398, 397]
    assert topics[items[3]] == 3


def test_tail_search_finds_each_users_best_unmasked_items():
    generator = torch.Generator().manual_seed(0)
    rows = torch.arange(10, 1010)
    keys = torch.nn.functional.normalize(torch.randn(2, len(rows), generator=generator), dim=0)
    queries = 100 * torch.randn(2, 50, generator=generator)
    tail_index = TailIndex(keys, rows, item_count=1010)
    expected_items = rows[(queries.T @ keys).topk(3).indices]

    def search_items(count, action_mask):
        return tail_index.search_items(queries, count, action_mask)[1]

    assert (search_items(3, ActionMask()) == expected_items).float().mean() > 0.9
    best_items, *other_items = search_items(3, ActionMask()).split(1, dim=1)
    assert torch.equal(search_items(2, ActionMask().with_user_items(best_items)), torch.cat(other_items, 1))
    assert (search_items(3, ActionMask(items=torch.arange(1010) % 2 == 0)) % 2 == 1).all()
    assert (search_items(3, ActionMask(items=torch.ones(1010, dtype=torch.bool))) == PADDING_INDEX).all()


@pytest.mark.parametrize(("event_count", "reaches_tail"), [(10**6, True), (1, False)])
def test_tail_items_are_candidates_only_with_enough_events(event_count, reaches_tail, tmp_path):
    simulator = get_simulator("repeats")
    fitted = replace(simulator.fitted, counts=np.full_like(simulator.fitted.counts, event_count))
    policy = create_policy("dqn", simulator)
    policy = policy.from_weights(fitted, policy.get_weights(), {"max_indexed_items": 70, "cluster_tree_depth": 3})
    with torch.inference_mode():
        items = policy.candidate_generator.retrieve_items(observe_histories(simulator), 1, ActionMask()).items
    assert torch.isin(items, policy.index.items, invert=True).any() == reaches_tail
    if reaches_tail:
        export(policy, tmp_path, k=3)
        server = Server(tmp_path)
        for history in build_histories(simulator):
            assert server.recommend(history) == policy.recommend([history], k=3)[0]


def test_candidates_include_items_that_rarely_end_a_session(tmp_path):
    world = WORLDS["leaving"](items=300)
    simulator = recsimu.fit(world.log(600, steps=60), members=1, passes=2)
    policy = create_policy("dqn", simulator)
    with torch.inference_mode():
        items = policy.candidate_generator.retrieve_items(observe_histories(simulator), 1, ActionMask()).items
    is_clickbait = np.array([False, *world.items.is_clickbait[[int(item[1:]) for item in simulator.item_ids]]])[items]
    retention_count = policy.config.retention_candidate_count
    assert is_clickbait[:, -retention_count:].mean() < 0.1 < is_clickbait[:, :-retention_count].mean()
    assert all(len(set(row) - {PADDING_INDEX}) == np.count_nonzero(row) for row in items.tolist())

    export(policy, tmp_path, k=3)
    for history in build_histories(simulator):
        assert Server(tmp_path).recommend(history) == policy.recommend([history], k=3)[0]


def test_ddpg_action_retrieves_items_that_are_not_anchors():
    simulator = get_simulator("repeats")
    agent = create_policy("ddpg", simulator)
    state_batch = observe_histories(simulator)
    unit_embeddings = simulator.observer.item_embeddings[:, UNIT_EMBEDDING]
    with torch.inference_mode():
        for direction in unit_embeddings[1:4]:
            decision = agent.compute_decision(
                state_batch, 1, ActionMask(), 100 * direction.expand(len(state_batch), -1)
            )
            queried_items = decision.candidates.items[:, -3:]
            assert (unit_embeddings[queried_items] @ direction).mean() > 0.4
            assert (queried_items[:, :, None] != decision.actor_candidates.items[:, None]).all(2).any()


def test_a_model_with_a_lockout_rule_runs_alike_in_onnx(log, tmp_path):
    rule = LockoutRule(threshold=2, window=6, duration=9, min_similarity=0.5, counts_positives=True)
    dataset = replace(prepare_dataset(log, validation=0.0), lockout=rule)
    simulator = fit_dataset(log, dataset, Settings(members=1, passes=0.3), items=None, on_round=None)
    assert simulator.observer.config.lockout == rule
    probabilities = []
    for backend in ("torch", "auto"):
        episode_batch = EpisodeBatch(simulator, 20, "train", horizon=5, backend=backend)
        episode_batch.reset(np.random.default_rng(0))
        probabilities.append(episode_batch.step(np.arange(1, 21)[None]).probabilities)
    np.testing.assert_allclose(*probabilities, atol=1e-5)

    policy = create_policy("ddpg", simulator)
    export(policy, tmp_path, k=1)
    server = Server(tmp_path)
    for history in build_histories(simulator):
        assert server.recommend(history) == policy.recommend([history])[0]
