"""The item tables, and the thread pool that fits them."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

from recsimu.data.log import FeedbackLabels
from recsimu.features import exposure, fitting
from recsimu.features.embedding_layout import ITEM_BIAS_COLUMN, UNIT_EMBEDDING
from recsimu.features.item_embeddings import Events, ItemEstimator

USER_COUNT = 200
ITEM_COUNT = 60
EVENT_COUNT = 20_000
CLICK_RATES = np.linspace(0.1, 0.7, ITEM_COUNT)


@pytest.fixture(autouse=True)
def short_exposure_fit(monkeypatch):
    monkeypatch.setattr(exposure, "TRAINING_STEPS", 5)


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    items = rng.integers(1, ITEM_COUNT, size=EVENT_COUNT)
    return Events(
        user=np.sort(rng.integers(USER_COUNT, size=EVENT_COUNT)),
        item=items,
        feedback=(rng.random(EVENT_COUNT) < CLICK_RATES[items]).astype(np.int8),
        slot=np.zeros(EVENT_COUNT, np.int8),
        session_ended=None,
    )


def fit_models(events, tokens=None):
    return fitting.fit_item_models(
        events,
        [np.arange(EVENT_COUNT) % 4 == fold for fold in range(4)],
        user_count=USER_COUNT,
        item_count=ITEM_COUNT,
        classes=FeedbackLabels(("skip", "click"), (0, 1)),
        tokens=tokens,
    )


def test_every_table_has_unit_embeddings_and_recovers_the_click_rates(events):
    tables, _ = fit_models(events)
    assert len(tables) == 5
    for table in tables:
        np.testing.assert_allclose(np.linalg.norm(table[:, UNIT_EMBEDDING], axis=1), [0] + [1] * 59, atol=1e-5)
        assert np.corrcoef(table[1:, ITEM_BIAS_COLUMN], CLICK_RATES[1:])[0, 1] > 0.95


def test_a_folds_labels_change_only_the_scale_of_its_item_biases(events):
    is_first_fold = np.arange(EVENT_COUNT) % 4 == 0
    leaked_events = replace(events, feedback=np.where(is_first_fold, events.item % 2, events.feedback))
    biases = fit_models(events)[0][..., ITEM_BIAS_COLUMN]
    leaked_biases = fit_models(leaked_events)[0][..., ITEM_BIAS_COLUMN]
    correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(biases, leaked_biases, strict=True)]
    assert correlations.pop(1) == pytest.approx(1)
    assert max(correlations) < 0.9


def test_results_do_not_depend_on_the_worker_count(monkeypatch, events):
    tokens = sparse.random_array((ITEM_COUNT, 30), density=0.2, format="csr", dtype=np.float32, rng=0)
    results = []
    for core_count in (1, 8):
        monkeypatch.setattr(os, "process_cpu_count", lambda core_count=core_count: core_count)
        tables, exposure_model = fit_models(events, tokens)
        results.append((tables.tobytes(), exposure_model.users.tobytes(), exposure_model.items.tobytes()))
    assert results[0] == results[1]


def test_workers_run_concurrently_on_one_torch_thread_each(monkeypatch, events):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 5)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    all_tables_started = threading.Barrier(5, timeout=60)
    thread_counts = []
    estimate_items = ItemEstimator.estimate_items

    def record_thread_count(estimator, fold_events):
        all_tables_started.wait()
        thread_counts.append(torch.get_num_threads())
        return estimate_items(estimator, fold_events)

    monkeypatch.setattr(ItemEstimator, "estimate_items", record_thread_count)
    initial_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fit_models(events)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(initial_thread_count)
    assert thread_counts == [1] * 5


def test_a_workers_error_reaches_the_caller_and_leaves_no_thread(monkeypatch, events):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(ItemEstimator, "estimate_items", raise_memory_error)
    with pytest.raises(MemoryError):
        fit_models(events)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("recsimu-fit")]


@pytest.mark.parametrize(("event_count", "expected"), [(100_000, 16), (11_000_000, 2), (200_000_000, 1)])
def test_the_memory_budget_limits_the_worker_count(monkeypatch, event_count, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert fitting.get_worker_count(event_count=event_count, user_count=50_000, item_count=10_000) == expected
