"""The default discriminator: long-term preferences set a base probability, which the short-term state can only lower.

    P(feedback > k | feedback ≥ k) = σ(user · item + biases) · σ(gate)

Each k is a level. The gate reads recent events only as feedback and as similarity to the candidate, never as
embeddings. A policy that controls the recent events can therefore cause fatigue or recovery, but cannot create a
preference that the log does not show. The user embedding can scale and shift with the history length, but only in the
way that is common to all logged users. With context, the embedding also shifts with the current context.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding, logsigmoid

from recsimu.data.log_statistics import LogStatistics
from recsimu.features.embedding_layout import FACTOR_COUNT, STATISTICS_COLUMNS
from recsimu.features.observer import Observer
from recsimu.features.state_batch import CandidateFeatures
from recsimu.models.base import Discriminator, UserContext
from recsimu.models.config import ModelConfig
from recsimu.models.context_tower import ContextTower
from recsimu.models.gate_clipper import GateClipper, GateClipperConfig
from recsimu.models.layers import ALL_MEMBERS, EnsembleLinear, Tower
from recsimu.settings import Settings

DRIFT_FEATURE_COUNT = 4
EXPOSURE_FEATURE_COUNT = 3


class GANConfig(ModelConfig):
    """Hyperparameters of the default model, `gan`."""

    rank: int = Field(default=16, ge=1)
    """The dimension of the user and item embeddings."""
    hidden_dim: int = Field(default=32, ge=1)
    """The hidden width of the item tower and the gate. The user tower's is twice as large."""
    initial_examination_logit: float = 2.0
    """The logit, before training, of the probability that a slate position is examined."""
    initial_gate_exponent: float = Field(default=0.35, gt=0, lt=1)
    """The initial gate is the logged rate to this power. A gate that started at 1 could not increase."""
    parameter_scale: float = Field(default=4.0, gt=0)
    """Multiplies the position bias and the exposure term, so that they learn as fast as the output of a wide layer."""
    gate_clipper: GateClipperConfig = GateClipperConfig()


@dataclass(frozen=True)
class EncodedUser:
    context: UserContext
    user_embedding: Tensor
    """`(members, rank + levels, 1, users)`: the embedding and the user biases, at the current history length."""
    embedding_scale: Tensor
    """`(members, 1, 1, users)`: the factor that the history length applied to them."""
    state_hidden: Tensor
    """`(members, hidden_dim, 1, users)`: the short-term state's term in the gate's hidden layer."""
    statistic_weights: Tensor | None = None
    """`(members, statistics, 1, users)`: with context, the weight of each item statistic in `user · item`."""


class _Activations(NamedTuple):
    """All are `(members, dim, candidates, users)`. For the first two, `dim` is the levels."""

    base_probability: Tensor
    gate: Tensor
    gate_hidden: Tensor
    item_embedding: Tensor


