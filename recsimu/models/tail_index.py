"""Approximate maximum inner product search over the items outside a `CandidateIndex`, with an inverted file.

The items form about √(2 · items) lists of similar keys. A query scores the lists' centroids, and then the items of its
best lists, so each user searches another part of the catalog.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.segment_ops import sum_weighted_rows
from recsimu.models.action_mask import ActionMask
from recsimu.models.candidate_index import MASKED_SCORE, cluster_vectors, extend_queries, is_unmasked, select_top_k

PROBE_COUNT = 2
"""The number of lists that a query searches."""


class TailIndex:
    def __init__(self, keys: Tensor, rows: Tensor, item_count: int) -> None:
        """`keys`, (dim, rows), belong to the `rows` of a vocabulary of `item_count`."""
        lists = cluster_vectors(keys.T.contiguous().cpu().numpy(), tree_depth=round(math.log2(2 * len(rows)) / 2))
        list_indices = [rows.new_tensor(indices) for indices in lists if len(indices)]
        self.list_count = len(list_indices)
        self.list_size = max(map(len, list_indices))
        self.probe_count = min(PROBE_COUNT, self.list_count)
        # The extra column is the padding. Its key has MASKED_SCORE in a row that every query multiplies by 1.
        indices = torch.nn.utils.rnn.pad_sequence(list_indices, batch_first=True, padding_value=len(rows))
        padded_keys = torch.block_diag(keys.T, keys.new_full((1, 1), MASKED_SCORE))
        self.centroids = torch.stack([keys[:, members].mean(1) for members in list_indices], 1)
        """(dim, lists)"""
        self.keys = padded_keys[indices].mT.flatten(0, 1).contiguous()
        """(lists * (dim + 1), list_size)"""
        self.items = pad(rows, (0, 1), value=PADDING_INDEX)[indices]
        """(lists, list_size)"""
        self.item_lists = rows.new_full((item_count,), self.list_count)
        """(items,) the list of each item, or `list_count` if it has none."""
        self.item_offsets = torch.zeros_like(self.item_lists)
        list_numbers, offsets = (self.items != PADDING_INDEX).nonzero().unbind(1)
        self.item_lists[self.items[list_numbers, offsets]] = list_numbers
        self.item_offsets[self.items[list_numbers, offsets]] = offsets

    def search_items(self, queries: Tensor, count: int, action_mask: ActionMask) -> tuple[Tensor, Tensor]:
        """Return the (users, up to count) best scores and unmasked items for (dim, users) `queries`, padded."""
        _, lists = select_top_k(queries.T @ self.centroids, self.probe_count)
        items = embedding(lists, self.items).flatten(1)
        row_count = len(queries) + 1
        key_rows = lists.view(-1, 1) * row_count + torch.arange(row_count, device=lists.device)
        weights = extend_queries(queries).repeat(1, self.probe_count).view(1, -1, row_count)
        (scores,) = sum_weighted_rows(self.keys, key_rows, weights)
        scores = self._apply_mask(scores.view_as(items), lists, items, action_mask)
        values, columns = select_top_k(scores, min(count, self.probe_count * self.list_size))
        return values, torch.where(is_unmasked(values), items.gather(1, columns), PADDING_INDEX)

    def _apply_mask(self, scores: Tensor, lists: Tensor, items: Tensor, action_mask: ActionMask) -> Tensor:
        """`scores` and `items` are (users, probe_count * list_size), and `lists` is (users, probe_count)."""
        if action_mask.items is not None:
            scores = scores.masked_fill(action_mask.items[items], MASKED_SCORE)
        scores = action_mask.fill_capped_and_unavailable(scores, items, MASKED_SCORE)
        if action_mask.pairs is not None:
            users, masked_items = action_mask.pairs
            is_probed = lists.index_select(0, users) == self.item_lists.index_select(0, masked_items)[:, None]
            pair_indices, probes = is_probed.nonzero().unbind(1)
            offsets = self.item_offsets[masked_items[pair_indices]]
            flat_indices = (users[pair_indices] * self.probe_count + probes) * self.list_size + offsets
            scores = scores.view(-1).index_fill_(0, flat_indices, MASKED_SCORE).view_as(scores)
        return scores
