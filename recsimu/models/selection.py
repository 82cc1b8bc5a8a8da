"""The selection model: from the response to an item that the logging policy chose, to the response to a forced one.

The logging policy selects items with information that the log lacks. As in Heckman's model, that raises the logged
response in proportion to the inverse Mills ratio m of the pair's exposure probability, which the generator estimates.
For each feedback level, P(feedback > k | feedback ≥ k):

    forced logit = logged logit + coefficients · (logged logit, 1, m, item popularity, item bias, user logit)

`recsimu.training.selection_fit` sets the coefficients, and docs/selection.md states the assumptions.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn.functional import pad, softplus

from recsimu.features.embedding_layout import ITEM_BIAS_COLUMN, POPULARITY_COLUMN
from recsimu.features.observer import Observer
from recsimu.features.state_batch import CandidateFeatures, StateBatch
from recsimu.models.base import NegativeSampler
from recsimu.models.discriminator import compute_class_probabilities
from recsimu.models.generator import SoftmaxGenerator

type Basis = Literal["random", "propensities", "assumption"]

LOGIT_FEATURE, CONSTANT_FEATURE, MILLS_FEATURE, POPULARITY_FEATURE, ITEM_BIAS_FEATURE, USER_FEATURE = range(6)
FEATURE_COUNT = 6
MIN_PROBABILITY = 1e-6
MAX_LOGIT_FEATURE = 4.0
"""Random events say little about more extreme logits, so the fitted slope is not extrapolated to them."""
MILLS_OFFSET = 0.45
MILLS_SLOPE = -0.4
"""The derivative of m by the log-probability under the logging policy, at an exposure probability of 0.1."""
NORMALIZER_SAMPLE_COUNT = 512
STORAGE_KEYS = (
    "selection.simulation.coefficients",
    "selection.simulation.uncertainty",
    "selection.serving.coefficients",
    "selection.serving.uncertainty",
    "selection.sample_uncertainty",
)


class SelectionEvidence(BaseModel):
    """What a correction rests on. Strengths are in logits per unit of m. The field names are stored keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    basis: Basis
    sample_size: int
    """The number of random events that the coefficients were fitted to. Under an assumption, the number of
    hypothetical ones behind `SelectionModel.sample_uncertainty`."""
    strength: float
    """The strength that is assumed before any random event is seen."""
    strength_range: tuple[float, float]
    """Its 95% range."""
    personalization: float
    """In nats, how much more likely the generator finds a user's logged item than another user's."""
    exploration_rate: float
    """The generator's estimate of the fraction of uniformly random impressions."""
    logged_slope: float
    """The slope of the logged logit on m, given the user's positive rate."""
    mean_history_length: float
    """The number of impressions within which m measures exposure."""
    max_shifts: tuple[float, ...] = ()
    """For each level, the most that the correction may raise a logit. Empty if it never raises one."""


class Correction(NamedTuple):
    coefficients: Tensor
    """`(members, levels, FEATURE_COUNT)`"""
    uncertainty: Tensor
    """`(directions, levels, FEATURE_COUNT)` independent changes by one standard deviation, on the corrected logits."""


@dataclass(frozen=True, eq=False)
class SelectionModel:
    evidence: SelectionEvidence
    simulation: Correction
    """For the simulator, which knows a user's whole log."""
    serving: Correction
    """For predictions from earlier events only, as a policy makes them."""
    sample_uncertainty: Tensor
    """`Correction.uncertainty` given `evidence.sample_size` random events, whether the log has them or not."""

    @property
    def is_identity(self) -> bool:
        """Whether the forced response equals the logged one, so that only the intervals need the model."""
        return self.evidence.basis == "assumption" and self.evidence.strength == 0

    def to_arrays(self) -> dict[str, np.ndarray]:
        tensors = (*self.simulation, *self.serving, self.sample_uncertainty)
        return {key: tensor.cpu().numpy() for key, tensor in zip(STORAGE_KEYS, tensors, strict=True)}

    @classmethod
    def from_artifact(
        cls, evidence: dict[str, Any], arrays: dict[str, np.ndarray], device: torch.device
    ) -> SelectionModel:
        tensors = [torch.tensor(arrays[key], device=device) for key in STORAGE_KEYS]
        return cls(
            evidence=SelectionEvidence.model_validate(evidence),
            simulation=Correction(*tensors[:2]),
            serving=Correction(*tensors[2:4]),
            sample_uncertainty=tensors[4],
        )


