"""Exact maximum inner product search over the most frequent items, with results that are diverse over topics."""

import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.embedding_layout import UNIT_EMBEDDING
from recsimu.models.action_mask import ActionMask

MAX_INDEXED_ITEMS = 16_384
"""In a larger catalog, the index holds this many items: those with the most logged events."""
CLUSTER_TREE_DEPTH = 5
"""Items form 2^CLUSTER_TREE_DEPTH clusters of similar embeddings, so the best items of each are a diverse set."""
MIN_TOPIC_SIMILARITY = 0.5
"""Unlike a cluster, a topic has any size. Its items have about this cosine with its center, or more."""
MAX_TOPIC_COUNT = 64
ITEM_CHUNK_SIZE = 65_536
MASKED_SCORE = -1e30
TIER_SCORE_GAP = 100.0
"""Larger than the difference between any two unmasked scores."""


class ClusterTopK(NamedTuple):
    """The best items of each cluster, best first. Both tensors are (users, clusters, depth)."""

    scores: Tensor
    positions: Tensor


class CandidateIndex:
    """A fixed list of items in equally sized clusters. Scores are (users, positions).

    The clusters are interleaved, so that their maxima are one vectorized reduction. Each ends with at least one padding
    position, which holds PADDING_INDEX and scores MASKED_SCORE.
    """

    def __init__(
        self,
        item_embeddings: Tensor,
        event_counts: np.ndarray,
        max_items: int = MAX_INDEXED_ITEMS,
        tree_depth: int = CLUSTER_TREE_DEPTH,
    ) -> None:
        self._item_embeddings = item_embeddings
        self._event_counts = event_counts
        self.max_items = max_items
        self.tree_depth = tree_depth
        rows = _sort_by_count(event_counts)[:max_items]
        self.is_complete = len(rows) == len(item_embeddings) - 1
        """Whether the index holds the whole catalog."""
        self.unrestricted: CandidateIndex | None = None
        """In a result of `prioritize_items`, the index that it was made from."""

        unit_embeddings = item_embeddings[rows, UNIT_EMBEDDING]
        self._topic_centers = _select_topic_centers(unit_embeddings)
        clusters = cluster_vectors(unit_embeddings.cpu().numpy().astype(np.float64), tree_depth)
        self.cluster_count = len(clusters)
        self.cluster_size = max(map(len, clusters)) + 1
        items = np.full((self.cluster_count, self.cluster_size), PADDING_INDEX)
        for cluster_items, cluster in zip(items, clusters, strict=True):
            cluster_items[: len(cluster)] = rows[cluster]
        self._set_items(torch.tensor(items.T.ravel(), device=item_embeddings.device))
        self._cluster_starts = torch.arange(self.cluster_count, device=self.items.device)[:, None]
        self.position_ranks = self.items.new_tensor(np.arange(items.size).reshape(items.shape).T.ravel())
        """(positions,) their order by cluster, and then within it."""
        self.padding_position = len(self.items) - 1
        is_padding = self.items == PADDING_INDEX
        self.padding_scores = torch.where(is_padding, MASKED_SCORE, 0.0)
        self.item_positions = self.items.new_full((len(item_embeddings),), self.padding_position)
        """(items,) the position of each item, or `padding_position` if it is not indexed."""
        self.item_positions[self.items[~is_padding]] = torch.nonzero(~is_padding)[:, 0]

    def _set_items(self, items: Tensor) -> None:
        self.items = items
        """(positions,) rows of the vocabulary."""
        self.unit_embeddings = self._item_embeddings.index_select(0, items)[:, UNIT_EMBEDDING].contiguous()
        """(positions, dim)"""
        self.topics = (self.unit_embeddings @ self._topic_centers.T).argmax(1)
        """(positions,)"""

    def with_parameters(self, max_items: int, tree_depth: int) -> CandidateIndex:
        """Return an index of the same catalog with these parameters: `self` if it already has them."""
        has_same_items = max_items == self.max_items or (self.is_complete and max_items >= len(self._event_counts))
        if has_same_items and tree_depth == self.tree_depth:
            return self
        return CandidateIndex(self._item_embeddings, self._event_counts, max_items, tree_depth)

    def prioritize_items(self, is_allowed: Tensor) -> CandidateIndex:
        """Return an index of the same size that prefers the items of the (items,) mask, most frequent first.

        It uses only tensor operations, so that an exported graph builds the same index.
        """
        popularity_ranks, cluster_ranks, positions = self._catalog_order
        priorities = torch.where(is_allowed[1:], popularity_ranks, popularity_ranks + len(popularity_ranks))
        rows = priorities.topk(len(positions), largest=False, sorted=False).indices + 1
        rows = rows[cluster_ranks[rows].argsort()]
        index = copy.copy(self)
        index.unrestricted = self
        index._set_items(torch.zeros_like(self.items).scatter(0, positions, rows))
        index.item_positions = torch.full_like(self.item_positions, self.padding_position).scatter(0, rows, positions)
        return index

    @cached_property
    def _catalog_order(self) -> tuple[Tensor, Tensor, Tensor]:
        """Ranks by event count, (items - 1,); ranks by cluster, (items,); and the positions that are not padding.

        An item that is not indexed ranks after the indexed items of the cluster with the nearest centroid.
        """
        unit_embeddings = self._item_embeddings[:, UNIT_EMBEDDING]
        clusters = self.items.view(self.cluster_size, self.cluster_count).T
        centroids = torch.stack([unit_embeddings[cluster[cluster != PADDING_INDEX]].mean(0) for cluster in clusters])
        nearest_clusters = torch.cat(
            [torch.cdist(chunk, centroids).argmin(1) for chunk in unit_embeddings.split(ITEM_CHUNK_SIZE)]
        )
        cluster_ends = (nearest_clusters + 1) * self.cluster_size - 1
        is_indexed = self.item_positions != self.padding_position
        sort_keys = torch.where(is_indexed, self.position_ranks[self.item_positions], cluster_ends)
        positions = self.position_ranks.argsort()
        popularity_ranks = self.items.new_tensor(_sort_by_count(self._event_counts)).argsort()
        return (
            popularity_ranks,
            sort_keys.argsort(stable=True).argsort(),
            positions[self.items[positions] != PADDING_INDEX],
        )

    def build_keys(self, vectors: Tensor) -> Tensor:
        """Append a bias row to `vectors`, (dim, positions), so that the matrix product itself masks the padding."""
        return torch.cat([vectors, self.padding_scores[None]])

    def score_items(self, queries: Tensor, keys: Tensor, action_mask: ActionMask) -> Tensor:
        """Return masked (users, positions) scores for `queries`, (dim, users), and `keys` from `build_keys`."""
        return self.apply_mask(extend_queries(queries) @ keys, action_mask)

    def apply_mask(self, scores: Tensor, action_mask: ActionMask) -> Tensor:
        """Return `scores` with MASKED_SCORE for the excluded items. `scores` may be modified in place."""
        if action_mask.items is not None:
            scores = scores + torch.where(action_mask.items.index_select(0, self.items), MASKED_SCORE, 0.0)
        if action_mask.pairs is not None:
            users, items = action_mask.pairs
            # One flat index is several times faster than advanced indexing with two.
            flat_indices = self.item_positions.index_select(0, items).add_(users, alpha=len(self.items))
            scores = scores.view(-1).index_fill_(0, flat_indices, MASKED_SCORE).view_as(scores)
        return action_mask.fill_capped_and_unavailable(scores, self.items, MASKED_SCORE)

    def search_clusters(self, scores: Tensor, depth: int) -> ClusterTopK:
        """Return the `depth` best positions of each cluster, or all if it has fewer."""
        scores = scores.view(-1, self.cluster_size, self.cluster_count).transpose(1, 2)
        if depth == 1 and not torch.jit.is_tracing():
            # Pooling is torch's only argmax that is vectorized on the CPU.
            pooled = max_pool2d(scores.mT[:, None].permute(0, 3, 1, 2), (1, self.cluster_size), return_indices=True)
            values, offsets = (tensor[:, :, 0] for tensor in pooled)
        else:
            values, offsets = select_top_k(scores, min(depth, self.cluster_size))
        return ClusterTopK(values, torch.add(self._cluster_starts, offsets, alpha=self.cluster_count))

    def merge_clusters(
        self, cluster_top_k: ClusterTopK, count: int, cluster_quota: int | None = None, topic_count: int = 0
    ) -> Tensor:
        """Return the (users, up to count) best positions, or `padding_position` where too few are unmasked.

        The best position of each of the `topic_count` best topics comes first. With `cluster_quota`, the others are
        taken in tiers: that many from every cluster before more from any.
        """
        scores, positions = cluster_top_k
        depth = int(scores.shape[2])
        if topic_count:
            is_topic_best = self._flag_topic_best(scores[..., 0], positions[..., 0], topic_count)
            scores = scores + pad(is_topic_best[..., None] * TIER_SCORE_GAP, (0, depth - 1))
        if cluster_quota is not None and cluster_quota < depth:
            tiers = (torch.arange(depth, device=scores.device) / cluster_quota).floor()
            scores = scores - tiers * TIER_SCORE_GAP
        values, order = scores.flatten(1).topk(min(count, self.cluster_count * depth))
        return torch.where(is_unmasked(values), positions.flatten(1).gather(1, order), self.padding_position)

    def select_top_positions(self, scores: Tensor, count: int) -> Tensor:
        """Return the (users, count) best positions, or `padding_position` where too few are unmasked."""
        return self.merge_clusters(self.search_clusters(scores, depth=count), count)

    def _flag_topic_best(self, scores: Tensor, positions: Tensor, topic_count: int) -> Tensor:
        """Flag the best of the (users, clusters) `positions` in each of the `topic_count` best topics.

        A user's favorite topic can fill many clusters and lead by any margin, so neither clusters nor a penalty on the
        scores would leave a policy another topic to switch to.
        """
        topics = gather_values(self.topics, positions)
        all_topics = torch.arange(len(self._topic_centers), device=scores.device)
        if torch.jit.is_tracing():
            # ONNX Runtime cannot infer the shapes in an exported `scatter_reduce`.
            topic_scores = torch.where(topics[:, :, None] == all_topics, scores[:, :, None], MASKED_SCORE).amax(1)
        else:
            topic_scores = scores.new_full((len(scores), len(all_topics)), MASKED_SCORE)
            topic_scores.scatter_reduce_(1, topics, scores, "amax")
        min_scores = topic_scores.topk(min(topic_count, len(all_topics))).values[:, -1:]
        return scores >= topic_scores.gather(1, topics).maximum(min_scores)


