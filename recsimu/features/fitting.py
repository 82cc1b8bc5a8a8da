"""Fitting the item tables and the exposure model, concurrently.

The fits are independent, and spend their time in torch and NumPy calls that release the GIL. Each runs on one thread,
so the results do not depend on the number of workers.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from scipy import sparse

from recsimu.data.log import FeedbackLabels
from recsimu.features.context_table import rank_frequent_tokens
from recsimu.features.exposure import ExposureModel, fit_exposure
from recsimu.features.item_embeddings import Events, ItemEstimates, ItemEstimator, TableNormalizer
from recsimu.runtime.map_type import ParallelMap
from recsimu.runtime.threads import limit_threads

MEMORY_BUDGET_BYTES = 2**31
"""For the temporaries of all concurrent fits. A fit that needs more than half of it runs alone."""
FIT_BYTES_PER_EVENT = 80
FIT_BYTES_PER_ITEM_OR_USER = 800
MIN_DISTRIBUTED_EVENTS = 1_000_000
"""With fewer events, threads finish the fits before other processes have started."""


@limit_threads()
def fit_item_models(
    events: Events,
    folds: Sequence[np.ndarray],
    *,
    user_count: int,
    item_count: int,
    classes: FeedbackLabels,
    tokens: sparse.csr_array | None,
    parallel_map: ParallelMap | None = None,
) -> tuple[np.ndarray, ExposureModel]:
    """Return the item tables, `(1 + folds, items, columns)`, and the exposure model.

    The first table is fitted to all events, and each further one to the events outside its `(events,)` mask in
    `folds`. `tokens` is the `(items, tokens)` matrix of item features, if there are any. With `parallel_map`, each
    fit of a large log is a job of it rather than of a thread.
    """
    frequent_contexts = [] if events.context is None else rank_frequent_tokens(events.context).tolist()
    outcome_count = 0 if events.outcome_scores is None else events.outcome_scores.shape[1]
    estimator = ItemEstimator(item_count, classes, tokens, frequent_contexts, outcome_count)
    tables = np.empty((1 + len(folds), item_count, estimator.column_count), np.float32)

    def write_reference_table(estimates: ItemEstimates) -> TableNormalizer:
        normalizer = TableNormalizer(estimates, np.bincount(events.item, minlength=item_count))
        normalizer.write_table(estimates, tables[0])
        return normalizer

    if parallel_map is not None and len(events.item) >= MIN_DISTRIBUTED_EVENTS:
        jobs = [None, np.zeros(len(events.item), bool), *folds]
        exposure, estimates, *fold_estimates = parallel_map(_run_fit, jobs, (estimator, events, user_count, item_count))
        normalizer = write_reference_table(estimates)
        for estimates, table in zip(fold_estimates, tables[1:], strict=True):
            normalizer.write_table(estimates, table)
        return tables, exposure

    def fit_fold_table(fold_mask: np.ndarray, table: np.ndarray, reference_future: Future[TableNormalizer]) -> None:
        estimates = estimator.estimate_items(events.filter_events(~fold_mask))
        # Tasks start in the order of submission, so the reference fit is already running and this cannot deadlock.
        reference_future.result().write_table(estimates, table)

    cancelled = threading.Event()
    caller_thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(
        get_worker_count(event_count=len(events.item), user_count=user_count, item_count=item_count),
        thread_name_prefix="recsimu-fit",
        initializer=torch.set_num_threads,
        initargs=(1,),
    )
    try:
        # The longest task goes first.
        exposure_future = executor.submit(
            fit_exposure, events.user, events.item, user_count=user_count, item_count=item_count, cancelled=cancelled
        )
        reference_future = executor.submit(lambda: write_reference_table(estimator.estimate_items(events)))
        fold_futures = [
            executor.submit(fit_fold_table, fold_mask, table, reference_future)
            for fold_mask, table in zip(folds, tables[1:], strict=True)
        ]
        reference_future.result()
        for future in fold_futures:
            future.result()
        return tables, exposure_future.result()
    finally:
        # After an error or Ctrl-C, this waits only for the running tables and one step of the exposure fit.
        cancelled.set()
        executor.shutdown(cancel_futures=True)
        # The workers have also changed the default for threads that start later.
        torch.set_num_threads(caller_thread_count)


@limit_threads()
def _run_fit(shared: tuple[ItemEstimator, Events, int, int], excluded_mask: np.ndarray | None) -> Any:
    """Return the item estimates from the events outside `excluded_mask`, or the exposure model if that is None."""
    estimator, events, user_count, item_count = shared
    if excluded_mask is None:
        return fit_exposure(events.user, events.item, user_count=user_count, item_count=item_count)
    return estimator.estimate_items(events.filter_events(~excluded_mask))


def get_worker_count(*, event_count: int, user_count: int, item_count: int) -> int:
    """Return the number of concurrent fits that the available cores and MEMORY_BUDGET_BYTES allow."""
    fit_bytes = FIT_BYTES_PER_EVENT * event_count + FIT_BYTES_PER_ITEM_OR_USER * (user_count + item_count)
    return max(min(os.process_cpu_count() or 1, MEMORY_BUDGET_BYTES // fit_bytes), 1)
