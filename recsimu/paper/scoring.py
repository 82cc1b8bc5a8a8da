"""A trained model's predictions and ranking scores on held-out events, each from its user's earlier events only."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.features.observer import Observer
from recsimu.features.state_batch import StateBatch
from recsimu.paper.models import Predictor, Recommender
from recsimu.paper.split import ExperimentSplit
from recsimu.training.dataset import Dataset

ENCODING_CHUNK_SIZE = 16_384
MIN_BATCH_SIZE = 16
MAX_BATCH_SIZE = 512
MAX_PAIRS_PER_BATCH = 4_000_000


def iterate_state_batches(
    observer: Observer,
    histories: Histories,
    positions: np.ndarray,
    events: np.ndarray,
    batch_size: int = MAX_BATCH_SIZE,
) -> Iterator[tuple[np.ndarray, StateBatch]]:
    """Yield batches of `events`, with the state before each event's slate.

    `positions` holds the slate position of every event in `histories`.
    """
    for chunk_start in range(0, len(events), ENCODING_CHUNK_SIZE):
        chunk_events = events[chunk_start : chunk_start + ENCODING_CHUNK_SIZE]
        users = np.searchsorted(histories.offsets, chunk_events, side="right") - 1
        slate_starts = chunk_events - positions[chunk_events]
        state_batch = observer.observe(histories, users, slate_starts)
        for batch_start in range(0, len(chunk_events), batch_size):
            batch = slice(batch_start, batch_start + batch_size)
            yield chunk_events[batch], state_batch[batch]


def get_slate_positions(observer: Observer, positions: np.ndarray, dataset: Dataset) -> Tensor | None:
    """Return `(1, events)` positions, clipped to the slate size of `dataset`, or None if it has no slates."""
    slate_size = dataset.log_statistics.slate_size
    if slate_size == 1:
        return None
    return observer.to_index_tensor(np.minimum(positions, slate_size - 1))[None]


@torch.no_grad()
def predict_events(model: Predictor, split: ExperimentSplit, events: np.ndarray) -> np.ndarray:
    """Return a `(2, events)` array: the scores, and the probabilities of a positive."""
    dataset = split.dataset
    predictions = []
    for batch_events, state_batch in iterate_state_batches(model.observer, dataset.histories, dataset.slot, events):
        items = model.observer.to_index_tensor(dataset.histories.item[batch_events])
        positions = get_slate_positions(model.observer, dataset.slot[batch_events], dataset)
        predictions.append(torch.stack(model.predict(state_batch, items, positions)))
    return torch.cat(predictions, dim=1).cpu().numpy()


@torch.no_grad()
def score_held_out_lists(model: Recommender, split: ExperimentSplit) -> np.ndarray:
    """Return a score for each of `split.ordering_events`, from the state before the first event of its user's list."""
    dataset = split.dataset
    users = split.users[split.ordering_events]
    items = dataset.histories.item[split.ordering_events]
    _, list_starts = np.unique(users, return_index=True)
    first_events = split.ordering_events[list_starts]

    scores = np.empty(len(users), dtype=np.float32)
    for events, state_batch in iterate_state_batches(model.observer, dataset.histories, dataset.slot, first_events):
        batch_users = split.users[events]
        entries = slice(np.searchsorted(users, batch_users[0]), np.searchsorted(users, batch_users[-1], side="right"))
        unique_items, item_indices = np.unique(items[entries], return_inverse=True)
        score_matrix = model.score_items(state_batch, model.observer.to_index_tensor(unique_items)).cpu().numpy()
        scores[entries] = score_matrix[np.searchsorted(batch_users, users[entries]), item_indices]
    return scores


@torch.no_grad()
def compute_catalog_ranks(model: Recommender, split: ExperimentSplit, events: np.ndarray) -> np.ndarray:
    """Return the 1-based rank of each event's item among all items. Tied items get their mean rank."""
    dataset = split.dataset
    observer = model.observer
    catalog = np.delete(np.arange(len(dataset.vocabulary)), PADDING_INDEX)
    batch_size = int(np.clip(MAX_PAIRS_PER_BATCH // len(catalog), MIN_BATCH_SIZE, MAX_BATCH_SIZE))

    ranks = [np.empty(0)]
    batches = iterate_state_batches(observer, dataset.histories, dataset.slot, events, batch_size)
    for batch_events, state_batch in batches:
        scores = model.score_items(state_batch, observer.to_index_tensor(catalog))
        logged_columns = observer.to_index_tensor(np.searchsorted(catalog, dataset.histories.item[batch_events]))
        logged_scores = scores.gather(1, logged_columns[:, None])
        # Both comparisons are False for NaN, so that NaN scores count as ties.
        higher_minus_lower = (scores > logged_scores).sum(1) - (scores < logged_scores).sum(1)
        ranks.append((len(catalog) + 1 + higher_minus_lower.cpu().numpy()) / 2)
    return np.concatenate(ranks)


def compute_ranking_metrics(
    users: np.ndarray, is_relevant: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the average precision and the NDCG of each user's list, ranked by descending score.

    The inputs are `(events,)` arrays sorted by user. scikit-learn returns only the mean over users, which cannot be
    resampled.
    """
    _, list_starts, list_indices = np.unique(users, return_index=True, return_inverse=True)
    # A stable order would give tied items their logged order, which would score as a perfect imitation of it.
    tie_breakers = np.random.default_rng(0).random(len(users))
    relevance = is_relevant[np.lexsort((tie_breakers, -scores, users))].astype(np.float64)
    ranks = np.arange(len(users)) - list_starts[list_indices] + 1
    discounts = compute_rank_discount(ranks)

    def sum_per_list(values: np.ndarray) -> np.ndarray:
        return np.bincount(list_indices, weights=values)

    cumulative_relevance = relevance.cumsum()
    relevance_before_list = (cumulative_relevance - relevance)[list_starts]
    precisions = (cumulative_relevance - relevance_before_list[list_indices]) / ranks
    relevant_counts = sum_per_list(relevance)
    ideal_dcg = sum_per_list(np.where(ranks <= relevant_counts[list_indices], discounts, 0))
    return sum_per_list(relevance * precisions) / relevant_counts, sum_per_list(relevance * discounts) / ideal_dcg


def compute_rank_discount(ranks: np.ndarray) -> np.ndarray:
    """Return the DCG discount of 1-based `ranks`. It equals the NDCG if only one item is relevant."""
    return 1 / np.log2(ranks + 1)