class GatedDiscriminator(Discriminator):
    storage_keys: ClassVar = {
        "user_tower": "user_tower",
        "item_tower": "item_tower",
        "drift_layer": "drift_layer",
        "exposure_layer": "exposure_layer",
        "state_layer": "state_layer",
        "cross_feature_layer": "cross_feature_layer",
        "base_probability_layer": "base_probability_layer",
        "gate_head": "gate_head",
        "adversarial_head": "adversarial_head",
        "logit_scale": "logit_scale",
        "position_bias": "position_bias",
        "gate_clipper": "gate_clipper",
        "context_tower": "context_tower",
    }

    def __init__(
        self, observer: Observer, log_statistics: LogStatistics, settings: Settings, config: GANConfig
    ) -> None:
        super().__init__()
        members = settings.members
        class_count = len(observer.classes)
        level_count = class_count - 1
        rank = config.rank
        hidden_dim = config.hidden_dim
        profile_dim = observer.profile.stop - observer.profile.start

        self.config = config
        self.members = members
        self.level_count = level_count
        self.first_positive_level = observer.classes.negative
        self.item_dependent_indices = observer.item_dependent_indices
        self.item_scale = 1.0
        self.item_embedding_cache: Tensor | None = None

        # The user tower's outputs: the embedding, a bias for each level, and an embedding for real against fake.
        self.user_tower = Tower(members, profile_dim, 2 * hidden_dim, rank + level_count + rank)
        self.item_tower = Tower(members, observer.item_embeddings.shape[1], hidden_dim, rank + level_count)
        self.drift_layer = EnsembleLinear(members, DRIFT_FEATURE_COUNT, rank + level_count + 1, gain=0.0)
        self.exposure_layer = EnsembleLinear(members, EXPOSURE_FEATURE_COUNT, level_count, gain=0.0)
        self.state_layer = EnsembleLinear(members, observer.short_term_dim + 1, hidden_dim, gain=0.5)
        self.cross_feature_layer = EnsembleLinear(members, observer.cross_feature_dim, hidden_dim, gain=0.5)
        self.base_probability_layer = EnsembleLinear(members, level_count, hidden_dim)
        self.gate_head = EnsembleLinear(members, hidden_dim, level_count, gain=0.1)
        self.adversarial_head = EnsembleLinear(
            members, hidden_dim, 1 + settings.get_fake_class_count(class_count), gain=0.1
        )
        self.logit_scale = nn.Parameter(torch.ones(members, level_count, 1, 1))
        self.position_bias = nn.Parameter(torch.zeros(members, level_count, log_statistics.slate_size))
        self.gate_clipper = GateClipper(members, level_count, self.first_positive_level, config.gate_clipper)
        self.context_tower: ContextTower | None = None
        if observer.context_dim:
            output_dim = rank + level_count + observer.item_embeddings[:, STATISTICS_COLUMNS].shape[1]
            self.context_tower = ContextTower(observer, members, rank + level_count, hidden_dim, output_dim)
        self._initialize_as_factor_model(observer, log_statistics)

    @torch.no_grad()
    def _initialize_as_factor_model(self, observer: Observer, log_statistics: LogStatistics) -> None:
        """Start from the item factors and their residual-weighted mean in the profile, at the logged rates."""
        rank = self.config.rank
        factor_count = min(rank, FACTOR_COUNT)
        item_factor_start = observer.item_embeddings.shape[1] - FACTOR_COUNT
        for tower, start in ((self.item_tower, item_factor_start), (self.user_tower, get_user_factors(observer).start)):
            tower.skip_weight[:, :factor_count, start : start + factor_count] += 0.5 * torch.eye(factor_count)

        tail_frequencies = torch.tensor(log_statistics.class_frequencies).flip(0).cumsum(0).flip(0) + 1e-6
        level_rates = tail_frequencies[1:] / tail_frequencies[:-1]
        exponent = self.config.initial_gate_exponent
        self.item_tower.output_layer.bias[:, rank:, 0] = (level_rates ** (1 - exponent)).logit(0.01)
        self.gate_head.bias[:, :, 0] = (level_rates**exponent).logit(0.01)

    def embed_user(self, profile: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        outputs = self.user_tower(profile, members)
        if self.context_tower is None:
            return outputs
        # The user's statistics within each context lie between the preferences and the adversarial embedding.
        statistics = self.context_tower.compute_user_statistics(profile).expand(len(outputs), -1, -1)
        return torch.cat([outputs[:, : -self.config.rank], statistics, outputs[:, -self.config.rank :]], 1)

    def encode(self, context: UserContext) -> EncodedUser:
        state_batch = context.state_batch
        preference_dim = self.config.rank + self.level_count
        # An embedding from past events follows the user's drift. One from all events does not, so it has other weights.
        tenure = state_batch.tenure_features
        drift_features = torch.cat([tenure, tenure * context.uses_future_events])
        drift = self.drift_layer.forward_shared(drift_features[:, None], context.members)
        shift, log_scale = drift.split([preference_dim, 1], 1)
        embedding_scale = log_scale.exp()
        user_embedding = torch.addcmul(shift, context.user_embedding[:, :preference_dim, None], embedding_scale)

        state_features = torch.cat([state_batch.short_term_features, context.uses_future_events[None]])
        state_hidden = self.state_layer.forward_shared(state_features[:, None], context.members)
        if self.context_tower is None:
            return EncodedUser(context, user_embedding, embedding_scale, state_hidden)
        user_statistics = context.user_embedding[0, preference_dim : -self.config.rank]
        outputs = self.context_tower(state_batch.context, user_statistics, user_embedding[:, :, 0], context.members)
        user_embedding = user_embedding + outputs[:, :preference_dim, None]
        return EncodedUser(context, user_embedding, embedding_scale, state_hidden, outputs[:, preference_dim:, None])

    def predict_proba(self, encoded: EncodedUser, candidates: CandidateFeatures, slot: Tensor | None = None) -> Tensor:
        members = encoded.context.members
        base_probability, gate, _, _ = self._compute_activations(encoded, candidates)
        max_probability = self._apply_position_bias(base_probability, slot, members)
        if encoded.context.simulated:
            gate = self.gate_clipper(base_probability, max_probability, gate, candidates, members)
        return compute_class_probabilities(max_probability * gate)

    def classify_action(
        self, encoded: EncodedUser, action: CandidateFeatures | Tensor, slot: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the paper's 2K outputs, factored as p(real) · p(k | real) and p(fake) · p(k | fake)."""
        assert isinstance(action, CandidateFeatures)
        context = encoded.context
        base_probability, gate, gate_hidden, item_embedding = self._compute_activations(encoded, action)
        max_probability = self._apply_position_bias(base_probability, slot, context.members)
        probabilities = compute_class_probabilities(max_probability * gate)

        adversarial_logits = self.adversarial_head(gate_hidden, context.members)
        # Item embeddings are detached: trained on the adversarial loss, they can lose all preference information.
        adversarial_embedding = context.user_embedding[:, -self.config.rank :, None]
        real_logit = adversarial_logits[:, :1] + (adversarial_embedding * item_embedding.detach()).sum(1, keepdim=True)
        log_real = logsigmoid(real_logit)
        real_log_probabilities = log_real + (probabilities + 1e-7).log()
        fake_log_probabilities = log_real - real_logit + adversarial_logits[:, 1:].log_softmax(1)
        return real_log_probabilities, fake_log_probabilities

    def compute_retrieval_keys(self, embeddings: Tensor) -> Tensor:
        rank = self.config.rank
        level = self.first_positive_level
        outputs = self.item_tower(embeddings, slice(0, 1))[0]
        factors = outputs[:rank]
        if self.context_tower is not None:
            factors = torch.cat([factors, embeddings[STATISTICS_COLUMNS]])
        return torch.cat([factors * self.logit_scale[0, level, 0], outputs[rank + level, None]])

    def compute_retrieval_query(self, context: UserContext, encoded: EncodedUser) -> Tensor:
        user_embedding = encoded.user_embedding[0, : self.config.rank, 0]
        if encoded.statistic_weights is not None:
            user_embedding = torch.cat([user_embedding, encoded.statistic_weights[0, :, 0]])
        return torch.cat([user_embedding, torch.ones_like(user_embedding[:1])])

    def scale_item_effects(self, scale: float) -> None:
        self.item_scale = scale
        self.item_tower.scale_outputs(slice(self.config.rank, None), scale)
        for parameter in (self.logit_scale, self.exposure_layer.weight, self.cross_feature_layer.weight):
            parameter.mul_(scale)
        self.state_layer.weight[..., self.item_dependent_indices] *= scale

    def fit_gate_limits(self, examples: Iterable[tuple[EncodedUser, CandidateFeatures]]) -> None:
        base_probabilities, gates, repeat_counts = [], [], []
        for encoded, candidates in examples:
            activations = self._compute_activations(encoded, candidates)
            base_probabilities.append(activations.base_probability[:, :, 0])
            gates.append(activations.gate[:, :, 0])
            _, impression_counts, _ = candidates.repeat_statistics
            repeat_counts.append(impression_counts[0])
        self.gate_clipper.fit(torch.cat(base_probabilities, -1), torch.cat(gates, -1), torch.cat(repeat_counts))
        # The observed rate of a user-item pair is an item effect too, so shrinkage delays its use in proportion.
        self.gate_clipper.repeat_threshold /= max(self.item_scale, 0.01)

    def precompute_item_embeddings(self, table: Tensor) -> None:
        self.item_embedding_cache = self.item_tower.build_cache(table)

    def _embed_items(self, candidates: CandidateFeatures, members: slice) -> Tensor:
        if self.item_embedding_cache is None:
            return self.item_tower(candidates.embeddings, members)
        member_indices = torch.arange(self.members, device=candidates.items.device)[members, None]
        cached = embedding(candidates.items.reshape(1, -1) * self.members + member_indices, self.item_embedding_cache)
        return cached.transpose(1, 2).unflatten(2, candidates.items.shape)

    def _compute_activations(self, encoded: EncodedUser, candidates: CandidateFeatures) -> _Activations:
        context = encoded.context
        members = context.members
        sizes = [self.config.rank, self.level_count]
        item_embedding, item_bias = self._embed_items(candidates, members).split(sizes, 1)
        user_embedding, user_bias = encoded.user_embedding.split(sizes, 1)
        bias = item_bias + user_bias
        affinity = (user_embedding * item_embedding).sum(1, keepdim=True)
        if encoded.statistic_weights is not None:
            statistics = candidates.embeddings[STATISTICS_COLUMNS]
            affinity = affinity + (encoded.statistic_weights * statistics).sum(1, keepdim=True)
        base_logit = torch.addcmul(bias, affinity, self.logit_scale[members])
        if context.exposure_logit is not None:
            exposure_features = compute_exposure_features(context.exposure_logit, context.uses_future_events)
            exposure_term = self.exposure_layer.forward_shared(exposure_features, members)
            base_logit = torch.addcmul(
                base_logit, exposure_term, encoded.embedding_scale, value=self.config.parameter_scale
            )
        base_probability = base_logit.sigmoid()

        hidden = self.cross_feature_layer.forward_shared(candidates.cross_features, members) + encoded.state_hidden
        hidden = hidden.add_(self.base_probability_layer(base_probability.detach() - 0.5, members)).relu_()
        return _Activations(base_probability, self.gate_head(hidden, members).sigmoid(), hidden, item_embedding)

    def _apply_position_bias(self, base_probability: Tensor, slot: Tensor | None, members: slice) -> Tensor:
        """Multiply `base_probability` by the probability that the slate position `slot` is examined."""
        if slot is None:
            return base_probability
        offset = self.position_bias[members][:, :, slot] * self.config.parameter_scale
        return base_probability * (offset + self.config.initial_examination_logit).sigmoid()


def get_user_factors(observer: Observer) -> slice:
    """Return the profile's rows that hold the mean item factors, weighted by the residual of the feedback."""
    end = 3 * observer.profile_column_count
    return slice(end - FACTOR_COUNT, end)


def compute_exposure_features(exposure_logit: Tensor, uses_future_events: Tensor) -> Tensor:
    """Map `(candidates, users)` logits to bounded `(EXPOSURE_FEATURE_COUNT, candidates, users)` features.

    The exposure model was fitted to all of a user's events, so the features are 0 unless `uses_future_events` is 1.
    """
    features = [(exposure_logit / 2).tanh(), exposure_logit.clamp(-8, 8) / 4, torch.ones_like(exposure_logit)]
    return torch.stack(features) * uses_future_events


def compute_class_probabilities(level_probabilities: Tensor) -> Tensor:
    """Map P(feedback > k | feedback ≥ k), `(members, levels, ...)`, to P(feedback = k), `(members, classes, ...)`."""
    tail_probability, *higher_levels = level_probabilities.unbind(1)
    probabilities = [1 - tail_probability]
    for level_probability in higher_levels:
        next_tail_probability = tail_probability * level_probability
        probabilities.append(tail_probability - next_tail_probability)
        tail_probability = next_tail_probability
    return torch.stack([*probabilities, tail_probability], 1)
