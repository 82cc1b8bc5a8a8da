"""The paper's networks: a GRU over the last N events in both networks, and a generator that regresses an embedding."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from recsimu.data.log_statistics import LogStatistics
from recsimu.features.embedding_layout import FACTOR_COUNT, ITEM_BIAS_COLUMN, POPULARITY_COLUMN
from recsimu.features.observer import Observer
from recsimu.features.state_batch import CandidateFeatures, StateBatch
from recsimu.models.base import Discriminator, Generator, GeneratorOutput, SampledItems, UserContext
from recsimu.models.config import SharedConfig, TrainingConfig
from recsimu.models.layers import ALL_MEMBERS
from recsimu.settings import Settings

# The paper's sizes, which its baselines also use.
EMBEDDING_DIM = 20
FEEDBACK_DIM = 10
HIDDEN_DIM = 128

CLASS_COUNT = 2
"""K: negative and positive."""
STATISTIC_COUNT = 2
"""An item embedding starts with the item bias and the popularity."""


class PaperTrainingConfig(TrainingConfig):
    """The paper's training: plain Adam at a constant learning rate, on past events with up-sampled positives."""

    weight_decay: float = Field(default=0.0, ge=0)
    learning_rate_schedule: Literal["decay", "constant"] = "constant"
    future_events_fraction: float = Field(default=0.0, ge=0, le=1)
    upsample_positives: bool = True

    def get_default_passes(self, example_count: int) -> float:
        return min(8.0, 400_000 / example_count)


class GRUGANConfig(SharedConfig):
    """Hyperparameters of the paper's model, `gru_gan`."""

    embedding_dim: int = Field(default=EMBEDDING_DIM, ge=STATISTIC_COUNT, le=STATISTIC_COUNT + FACTOR_COUNT)
    """|E|"""
    feedback_dim: int = Field(default=FEEDBACK_DIM, ge=1)
    """|F|"""
    hidden_dim: int = Field(default=HIDDEN_DIM, ge=1)
    training: PaperTrainingConfig = PaperTrainingConfig()


def embed_items(embeddings: Tensor, dim: int = EMBEDDING_DIM) -> Tensor:
    """Map table rows `(columns, ...)` to e in (-1, 1)^|E|, `(dim, ...)`: two statistics and the leading factors."""
    statistics = embeddings[ITEM_BIAS_COLUMN : POPULARITY_COLUMN + 1]
    factors = embeddings[-FACTOR_COUNT:][: dim - STATISTIC_COUNT]
    return torch.cat([statistics, factors]).mul(0.5).tanh()


def get_state_window(state_batch: StateBatch, dim: int = EMBEDDING_DIM) -> tuple[Tensor, Tensor]:
    """Return the state s, oldest first and zero-padded: e as `(steps, users, dim)` and f as `(steps, users, 2)`."""
    observer = state_batch.observer
    codes = state_batch.codes[: observer.n].flip(0)
    items = state_batch.get_recent_items(observer.n).flip(0)
    embeddings = embed_items(observer.lookup_embeddings(items), dim).masked_fill(codes == 0, 0.0)
    return embeddings.permute(1, 2, 0), torch.stack([codes < 0, codes > 0], 2).float()


class GRUEncoder(nn.Module):
    """The user's preference: the last state of a GRU over [e; F], with F = tanh(W f + b)."""

    storage_keys: ClassVar = {"feedback_layer": "feedback_layer", "gru": "gru", "side_layer": "side_layer"}

    def __init__(self, config: GRUGANConfig | None = None, side_dim: int = 0) -> None:
        """`side_dim` is the size of any user features and context, whose projection is added to the state."""
        super().__init__()
        config = config or GRUGANConfig()
        self.embedding_dim = config.embedding_dim
        self.feedback_layer = nn.Linear(CLASS_COUNT, config.feedback_dim)
        self.gru = nn.GRU(config.embedding_dim + config.feedback_dim, config.hidden_dim)
        self.side_layer = nn.Linear(side_dim, config.hidden_dim, bias=False) if side_dim else None

    def forward(self, state_batch: StateBatch) -> Tensor:
        """Return `(users, hidden_dim)`."""
        embeddings, feedback = get_state_window(state_batch, self.embedding_dim)
        _, last_state = self.gru(torch.cat([embeddings, self.feedback_layer(feedback).tanh()], 2))
        if self.side_layer is None:
            return last_state[0]
        return last_state[0] + self.side_layer(state_batch.side_inputs.T)


