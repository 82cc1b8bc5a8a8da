"""The extension point for response models: a batch-first module that maps a history and candidates to class logits.

`ResponseEnsemble` adapts such a module to the `Discriminator` interface, and supplies everything but the forward pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from recsimu.data.log_statistics import LogStatistics
from recsimu.errors import InputError
from recsimu.features.embedding_layout import FACTOR_COUNT, ITEM_BIAS_COLUMN
from recsimu.features.observer import Observer
from recsimu.features.state_batch import CandidateFeatures
from recsimu.models.base import Discriminator, UserContext
from recsimu.models.config import ModelConfig
from recsimu.models.discriminator import EXPOSURE_FEATURE_COUNT, compute_exposure_features, get_user_factors
from recsimu.models.layers import ALL_MEMBERS
from recsimu.settings import Settings

POSITIVE_LIMIT_QUANTILE = 0.995
RETRIEVAL_RIDGE = 1e-3
SIDE_RETRIEVAL_RIDGE = 0.02


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes of the tensors in `ModelInputs`, and of the output."""

    step_count: int
    item_dim: int
    class_count: int
    profile_dim: int
    short_term_dim: int
    cross_feature_dim: int
    output_dim: int
    """`class_count`, plus the number of fake classes if the model has an adversarial head."""


@dataclass(frozen=True)
class ModelInputs:
    """A batch of histories and candidates. Steps are the user's most recent events, newest first."""

    history_items: Tensor
    """`(users, steps, item_dim)` frozen item embeddings; 0 for padding."""
    history_feedback: Tensor
    """`(users, steps, class_count)` one-hot feedback; 0 for padding."""
    history_mask: Tensor
    """`(users, steps)`: False for padding. A new user has no True entry."""
    profile: Tensor
    """`(users, profile_dim)` means over the logged history, any user features and context. No policy changes them."""
    short_term_features: Tensor
    """`(users, short_term_dim)` summaries of the recent events, any context and user features, and extra blocks."""
    candidate_items: Tensor
    """`(users, candidates, item_dim)` frozen item embeddings."""
    cross_features: Tensor
    """`(users, candidates, cross_feature_dim)`: similarities, repeat counts, item statistics and exposure."""


class ResponseModel(nn.Module, ABC):
    """One ensemble member. Subclass it, implement `forward`, and pass the class to `recsimu.register_model`."""

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    """Validates `Settings.model_options`. An artifact stores all of its fields."""
    has_adversarial_head: ClassVar[bool] = False
    """If true, the outputs after the first `class_count` are the fake classes, and the model trains as a GAN."""

    def __init__(self, dimensions: ModelDimensions, config: Any) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.config = config

    @abstractmethod
    def forward(self, inputs: ModelInputs) -> Tensor:
        """Return `(users, candidates, output_dim)` logits. Those of a candidate must not depend on other candidates."""


