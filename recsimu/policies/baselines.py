"""The policies that need no reinforcement learning."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask
from recsimu.models.base import NegativeSampler, SampledItems
from recsimu.models.bundle import ModelBundle
from recsimu.models.candidate_index import MASKED_SCORE, CandidateIndex, is_unmasked, select_top_k
from recsimu.models.gan import create_torch_generator
from recsimu.policies.base import BuiltInPolicy
from recsimu.policies.candidates import CandidateGenerator
from recsimu.simulation.slate_builder import Slates, get_ranking_length


class Popular(BuiltInPolicy):
    """Ranks items by their total reward in the log."""

    kind = "popular"

    def __init__(self, fitted: ModelBundle, *, config: Mapping[str, Any] | None = None) -> None:
        self._reward_totals = fitted.rewards.new_tensor(fitted.item_reward_totals)
        super().__init__(fitted, config=config)

    def _set_index(self, index: CandidateIndex) -> None:
        super()._set_index(index)
        # The position in the index breaks ties, because ONNX has no stable sort.
        sort_keys = self.fitted.item_reward_ranks[index.items].long() * len(index.items) + index.position_ranks
        self.scores = sort_keys.argsort().argsort() + index.padding_scores

    def rank_candidates(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        # Without per-user exclusions, all users get the same slate.
        row_count = len(state_batch) if action_mask.differs_by_user else 1
        scores = self.index.apply_mask(self.scores.repeat(row_count, 1), action_mask)
        count = get_ranking_length(k, action_mask)
        positions = self.index.select_top_positions(scores, count)
        items = self.index.items[positions].expand(len(state_batch), -1)
        return Slates.from_scores(items, self._reward_totals[items])


class BehaviorCloningPolicy(BuiltInPolicy):
    """Samples items from the generator, which is a model of the logging policy."""

    kind = "logger"
    is_deterministic = False

    def __init__(self, fitted: ModelBundle, seed: int = 0, *, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(fitted, config=config)
        self.random = create_torch_generator(fitted.rewards, seed)

    def with_seed(self, seed: int) -> Self:
        policy = copy.copy(self)
        policy.random = create_torch_generator(self.fitted.rewards, seed)
        return policy

    def fork_random_state(self) -> Self:
        policy = copy.copy(self)
        policy.random = self.random.clone_state()
        return policy

    @property
    def scores_per_user(self) -> int:
        return self.config.sample_count

    def rank_candidates(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        sample = self._sample_items(max(self.config.sample_count, 4 * k), action_mask.items)
        # A last, masked column absorbs the exclusions of items that are not in the sample.
        items = pad(sample.items, (0, 1), value=PADDING_INDEX)
        is_weightless = pad(sample.log_weight == -torch.inf, (0, 1), value=True)
        priorities = pad(self.fitted.model.generator.sample_priorities(state_batch, sample), (0, 1))
        priorities += torch.where(is_weightless, MASKED_SCORE, 0.0)
        if action_mask.pairs is not None:
            users, masked_items = action_mask.pairs
            columns = torch.searchsorted(sample.items, masked_items)
            priorities[users, torch.where(items[columns] == masked_items, columns, -1)] = MASKED_SCORE
        priorities = action_mask.fill_capped_and_unavailable(priorities, items, MASKED_SCORE)
        values, columns = select_top_k(priorities, min(get_ranking_length(k, action_mask), len(items)))
        return Slates.from_scores(torch.where(is_unmasked(values), items[columns], PADDING_INDEX), values)

    def _sample_items(self, size: int, is_excluded: Tensor | None) -> SampledItems:
        """Sample `size` of the items outside the (items,) mask, or return all of them if there are no more."""
        fitted = self.fitted
        if is_excluded is None and len(fitted.vocabulary) > size:
            return fitted.negative_sampler(size, self.random)
        items = torch.arange(1, len(fitted.vocabulary), device=fitted.rewards.device)
        if is_excluded is not None:
            items = items[~is_excluded[1:]]
            if len(items) > size:
                counts = (fitted.item_counts + 1).masked_fill(is_excluded, 0)
                return NegativeSampler(self.observer, counts)(size, self.random)
        return SampledItems(items, torch.zeros_like(items, dtype=torch.float32), self.random)


class Greedy(BuiltInPolicy):
    """The myopic policy: ranks the retrieved candidates by their predicted immediate reward."""

    kind = "greedy"

    def _set_index(self, index: CandidateIndex) -> None:
        super()._set_index(index)
        self.candidate_generator = CandidateGenerator(self.fitted, index, self.config)

    def rank_candidates(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        generator = self.candidate_generator
        candidates = generator.generate_candidates(state_batch, k, action_mask)
        ranking = candidates.rank_by(candidates.predicted_rewards, get_ranking_length(k, action_mask))
        return ranking._replace(scores=ranking.scores * generator.reward_scale)
