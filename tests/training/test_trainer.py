"""The schedule of training steps, and batch prefetching."""

import threading
from collections import defaultdict
from itertools import islice

import pytest
import torch

from recsimu.settings import Settings
from recsimu.training.dataset import prepare_dataset
from recsimu.training.trainer import MIN_CACHED_PASSES, StepKind, Trainer, prefetch_items


@pytest.fixture(scope="module")
def dataset(world):
    return prepare_dataset(world.log(100, steps=30))


def test_prefetching_changes_no_score_or_weight(dataset):
    def train_model(prefetch):
        trainer = Trainer(dataset, Settings(members=2, passes=2, rounds=4, device="cpu"), prefetch=prefetch)
        scores = [trainer.train_round() for _ in range(trainer.rounds)]
        return scores, trainer.finalize_model().state_dict()

    expected_scores, expected_weights = train_model(prefetch=False)
    scores, weights = train_model(prefetch=True)
    assert scores == expected_scores
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_cached_encodings_equal_fresh_ones(dataset):
    def load_batches(passes):
        trainer = Trainer(dataset, Settings(members=2, passes=passes, device="cpu"))
        return list(islice(trainer.stream, 4 * trainer.batches.examples // trainer.batch_size))

    for cached, fresh in zip(load_batches(MIN_CACHED_PASSES), load_batches(MIN_CACHED_PASSES / 2), strict=True):
        torch.testing.assert_close(cached.state_batch.state, fresh.state_batch.state, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(cached.profile, fresh.profile, atol=1e-5, rtol=1e-4)


def test_prefetching_propagates_an_exception_and_stops_its_thread():
    def generate_items():
        yield from (1, 2)
        raise OSError("out of items")

    threads_before = set(threading.enumerate())
    items = prefetch_items(generate_items(), buffer_size=5)
    assert [next(items), next(items)] == [1, 2]
    with pytest.raises(OSError, match="out of items"):
        next(items)
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.parametrize(
    ("unsupervised", "final_kind"), [(True, StepKind.ADVERSARIAL), (False, StepKind.DISCRIMINATOR_PRETRAINING)]
)
def test_rounds_pretrain_both_networks_before_adversarial_training(dataset, monkeypatch, unsupervised, final_kind):
    settings = Settings(members=1, passes=5, game_share=0.5, unsupervised=unsupervised, device="cpu")
    trainer = Trainer(dataset, settings, prefetch=True)
    kinds_by_round = defaultdict(set)
    monkeypatch.setattr(trainer, "step", lambda batch, kind: kinds_by_round[trainer.round].add(kind))
    for _ in range(trainer.rounds):
        trainer.run_round()
    assert list(kinds_by_round.values()) == [
        {StepKind.IMITATION},
        *[{StepKind.SUPERVISED, StepKind.DISCRIMINATOR_PRETRAINING}] * 2,
        *[{StepKind.SUPERVISED, final_kind}] * 7,
    ]


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (StepKind.IMITATION, {"generator"}),
        (StepKind.SUPERVISED, {"discriminator"}),
        (StepKind.DISCRIMINATOR_PRETRAINING, {"discriminator"}),
        (StepKind.SUPERVISED_WITH_IMITATION, {"discriminator", "generator"}),
        (StepKind.ADVERSARIAL, {"discriminator", "generator"}),
    ],
)
def test_each_step_kind_updates_only_its_networks(dataset, paper, kind, expected):
    trainer = Trainer(dataset, Settings(paper=paper, n=5, device="cpu"))
    initial = {name: weights.clone() for name, weights in trainer.model.named_parameters()}
    trainer.step(next(trainer.stream), kind)
    changed = [name for name, weights in trainer.model.named_parameters() if not torch.equal(weights, initial[name])]
    assert {name.partition(".")[0] for name in changed} == expected


def test_the_adversarial_loss_does_not_train_item_embeddings(dataset):
    trainer = Trainer(dataset, Settings(members=1, device="cpu"))
    discriminator = trainer.model.discriminator
    batch = next(trainer.stream)
    _, fake = discriminator.classify_action(batch.encode_users(discriminator), batch.compute_logged_candidates(), None)
    fake.logsumexp(1).sum().backward()
    assert discriminator.user_tower.input_layer.weight.grad.any()
    assert discriminator.item_tower.input_layer.weight.grad is None