class ResponseEnsemble(Discriminator):
    """Independently initialized copies of a `ResponseModel`, with defaults for the rest of `Discriminator`.

    - Position bias: a learned logit for each slate position and class.
    - Shrinkage: the item-dependent inputs are multiplied by the scale, which is approximate except at 0 and 1.
    - Limits: in simulation, the probability of a positive is capped at a high quantile of its logged predictions.
    - Retrieval: a factor model on the frozen item table, whose two weights are regressed on the first member's logits.
      With user features or context, their bilinear effect with the item is regressed too.
    """

    storage_keys: ClassVar = {
        "networks": "members",
        "position_bias": "position_bias",
        "item_scale": "item_scale",
        "positive_limit": "positive_limit",
        "retrieval_weights": "retrieval_weights",
        "side_retrieval_weights": "side_retrieval_weights",
    }

    item_scale: Tensor
    positive_limit: Tensor
    """`(members,)`"""
    retrieval_weights: Tensor
    """The weight of `user factors · item factors`, then that of the item bias."""
    side_retrieval_weights: Tensor | None
    """`(item columns, side inputs)` maps the user features and the context to a query on the item table."""
    is_item_dependent: Tensor
    """`(short_term_dim,)`"""

    def __init__(
        self,
        model_class: type[ResponseModel],
        observer: Observer,
        log_statistics: LogStatistics,
        settings: Settings,
        config: ModelConfig,
    ) -> None:
        super().__init__()
        if config.training.upsample_positives:
            raise InputError("model_options.training.upsample_positives must be false: it would bias the predictions.")
        class_count = len(observer.classes)
        self.members = settings.members
        self.has_adversarial_head = model_class.has_adversarial_head
        self.first_positive_class = observer.classes.negative + 1
        self.user_factors = get_user_factors(observer)
        self.dimensions = ModelDimensions(
            step_count=observer.n,
            item_dim=observer.item_embeddings.shape[1],
            class_count=class_count,
            # The last entry is `uses_future_events`.
            profile_dim=observer.profile.stop - observer.profile.start + observer.context_dim + 1,
            short_term_dim=observer.short_term_dim,
            cross_feature_dim=observer.cross_feature_dim + EXPOSURE_FEATURE_COUNT,
            output_dim=class_count + (settings.get_fake_class_count(class_count) if self.has_adversarial_head else 0),
        )
        self.networks = nn.ModuleList(model_class(self.dimensions, config) for _ in range(self.members))
        self.position_bias = nn.Parameter(
            torch.zeros(self.members, self.dimensions.output_dim, log_statistics.slate_size)
        )
        self.register_buffer("item_scale", torch.tensor(1.0))
        self.register_buffer("positive_limit", torch.ones(self.members))
        self.register_buffer("retrieval_weights", torch.ones(2))
        side_dim = observer.user_feature_dim + observer.context_dim
        side_weights = torch.zeros(self.dimensions.item_dim, side_dim) if side_dim else None
        self.register_buffer("side_retrieval_weights", side_weights)
        is_item_dependent = torch.zeros(observer.short_term_dim, dtype=torch.bool)
        is_item_dependent[observer.item_dependent_indices] = True
        self.register_buffer("is_item_dependent", is_item_dependent, persistent=False)

    def embed_user(self, profile: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Return a copy of `profile` for each member."""
        return profile.repeat(len(range(self.members)[members]), 1, 1)

    def encode(self, context: UserContext) -> UserContext:
        return context

    def predict_proba(self, encoded: UserContext, candidates: CandidateFeatures, slot: Tensor | None = None) -> Tensor:
        probabilities = self._compute_logits(encoded, candidates, slot)[:, : self.dimensions.class_count].softmax(1)
        return self._limit_positives(probabilities, encoded.members) if encoded.simulated else probabilities

    def classify_action(
        self, encoded: UserContext, action: CandidateFeatures | Tensor, slot: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert self.has_adversarial_head and isinstance(action, CandidateFeatures)
        log_probabilities = self._compute_logits(encoded, action, slot).log_softmax(1)
        class_count = self.dimensions.class_count
        return log_probabilities[:, :class_count], log_probabilities[:, class_count:]

    def compute_retrieval_keys(self, embeddings: Tensor) -> Tensor:
        factor_weight, bias_weight = self.retrieval_weights
        keys = torch.cat([factor_weight * embeddings[-FACTOR_COUNT:], bias_weight * embeddings[ITEM_BIAS_COLUMN, None]])
        return keys if self.side_retrieval_weights is None else torch.cat([keys, embeddings])

    def compute_retrieval_query(self, context: UserContext, encoded: UserContext) -> Tensor:
        user_factors = context.user_embedding[0, self.user_factors]
        query = torch.cat([user_factors, torch.ones_like(user_factors[:1])])
        if self.side_retrieval_weights is None:
            return query
        return torch.cat([query, self.side_retrieval_weights @ context.state_batch.side_inputs])

    def scale_item_effects(self, scale: float) -> None:
        self.item_scale.mul_(scale)

    def fit_gate_limits(self, examples: Iterable[tuple[UserContext, CandidateFeatures]]) -> None:
        """Fit `positive_limit` and `retrieval_weights`."""
        examples = list(examples)
        probability_batches, feature_batches = [], []
        for context, candidates in examples:
            probabilities = self.predict_proba(context, candidates)[:, :, 0]
            probability_batches.append(probabilities[:, self.first_positive_class :].sum(1))
            embeddings = candidates.embeddings[:, 0]
            affinity = (context.user_embedding[0, self.user_factors] * embeddings[-FACTOR_COUNT:]).sum(0)
            feature_batches.append(torch.stack([affinity, embeddings[ITEM_BIAS_COLUMN]]))
        positive_probabilities = torch.cat(probability_batches, 1)
        self.positive_limit.copy_(positive_probabilities.quantile(POSITIVE_LIMIT_QUANTILE, 1))

        features = torch.cat(feature_batches, 1)
        features = features - features.mean(1, keepdim=True)
        gram = features @ features.T + RETRIEVAL_RIDGE * torch.eye(len(features), device=features.device)
        self.retrieval_weights.copy_(torch.linalg.solve(gram, features @ positive_probabilities[0].logit(1e-6)))
        if self.side_retrieval_weights is not None:
            self.side_retrieval_weights.copy_(self._fit_side_retrieval_weights(examples))

    def _fit_side_retrieval_weights(self, examples: list[tuple[UserContext, CandidateFeatures]]) -> Tensor:
        """Regress the logit difference between two items that the factor model leaves, which has no user effect."""
        side_batches, difference_batches, residual_batches = [], [], []
        for context, candidates in examples:
            # Batches are shuffled, so these are two random logged items.
            items = torch.cat([candidates.items.roll(1, 1), candidates.items.roll(2, 1)])
            pairs = context.state_batch.compute_candidate_features(items)
            logits = self.predict_proba(context, pairs)[0, self.first_positive_class :].sum(0).logit(1e-6)
            differences = pairs.embeddings[:, 0] - pairs.embeddings[:, 1]
            explained = (self.compute_retrieval_query(context, context) * self.compute_retrieval_keys(differences)).sum(
                0
            )
            side_batches.append(context.state_batch.side_inputs)
            difference_batches.append(differences)
            residual_batches.append(logits[0] - logits[1] - explained)
        side_inputs = torch.cat(side_batches, 1)
        differences = torch.cat(difference_batches, 1)

        def invert_moments(features: Tensor) -> Tensor:
            ridge = SIDE_RETRIEVAL_RIDGE * torch.eye(len(features), device=features.device)
            return torch.linalg.inv(features @ features.T / features.shape[1] + ridge)

        # The items are independent of the side inputs, so the normal equations factorize.
        cross_moments = (differences * torch.cat(residual_batches)) @ side_inputs.T / side_inputs.shape[1]
        return invert_moments(differences) @ cross_moments @ invert_moments(side_inputs)

    def _compute_logits(self, context: UserContext, candidates: CandidateFeatures, slot: Tensor | None) -> Tensor:
        """Return `(members, output_dim, candidates, users)`."""
        inputs = self._build_inputs(context, candidates)
        logits = torch.stack([network(inputs) for network in list(self.networks)[context.members]])
        expected_shape = (*inputs.candidate_items.shape[:2], self.dimensions.output_dim)
        if not torch.jit.is_tracing() and logits.shape[1:] != expected_shape:
            raise InputError(
                f"{type(self.networks[0]).__name__}.forward returned the shape {tuple(logits.shape[1:])}, "
                f"not (users, candidates, output_dim) = {expected_shape}."
            )
        logits = logits.permute(0, 3, 2, 1)
        return logits if slot is None else logits + self.position_bias[context.members][:, :, slot]

    def _build_inputs(self, context: UserContext, candidates: CandidateFeatures) -> ModelInputs:
        state_batch = context.state_batch
        step_count = self.dimensions.step_count
        codes = state_batch.codes[:step_count].T
        history_mask = codes != 0
        # The code of a class is its offset from the first positive class, plus 0.5. Padding matches no class.
        class_codes = torch.arange(self.dimensions.class_count, device=codes.device) - self.first_positive_class + 0.5
        history_items = state_batch.observer.lookup_embeddings(state_batch.get_recent_items(step_count))
        history_items = history_items.permute(2, 1, 0).masked_fill(~history_mask[..., None], 0.0)

        if context.exposure_logit is None:
            exposure_features = torch.zeros_like(candidates.cross_features[:EXPOSURE_FEATURE_COUNT])
        else:
            exposure_features = compute_exposure_features(context.exposure_logit, context.uses_future_events)
            exposure_features = exposure_features.expand(-1, *candidates.items.shape)
        cross_features = torch.cat([candidates.cross_features, exposure_features])

        short_term_features = state_batch.short_term_features.T
        return ModelInputs(
            history_items=self.item_scale * history_items,
            history_feedback=(codes[..., None] == class_codes).float(),
            history_mask=history_mask,
            profile=torch.cat([context.user_embedding[0], state_batch.context, context.uses_future_events[None]]).T,
            short_term_features=torch.where(
                self.is_item_dependent, self.item_scale * short_term_features, short_term_features
            ),
            candidate_items=self.item_scale * candidates.embeddings.permute(2, 1, 0),
            cross_features=self.item_scale * cross_features.permute(2, 1, 0),
        )

    def _limit_positives(self, probabilities: Tensor, members: slice) -> Tensor:
        """Scale the positive classes down to `positive_limit`, and add the excess to the negative class."""
        first_positive = self.first_positive_class
        positives = probabilities[:, first_positive:]
        total = positives.sum(1, keepdim=True)
        excess = (total - self.positive_limit[members, None, None, None]).relu()
        negative = probabilities[:, first_positive - 1 : first_positive] + excess
        positives = positives * (1 - excess / total.clamp(min=1e-12))
        return torch.cat([probabilities[:, : first_positive - 1], negative, positives], 1)
