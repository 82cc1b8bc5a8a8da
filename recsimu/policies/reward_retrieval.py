"""Retrieval scores for a reward with outcomes, which can rank items very differently from their positive rate."""

import torch
from torch import Tensor

from recsimu.data.context import UNKNOWN_TOKEN
from recsimu.features.context_table import INDICATOR_COLUMNS
from recsimu.features.item_embeddings import MAX_ITEM_CONTEXTS
from recsimu.features.state_batch import StateBatch
from recsimu.models.bundle import ModelBundle
from recsimu.models.candidate_index import MASKED_SCORE, TIER_SCORE_GAP, is_unmasked

MAX_ABS_REWARD = TIER_SCORE_GAP / 4
MIN_PROBABILITY = 1e-6


class RewardRetrieval:
    """Approximates the expected reward of all pairs of users and indexed items, at the cost of two matrix products.

    The probability of a positive is personal. An item's reward with and without a positive is that of the average user
    in the same context. The retrieved candidates are then scored exactly.
    """

    def __init__(self, fitted: ModelBundle, embeddings: Tensor, members: slice, reward_scale: float) -> None:
        """`embeddings` is `(columns, items)`, and `members` selects one member. Scores are in `reward_scale` units."""
        model = fitted.outcome_model
        assert model is not None
        contexts = _list_frequent_contexts(fitted)
        self.indicator_count = contexts.shape[1] - 1
        user_embedding = model.embed_users(model.mean_profile[:, None], members=members)
        means = model.predict_outcomes(user_embedding, contexts, embeddings[..., None], members).means[0]
        class_rewards = fitted.rewards[:, None, None] + (fitted.outcome_rewards[:, None, None] * means).sum(1)
        weights = fitted.rewards.new_tensor(fitted.log_statistics.class_frequencies)[:, None, None] + MIN_PROBABILITY
        first_positive = fitted.vocabulary.classes.negative + 1
        other_rewards, positive_rewards = (
            ((weights[classes] * class_rewards[classes]).sum(0).T / weights[classes].sum() / reward_scale).clamp(
                -MAX_ABS_REWARD, MAX_ABS_REWARD
            )
            for classes in (slice(first_positive), slice(first_positive, None))
        )
        self.other_rewards = other_rewards
        """`(contexts, items)` given an event that is not positive."""
        self.positive_gains = positive_rewards - other_rewards

    def convert_scores(self, state_batch: StateBatch, logits: Tensor, logit_offsets: Tensor) -> Tensor:
        """Map masked `(users, items)` logits of a positive, which lack `(users,)` `logit_offsets`, to rewards."""
        indicators = state_batch.context[: self.indicator_count]
        weights = torch.cat([indicators, torch.ones_like(logit_offsets)[None] - indicators.sum(0).clamp(max=1)])
        weights = (weights / weights.sum(0)).T
        probabilities = (logits + logit_offsets[:, None]).sigmoid()
        rewards = torch.addmm(probabilities * (weights @ self.positive_gains), weights, self.other_rewards)
        return torch.where(is_unmasked(logits), rewards, MASKED_SCORE)


def _list_frequent_contexts(fitted: ModelBundle) -> Tensor:
    """Return `(context_dim, contexts)`: the vectors of the most frequent tokens, and then the unknown context."""
    table = fitted.observer.context_table
    if table is None:
        return fitted.rewards.new_zeros(0, 1)
    tokens = table[:, INDICATOR_COLUMNS][:, :MAX_ITEM_CONTEXTS].argmax(0)
    return fitted.observer.embed_context(torch.cat([tokens, tokens.new_tensor([UNKNOWN_TOKEN])])[:, None]).T
