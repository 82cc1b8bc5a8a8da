"""The default generator: a distribution over items that imitates the logging policy.

    π(item | s) = ε / items + (1 - ε) · popularity(item) · σ(query(s) · key(item)) / Z(s)

The sigmoid saturates, so the model can represent a policy that samples uniformly from its top k as well as a softmax.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from recsimu.features.embedding_layout import POPULARITY_COLUMN
from recsimu.features.observer import Observer
from recsimu.features.segment_ops import sum_weighted_rows
from recsimu.features.state_batch import StateBatch
from recsimu.features.transpose import copy_transposed
from recsimu.models.base import Generator, GeneratorOutput, SampledItems
from recsimu.models.config import ModelConfig
from recsimu.models.layers import Tower

NOISE_OFFSETS_PER_USER = 16
MIN_LOGIT = -30
MAX_ABS_LOG_POPULARITY = 20


class SoftmaxGenerator(Generator):
    """Queries and keys have `rank + 1` rows. The last is a bias in a query, and the log-popularity in a key."""

    storage_keys: ClassVar = {"user_tower": "user_tower", "item_tower": "item_tower", "exploration": "exploration"}

    lag_weights: Tensor

    def __init__(self, observer: Observer, model_config: ModelConfig) -> None:
        super().__init__()
        self.config = config = model_config.generator
        self.catalog_size, item_dim = observer.item_embeddings.shape
        # The profile, with any user features, is followed by the current context.
        self.user_rows = slice(observer.profile.start, observer.context.stop)
        profile_dim = self.user_rows.stop - self.user_rows.start
        self.user_tower = Tower(1, len(config.decays) * item_dim + profile_dim, config.hidden_dim, config.rank + 1)
        self.item_tower = Tower(1, item_dim, config.hidden_dim, config.rank + 1)
        self.key_cache: Tensor | None = None
        self.exploration = nn.Parameter(torch.tensor(config.initial_exploration_logit / config.parameter_scale))
        decays = torch.tensor(config.decays)[:, None, None]
        lag_weights = 2 * (1 - decays) * decays ** torch.arange(config.recent_item_count)
        self.register_buffer("lag_weights", lag_weights, persistent=False)
        # The initial distribution follows the popularity, and does not depend on recent items.
        with torch.no_grad():
            self.item_tower.skip_weight[0, config.rank, POPULARITY_COLUMN] = 1
            self.user_tower.input_layer.weight[..., :-profile_dim] = 0

    def forward_train(
        self, state_batch: StateBatch, logged_items: Tensor, sampled_items: SampledItems
    ) -> GeneratorOutput:
        query = self.compute_query(state_batch)
        weights = self._compute_sample_weights(query, state_batch, sampled_items)
        with torch.no_grad():
            cumulative = self._mix_with_uniform(weights, sampled_items).cumsum_(1)
            quantiles = torch.rand(len(state_batch), 1, generator=sampled_items.random, device=cumulative.device)
            indices = torch.searchsorted(cumulative, quantiles)[:, 0].clamp_(max=len(sampled_items.items) - 1)
            generated_items = sampled_items.items[indices]
        keys = self._lookup_keys(state_batch, torch.stack([logged_items, generated_items]))
        logged_log_probability, generated_log_probability = self.normalize_scores(query, keys, weights.sum(1))
        return GeneratorOutput(
            action=generated_items[None],
            supervised_loss=-logged_log_probability,
            log_probability=generated_log_probability,
        )

    def score_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return self.score_all_pairs(self.compute_query(state_batch), self._lookup_keys(state_batch, items))

    def compute_log_probabilities(self, state_batch: StateBatch, items: Tensor, sampled_items: SampledItems) -> Tensor:
        query = self.compute_query(state_batch)
        sample_keys = self._lookup_keys(state_batch, sampled_items.items)
        normalizer = self.compute_normalizer(query, sample_keys, sampled_items.log_weight)
        return self.normalize_scores(query, self._lookup_keys(state_batch, items), normalizer)

    def sample_priorities(self, state_batch: StateBatch, sampled_items: SampledItems) -> Tensor:
        weights = self._compute_sample_weights(self.compute_query(state_batch), state_batch, sampled_items)
        probabilities = self._mix_with_uniform(weights, sampled_items)
        # Each user reads a window of one noise vector. It has the same distribution as separate draws, and is cheaper.
        user_count, sample_count = probabilities.shape
        offset_count = NOISE_OFFSETS_PER_USER * user_count
        noise = probabilities.new_empty(offset_count + sample_count)
        noise.exponential_(generator=sampled_items.random).clamp_(min=1e-9)
        offsets = torch.randint(offset_count, (user_count,), generator=sampled_items.random, device=noise.device)
        return probabilities.div_(noise.unfold(0, sample_count, 1).index_select(0, offsets))

    def compute_query(self, state_batch: StateBatch) -> Tensor:
        """Return `(rank + 1, users)`."""
        count = self.config.recent_item_count
        codes = state_batch.codes[:count].T.contiguous()
        recent_items = state_batch.get_recent_items(count).T.contiguous()
        # After clamping, `codes.abs()` is 0.5 for any event and `codes` is 0.5 for a positive. Otherwise both are 0.
        weights = torch.stack([codes.abs(), codes.abs(), codes]).clamp(0, 0.5) * self.lag_weights
        decayed_sums = sum_weighted_rows(state_batch.observer.item_embeddings, recent_items, weights)
        inputs = [*(decayed_sum.T for decayed_sum in decayed_sums), state_batch.state[self.user_rows]]
        return self.user_tower(torch.cat(inputs))[0]

    def compute_keys(self, items: Tensor, embeddings: Tensor) -> Tensor:
        """Map `items` with their `(columns, *items.shape)` embeddings to `(rank + 1, *items.shape)`."""
        if self.key_cache is None:
            return self.item_tower(embeddings)[0]
        return copy_transposed(self.key_cache.index_select(0, items.flatten())).view(-1, *items.shape)

    def precompute_item_embeddings(self, table: Tensor) -> None:
        self.key_cache = self.item_tower.build_cache(table)

    def _lookup_keys(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return self.compute_keys(items, state_batch.observer.lookup_embeddings(items))

    def score_all_pairs(self, query: Tensor, keys: Tensor, log_weight: Tensor | float = 0.0) -> Tensor:
        """Return `(users, items)` unnormalized probabilities, multiplied by the importance weights."""
        return self._compute_affinities(query, keys) * _compute_popularity(keys, log_weight)

    def compute_normalizer(self, query: Tensor, keys: Tensor, log_weight: Tensor) -> Tensor:
        """Return the `(users,)` estimate of Z(s): the sum of `score_all_pairs`."""
        return self._compute_affinities(query, keys) @ _compute_popularity(keys, log_weight)

    def _compute_affinities(self, query: Tensor, keys: Tensor) -> Tensor:
        """Return σ(query · key) for all `(users, items)`."""
        rank = self.config.rank
        logits = torch.addmm(query[rank:].T - self.config.logit_offset, query[:rank].T, keys[:rank])
        return logits.clamp_(min=MIN_LOGIT).sigmoid_()

    def _compute_sample_weights(self, query: Tensor, state_batch: StateBatch, sampled_items: SampledItems) -> Tensor:
        """Return the `(users, samples)` terms of the estimate of Z(s)."""
        return self.score_all_pairs(
            query, self._lookup_keys(state_batch, sampled_items.items), sampled_items.log_weight
        )

    def normalize_scores(self, query: Tensor, keys: Tensor, normalizer: Tensor) -> Tensor:
        """Return log π for the per-user `keys`, `(rank + 1, candidates, users)`, given the estimate of Z(s)."""
        rank = self.config.rank
        logits = (query[:rank, None] * keys[:rank]).sum(0) + query[rank] - self.config.logit_offset
        weight = logits.clamp(min=MIN_LOGIT).sigmoid() * _compute_popularity(keys)
        uniform_term = self.get_exploration_rate() / self.catalog_size
        # Adding the item's weight to Z keeps its probability below 1 when the sample contains no similar item.
        return (uniform_term + (1 - self.get_exploration_rate()) * weight / (weight + normalizer)).log()

    def get_exploration_rate(self) -> Tensor:
        return (self.exploration * self.config.parameter_scale).sigmoid()

    def _mix_with_uniform(self, weights: Tensor, sampled_items: SampledItems) -> Tensor:
        """Map the output of `_compute_sample_weights` to `(users, samples)` probabilities within the sample."""
        exploration_rate = self.get_exploration_rate()
        uniform_term = exploration_rate * sampled_items.log_weight.softmax(0)
        return torch.addcmul(uniform_term, weights, (1 - exploration_rate) / weights.sum(1, keepdim=True))


def _compute_popularity(keys: Tensor, log_weight: Tensor | float = 0.0) -> Tensor:
    return (keys[-1].clamp(-MAX_ABS_LOG_POPULARITY, MAX_ABS_LOG_POPULARITY) + log_weight).exp()