class PaperGenerator(Generator):
    storage_keys: ClassVar = {"encoder": "encoder", "decoder": "decoder"}

    def __init__(self, observer: Observer, config: GRUGANConfig) -> None:
        super().__init__()
        self.embedding_dim = config.embedding_dim
        self.encoder = GRUEncoder(config, observer.user_feature_dim + observer.context_dim)
        self.decoder = nn.Sequential(
            nn.Linear(config.hidden_dim, config.hidden_dim),
            nn.ReLU(),
            nn.Linear(config.hidden_dim, config.embedding_dim),
            nn.Tanh(),
        )

    def forward(self, state_batch: StateBatch) -> Tensor:
        """Return G(s), as `(users, embedding_dim)`."""
        return self.decoder(self.encoder(state_batch))

    def forward_train(
        self, state_batch: StateBatch, logged_items: Tensor, sampled_items: SampledItems
    ) -> GeneratorOutput:
        """L_G_sup = ‖e_a - G(s)‖²"""
        generated = self(state_batch).T
        squared_error = (self._embed_items(state_batch, logged_items) - generated).square().sum(0)
        return GeneratorOutput(action=generated[:, None], supervised_loss=squared_error)

    def score_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return -torch.cdist(self(state_batch), self._embed_items(state_batch, items).T).square()

    def compute_log_probabilities(self, state_batch: StateBatch, items: Tensor, sampled_items: SampledItems) -> Tensor:
        """Treat G(s) as the mean of a Gaussian, as its squared loss implies, and normalize over the sample."""
        generated = self(state_batch)
        logits = -(self._embed_items(state_batch, items) - generated.T[:, None]).square().sum(0)
        sample_distances = torch.cdist(generated, self._embed_items(state_batch, sampled_items.items).T)
        sample_logits = sampled_items.log_weight - sample_distances.square()
        return logits - torch.logaddexp(logits, sample_logits.logsumexp(1))

    def sample_priorities(self, state_batch: StateBatch, sampled_items: SampledItems) -> Tensor:
        """G(s) is deterministic, so the priorities are the scores."""
        return self.score_items(state_batch, sampled_items.items)

    def _embed_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return embed_items(state_batch.observer.lookup_embeddings(items), self.embedding_dim)


class PaperDiscriminator(Discriminator):
    """A single network with two classes, negative and positive, whatever `Settings.members` is."""

    storage_keys: ClassVar = {"encoder": "encoder", "action_encoder": "action_encoder", "head": "head"}

    class_fractions: Tensor
    """`(classes, 2)`: the fraction of each feedback class among the logged negatives, and among the positives."""
    log_prior: Tensor
    """`(2, 1, 1)`: the logit correction that undoes the up-sampling of positives."""

    def __init__(
        self, observer: Observer, log_statistics: LogStatistics, settings: Settings, config: GRUGANConfig
    ) -> None:
        super().__init__()
        self.members = 1
        self.negative_class = observer.classes.negative
        self.embedding_dim = config.embedding_dim
        self.encoder = GRUEncoder(config, observer.user_feature_dim + observer.context_dim)
        self.action_encoder = nn.Sequential(nn.Linear(config.embedding_dim, config.hidden_dim), nn.ReLU())
        self.head = nn.Sequential(
            nn.Linear(2 * config.hidden_dim, config.hidden_dim),
            nn.ReLU(),
            nn.Linear(config.hidden_dim, CLASS_COUNT + settings.get_fake_class_count(CLASS_COUNT)),
        )

        frequencies = torch.tensor(log_statistics.class_frequencies)
        labels = self.map_labels(torch.arange(len(frequencies)))
        joint_frequencies = torch.eye(CLASS_COUNT)[labels] * frequencies[:, None]
        label_frequencies = joint_frequencies.sum(0)
        self.register_buffer("class_fractions", joint_frequencies / label_frequencies.clamp(min=1e-9), persistent=False)
        # Positives that are already the majority are not up-sampled.
        rate = label_frequencies[1].clamp(1e-6, 0.5) if config.training.upsample_positives else torch.tensor(0.5)
        self.register_buffer("log_prior", torch.stack([1 - rate, rate]).log()[:, None, None], persistent=False)

    def map_labels(self, feedback: Tensor) -> Tensor:
        return (feedback > self.negative_class).long()

    def embed_user(self, profile: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """The paper has no long-term user embedding, so its dimension is 0."""
        return profile[None, :0]

    def encode(self, context: UserContext) -> Tensor:
        return self.encoder(context.state_batch)

    def classify_action(
        self, encoded: Tensor, action: CandidateFeatures | Tensor, slot: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """D(s, a): one softmax over the real and the fake classes."""
        log_probabilities = self._compute_logits(encoded, action).log_softmax(0)[None]
        return log_probabilities[:, :CLASS_COUNT], log_probabilities[:, CLASS_COUNT:]

    def predict_proba(self, encoded: Tensor, candidates: CandidateFeatures, slot: Tensor | None = None) -> Tensor:
        """Renormalize the real classes, undo the up-sampling, and split both labels into the log's classes."""
        real_logits = self._compute_logits(encoded, candidates)[:CLASS_COUNT]
        label_probabilities = (real_logits + self.log_prior).softmax(0)
        return torch.tensordot(self.class_fractions, label_probabilities, 1)[None]

    def compute_retrieval_keys(self, embeddings: Tensor) -> Tensor:
        return embed_items(embeddings, self.embedding_dim)

    def compute_retrieval_query(self, context: UserContext, encoded: Tensor) -> Tensor:
        """Return the sum of the window's positive items. A constant on the item bias covers windows without any."""
        embeddings, feedback = get_state_window(context.state_batch, self.embedding_dim)
        positive_sum = (embeddings * feedback[..., 1:]).sum(0).T
        return torch.cat([positive_sum[:1] + 1, positive_sum[1:]])

    def _compute_logits(self, encoded: Tensor, action: CandidateFeatures | Tensor) -> Tensor:
        """Return `(real classes + fake classes, candidates, users)`."""
        if isinstance(action, CandidateFeatures):
            action = embed_items(action.embeddings, self.embedding_dim)
        action_hidden = self.action_encoder(action.permute(1, 2, 0))
        return self.head(torch.cat([encoded.expand_as(action_hidden), action_hidden], 2)).permute(2, 0, 1)
