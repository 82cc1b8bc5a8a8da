"""The outcome model: the distribution of each outcome, given the user, the context, the item and the feedback class.

It is a hurdle model. An outcome is above 0 with some probability, and then has a mean magnitude, which is 1 for a flag.
It reads nothing that a policy changes during an episode, so a policy affects an outcome only through its choice of the
item and through the feedback. docs/outcomes.md gives the reasons.
"""

from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from recsimu.data.outcomes import OutcomeVocabulary
from recsimu.features.observer import Observer
from recsimu.features.outcome_history import OutcomeHistoryConfig
from recsimu.models.config import Hyperparameters
from recsimu.models.gan import seed_default_generator
from recsimu.models.layers import ALL_MEMBERS, EnsembleLinear
from recsimu.models.selection import CONSTANT_FEATURE, MILLS_FEATURE

OCCURRENCE, MAGNITUDE = range(2)
"""The parts of an output: the logit of a value above 0, and the logarithm of its mean."""
MAX_LOG_MAGNITUDE = 80.0


class OutcomeConfig(Hyperparameters):
    """Hyperparameters of `OutcomeModel`."""

    hidden_dim: int = Field(default=32, ge=1)
    rank: int = Field(default=16, ge=1)
    """The number of products of a user's and an item's factors."""
    quantile_count: int = Field(default=256, ge=1)
    history: OutcomeHistoryConfig = OutcomeHistoryConfig()


class OutcomePrediction(NamedTuple):
    """Both are `(members, classes, outcomes, candidates, users)`."""

    probabilities: Tensor
    magnitudes: Tensor

    @property
    def means(self) -> Tensor:
        """The expected value of each outcome, given each feedback class."""
        return self.probabilities * self.magnitudes