QUERY_ROWS = slice(0, -2)
NORMALIZER_ROW = -2
USER_LOGIT_ROW = -1
"""The layout of `ExposureEstimator.encode_users`."""


class ExposureEstimator:
    """Computes the features of (user, item) pairs from the generator."""

    def __init__(
        self, generator: SoftmaxGenerator, observer: Observer, sampler: NegativeSampler, mean_history_length: float
    ) -> None:
        self.generator = generator
        self.log_history_length = math.log(mean_history_length)
        # A fixed sample makes the features a function of the history alone.
        offsets = observer.item_embeddings.new_full((NORMALIZER_SAMPLE_COUNT,), 0.5)
        items, self.log_weight = sampler.select_strata(offsets)
        self.sample_keys = generator.compute_keys(items, observer.lookup_embeddings(items))

    def encode_users(self, state_batch: StateBatch) -> Tensor:
        """Return `(dim, users)`: the generator's query, its normalizer, and `compute_user_logits`."""
        query = self.generator.compute_query(state_batch)
        normalizer = self.generator.compute_normalizer(query, self.sample_keys, self.log_weight)
        return torch.cat(
            [query, normalizer[None], compute_user_logits(state_batch.observer, state_batch.profile)[None]]
        )

    def compute_log_probabilities(self, encoded_users: Tensor, items: Tensor, embeddings: Tensor) -> Tensor:
        """Map `(candidates, users)` `items`, with their embeddings, to log-probabilities under the logging policy."""
        keys = self.generator.compute_keys(items, embeddings)
        return self.generator.normalize_scores(encoded_users[QUERY_ROWS], keys, encoded_users[NORMALIZER_ROW])

    def compute_pair_features(self, encoded_users: Tensor, items: Tensor, embeddings: Tensor) -> Tensor:
        """Return the features after the logit, as `(FEATURE_COUNT - 1, candidates, users)`."""
        log_expected_count = self.compute_log_probabilities(encoded_users, items, embeddings) + self.log_history_length
        # With geometric history lengths, a pair whose expected count is λ is shown with the probability λ / (1 + λ).
        mills_ratio = compute_inverse_mills_ratio(surprisal=softplus(-log_expected_count))
        constant = torch.ones_like(mills_ratio)
        item_features = [embeddings[POPULARITY_COLUMN], embeddings[ITEM_BIAS_COLUMN]]
        return torch.stack([constant, mills_ratio, *item_features, constant * encoded_users[USER_LOGIT_ROW]])

    def describe_logged_candidates(self, state_batch: StateBatch, candidates: CandidateFeatures) -> Tensor:
        """Return `compute_pair_features` in logged states. As in the simulator, they are 0 for a pair shown before."""
        features = self.compute_pair_features(self.encode_users(state_batch), candidates.items, candidates.embeddings)
        _, impression_counts, _ = candidates.repeat_statistics
        return torch.where(impression_counts > 0, 0.0, features)


class RetrievalCorrection:
    """The correction of one level for all pairs of users and indexed items, in units of the logged logit.

    It is linear in the generator's log-probability, with min(x, 0) in place of log σ(x), so that it costs one matrix
    product. The retrieved candidates are then corrected exactly.
    """

    def __init__(self, generator: SoftmaxGenerator, items: Tensor, embeddings: Tensor, coefficients: Tensor) -> None:
        """`items` is `(items,)`, `embeddings` is `(columns, items)`, and `coefficients` is `(FEATURE_COUNT,)`."""
        coefficients = coefficients / (1 + coefficients[LOGIT_FEATURE]).clamp(min=0.1)
        keys = generator.compute_keys(items, embeddings)
        self.exposure_weight = MILLS_SLOPE * float(coefficients[MILLS_FEATURE])
        self.logit_offset = generator.config.logit_offset
        self.keys = pad(keys[:-1], (0, 0, 0, 1), value=1.0)
        self.item_terms = (
            self.exposure_weight * keys[-1]
            + coefficients[POPULARITY_FEATURE] * embeddings[POPULARITY_COLUMN]
            + coefficients[ITEM_BIAS_FEATURE] * embeddings[ITEM_BIAS_COLUMN]
        )
        """`(items,)` the part that does not depend on the user."""

    def compute_scores(self, queries: Tensor, keys: Tensor, encoded_users: Tensor) -> Tensor:
        """Return the `(users, items)` product of `queries` and `keys`, plus the terms that depend on the user."""
        query = encoded_users[QUERY_ROWS]
        query = torch.cat([query[:-1], query[-1:] - self.logit_offset])
        return (query.T @ self.keys).clamp_(max=0).addmm_(queries, keys, beta=self.exposure_weight)