def extend_queries(queries: Tensor) -> Tensor:
    """Map (dim, users) to (users, dim + 1), with a last column of 1 for the bias row of the keys."""
    return pad(queries, (0, 0, 0, 1), value=1.0).T


def is_unmasked(scores: Tensor) -> Tensor:
    return scores > MASKED_SCORE / 2


def gather_values(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]` for a one-dimensional table, without the overhead of advanced indexing."""
    return table.index_select(0, indices.flatten()).view(indices.shape)


def select_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along the last axis, with a faster path for `count=1`."""
    if count > 1:
        return scores.topk(count)
    if scores.is_cuda or torch.jit.is_tracing():
        return scores.max(-1, keepdim=True)
    # NumPy's argmax is vectorized, and torch's is not.
    indices = torch.from_numpy(scores.numpy().argmax(-1, keepdims=True))
    return scores.gather(-1, indices), indices


def _sort_by_count(event_counts: np.ndarray) -> np.ndarray:
    """Return the rows of the known items, most frequent first."""
    return np.argsort(-event_counts[1:], kind="stable") + 1


def cluster_vectors(vectors: np.ndarray, tree_depth: int) -> list[np.ndarray]:
    """Split the rows of `vectors` `tree_depth` times at the median of each cluster's first principal component."""
    clusters = [np.arange(len(vectors))]
    for _ in range(tree_depth):
        halves = []
        for cluster in clusters:
            members = vectors[cluster]
            centered = members - members.sum(0) / max(len(cluster), 1)
            direction = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
            projections = centered @ direction * np.sign(direction.sum() or 1)
            halves += np.array_split(cluster[np.argsort(projections, kind="stable")], 2)
        clusters = halves
    return clusters


def _select_topic_centers(unit_embeddings: Tensor) -> Tensor:
    """Leader clustering: in order, an item becomes a center unless it is similar to one. Return (topics, dim)."""
    centers: list[Tensor] = []
    while len(unit_embeddings) and len(centers) < MAX_TOPIC_COUNT:
        center, others = unit_embeddings[0], unit_embeddings[1:]
        centers.append(center)
        unit_embeddings = others[others @ center < MIN_TOPIC_SIMILARITY]
    return torch.stack(centers)