class OutcomeModel(nn.Module):
    storage_keys: ClassVar = {
        "profile_layer": "profile_layer",
        "history_layer": "history_layer",
        "context_layer": "context_layer",
        "item_layer": "item_layer",
        "output_layer": "output_layer",
        "offsets": "offsets",
        "scales": "scales",
        "selection_coefficients": "selection_coefficients",
        "magnitude_ratios": "magnitude_ratios",
        "mean_profile": "mean_profile",
    }

    offsets: Tensor
    """`(parts, classes, outcomes)`. An output is `offsets + scales * network`."""
    scales: Tensor
    selection_coefficients: Tensor
    """Like `offsets`: the shift for a forced item, per unit of the inverse Mills ratio. 0 without random events."""
    magnitude_ratios: Tensor
    """`(classes, outcomes, quantiles)` equally likely ratios of a magnitude to its prediction. Their mean is 1."""
    mean_profile: Tensor
    """`(profile_dim,)` over the training events."""
    limits: Tensor
    """`(classes, outcomes, 1, 1)` of the predicted magnitudes."""

    def __init__(
        self, observer: Observer, outcomes: OutcomeVocabulary, member_count: int, config: OutcomeConfig, seed: int
    ) -> None:
        super().__init__()
        self.config = config
        shape = (2, len(observer.classes), len(outcomes.names))
        profile_dim = observer.profile.stop - observer.profile.start
        width = config.hidden_dim + config.rank
        history_dim = config.history.get_feature_count(len(outcomes.names))
        context_dim = observer.context_dim
        with seed_default_generator(seed):
            self.profile_layer = EnsembleLinear(member_count, profile_dim, width, gain=0.3)
            self.history_layer = EnsembleLinear(member_count, history_dim, width)
            self.context_layer = EnsembleLinear(member_count, context_dim, width) if context_dim else None
            self.item_layer = EnsembleLinear(member_count, observer.item_embeddings.shape[1], width, gain=0.5)
            self.output_layer = EnsembleLinear(member_count, width, int(np.prod(shape)), gain=0.0)
        self.register_buffer("offsets", torch.zeros(shape))
        self.register_buffer("scales", torch.ones(shape))
        self.register_buffer("selection_coefficients", torch.zeros(shape))
        self.register_buffer("magnitude_ratios", torch.ones(*shape[1:], config.quantile_count))
        self.register_buffer("mean_profile", torch.zeros(profile_dim))
        self.register_buffer("limits", torch.tensor(outcomes.limits)[..., None, None], persistent=False)
        self.to(observer.item_embeddings.device)

    def embed_users(
        self, profile: Tensor, history_features: np.ndarray | None = None, members: slice = ALL_MEMBERS
    ) -> Tensor:
        """Map `(profile_dim, users)` and any features of `OutcomeHistory` to `(members, dim, users)`."""
        if history_features is None:
            history_term = self.history_layer.bias[members]
        else:
            history_term = self.history_layer.forward_shared(profile.new_tensor(history_features), members)
        return self.profile_layer.forward_shared(profile, members) + history_term

    def forward(
        self, user_embedding: Tensor, context: Tensor, embeddings: Tensor, members: slice = ALL_MEMBERS
    ) -> Tensor:
        """Return the outputs for logged items, as `(members, parts, classes, outcomes, candidates, users)`.

        `context` is `(context_dim, users)`, and `embeddings` is `(columns, candidates, users or 1)`.
        """
        if self.context_layer is not None:
            user_embedding = user_embedding + self.context_layer.forward_shared(context, members)
        sizes = [self.config.hidden_dim, self.config.rank]
        user_hidden, user_factors = user_embedding[:, :, None].split(sizes, 1)
        item_hidden, item_factors = self.item_layer.forward_shared(embeddings, members).split(sizes, 1)
        hidden = torch.cat([(user_hidden + item_hidden).relu(), user_factors * item_factors], 1)
        outputs = self.output_layer(hidden, members)
        outputs = outputs.reshape(len(outputs), *self.offsets.shape, *hidden.shape[2:])
        return self.offsets[..., None, None] + self.scales[..., None, None] * outputs

    def predict_outcomes(
        self,
        user_embedding: Tensor,
        context: Tensor,
        embeddings: Tensor,
        members: slice = ALL_MEMBERS,
        pair_features: Tensor | None = None,
    ) -> OutcomePrediction:
        """Like `forward`. With the selection model's `pair_features`, the prediction is for forced items."""
        return self.convert_outputs(self(user_embedding, context, embeddings, members), pair_features)

    def convert_outputs(self, outputs: Tensor, pair_features: Tensor | None = None) -> OutcomePrediction:
        if pair_features is not None:
            outputs = outputs + self.selection_coefficients[..., None, None] * get_mills_ratios(pair_features)
        magnitudes = outputs[:, MAGNITUDE].clamp(max=MAX_LOG_MAGNITUDE).exp().minimum(self.limits)
        return OutcomePrediction(outputs[:, OCCURRENCE].sigmoid(), magnitudes)

    def sample_outcomes(
        self, probabilities: np.ndarray, magnitudes: np.ndarray, feedback: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `(outcomes, slate, users)` values, given the `(slate, users)` `feedback`.

        `probabilities` and `magnitudes` are one member's prediction: `(classes, outcomes, slate, users)`.
        """
        probabilities, magnitudes = (
            np.take_along_axis(values, feedback[None, None], 0)[0] for values in (probabilities, magnitudes)
        )
        quantiles = rng.integers(self.config.quantile_count, size=magnitudes.shape)
        ratios = self.magnitude_ratios.cpu().numpy()[feedback, np.arange(len(magnitudes))[:, None, None], quantiles]
        return (rng.random(magnitudes.shape) < probabilities) * magnitudes * ratios


def get_mills_ratios(pair_features: Tensor) -> Tensor:
    return pair_features[MILLS_FEATURE - CONSTANT_FEATURE]


def compute_expected_metrics(probabilities: Tensor, outcome_means: Tensor | None) -> Tensor:
    """Map `(members, classes, ...)` probabilities and any `OutcomePrediction.means` to `(members, metrics, ...)`."""
    if outcome_means is None:
        return probabilities
    return torch.cat([probabilities, (probabilities[:, :, None] * outcome_means).sum(1)], 1)