def compute_user_logits(observer: Observer, profile: Tensor) -> Tensor:
    """Map `(profile_dim, users)` to the logit of each user's shrunk positive rate, less that of the log's."""
    log_rate = observer.log_statistics.get_positive_rate(observer.classes)
    # The profile's second weighting starts with the mean of the constant column over the positives.
    rates = profile[observer.profile_column_count]
    rates = (rates + observer.profile_block.get_prior_weight(profile) * log_rate).clamp(1e-4, 1 - 1e-4)
    return (rates / (1 - rates)).log() - math.log(log_rate / (1 - log_rate))


def compute_inverse_mills_ratio(surprisal: Tensor) -> Tensor:
    """Return φ(Φ⁻¹(p)) / p for `surprisal` = -log p, within 3% or 0.01. ONNX has no operator for Φ⁻¹."""
    return (2 * surprisal + MILLS_OFFSET**2).sqrt() - MILLS_OFFSET


def build_strength_coefficients(strengths: Tensor, level_count: int, positive_level: int) -> Tensor:
    """Return `(strengths, levels, FEATURE_COUNT)` coefficients that lower the positive level by `strength · m`."""
    coefficients = strengths.new_zeros(len(strengths), level_count, FEATURE_COUNT)
    coefficients[:, positive_level, MILLS_FEATURE] = -strengths
    return coefficients


def compute_level_logits(probabilities: Tensor) -> Tensor:
    """Map `(members, classes, ...)` probabilities to the `(members, levels, ...)` logits of exceeding each level."""
    log_probabilities = probabilities[:, :-1].clamp(min=MIN_PROBABILITY).log()
    higher_probabilities = probabilities[:, 1:].flip(1).cumsum(1).flip(1)
    return higher_probabilities.clamp(min=MIN_PROBABILITY).log() - log_probabilities


def clip_logit_feature(logits: Tensor) -> Tensor:
    return logits.clamp(-MAX_LOGIT_FEATURE, MAX_LOGIT_FEATURE)


def compute_logit_shifts(coefficients: Tensor, logits: Tensor, pair_features: Tensor) -> Tensor:
    """Return `coefficients · features` as `(rows, levels, candidates, users)`.

    `coefficients` is `(rows, levels, FEATURE_COUNT)`, and `logits` is `(rows or 1, levels, candidates, users)`. The
    constant feature also multiplies the logit, so a pair whose features are all zero is not shifted.
    """
    pair_terms = coefficients[..., CONSTANT_FEATURE:] @ pair_features.flatten(1)
    logit_feature = clip_logit_feature(logits) * pair_features[0]
    pair_terms = pair_terms.unflatten(2, pair_features.shape[1:])
    return pair_terms + coefficients[..., LOGIT_FEATURE, None, None] * logit_feature


def correct_probabilities(
    probabilities: Tensor, pair_features: Tensor, coefficients: Tensor, max_shifts: tuple[float, ...] = ()
) -> Tensor:
    """Map logged `(members, classes, candidates, users)` probabilities to forced ones."""
    logits = compute_level_logits(probabilities)
    shifts = compute_logit_shifts(coefficients, logits, pair_features)
    if max_shifts:
        shifts = shifts.minimum(shifts.new_tensor(max_shifts)[:, None, None])
    return compute_class_probabilities((logits + shifts).sigmoid())


def compute_lower_probabilities(probabilities: Tensor, pair_features: Tensor, uncertainty: Tensor) -> Tensor:
    """Lower every logit of forced `(1, classes, candidates, users)` probabilities by its standard deviation."""
    logits = compute_level_logits(probabilities)
    variances = compute_logit_shifts(uncertainty, logits, pair_features).square().sum(0, keepdim=True)
    return compute_class_probabilities((logits - variances.sqrt()).sigmoid())
