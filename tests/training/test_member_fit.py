"""Members that are trained in separate processes, against one trainer."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from scripts import load_example

from recsimu.models.registry import MODELS
from recsimu.runtime import map_over_cluster
from recsimu.settings import Settings
from recsimu.simulation.fitting import fit_dataset
from recsimu.training.dataset import prepare_dataset
from recsimu.training.member_fit import train_members
from recsimu.training.trainer import Trainer
from recsimu.worlds.catalog import WORLDS


@pytest.fixture(scope="module")
def session_log():
    return WORLDS["leaving"](seed=0, items=30).log(60, steps=30)


@pytest.fixture(scope="module", autouse=True)
def attention_plugin():
    with patch.dict(MODELS._entries):
        yield load_example("attention_model")


def map_sequentially(function, jobs, shared):
    return [function(shared, job) for job in jobs]


@pytest.mark.parametrize("model", ["gan", "attention"])
def test_separate_members_equal_those_of_one_trainer(session_log, model):
    """Without adversarial steps, no member depends on the generator, so the results differ only by rounding."""
    dataset = prepare_dataset(session_log)
    settings = Settings(model=model, members=3, passes=0.5, game_share=1e-9, device="cpu")
    expected = Trainer(dataset, settings)
    while expected.round < expected.rounds:
        expected.run_round()
    trainer = Trainer(dataset, settings)
    train_members(trainer, map_sequentially)

    assert trainer.step_count == expected.step_count
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), atol=2e-3, rtol=0)
    states, expected_states = (each.discriminator_optimizer.state_dict()["state"] for each in (trainer, expected))
    torch.testing.assert_close(states, expected_states, atol=1e-3, rtol=0)


def test_fit_in_ray_tasks_equals_the_same_jobs_in_one_process(ray_running, session_log, monkeypatch):
    monkeypatch.setattr("recsimu.features.fitting.MIN_DISTRIBUTED_EVENTS", 0)
    monkeypatch.setattr("recsimu.training.member_fit.MIN_DISTRIBUTED_EXAMPLES", 0)
    job_counts = []

    def count_and_map(function, jobs, shared):
        job_counts.append(len(jobs))
        return map_over_cluster(function, jobs, shared)

    dataset = prepare_dataset(session_log, validation=0.0, parallel_map=count_and_map)
    expected_dataset = prepare_dataset(session_log, validation=0.0)
    np.testing.assert_allclose(dataset.tables, expected_dataset.tables, atol=1e-5)
    np.testing.assert_allclose(dataset.exposure.items, expected_dataset.exposure.items, atol=1e-5)

    settings = Settings(members=2, passes=2, device="cpu")
    probabilities, expected_probabilities = (
        fit_dataset(session_log, dataset, settings, None, None, parallel_map=parallel_map).predict_proba(session_log)
        for parallel_map in (count_and_map, map_sequentially)
    )
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-4)
    assert job_counts == [10, 2]
