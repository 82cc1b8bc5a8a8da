"""The paper's baselines: predictors of feedback, and recommenders that imitate the logging policy."""

import math
from abc import ABC, abstractmethod
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.observer import Observer
from recsimu.features.state_batch import StateBatch
from recsimu.models.base import NegativeSampler
from recsimu.models.gru_gan import EMBEDDING_DIM, HIDDEN_DIM, GRUEncoder, embed_items, get_state_window
from recsimu.training.batches import Batch, BatchLoader

FEEDBACK_CLASS_COUNT = 2
POOLED_STATE_DIM = FEEDBACK_CLASS_COUNT * (EMBEDDING_DIM + 1)
"""For each feedback class, the mean item embedding and the fraction of the window."""
UPSAMPLED_POSITIVE_RATE = 0.5
NEGATIVE_SAMPLE_COUNT = 128
DEEP_HIDDEN_DIM = 32
PAIR_CHUNK_SIZE = 100_000
"""The number of (user, item) pairs that Wide & Deep scores at once."""


class BaselineNetwork(nn.Module, ABC):
    """The layers and the loss of a baseline."""

    upsamples_positives = False

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor: ...


class Baseline:
    """Trains a network with Adam, on the same batches as RecSimu."""

    def __init__(
        self, network: BaselineNetwork, loader: BatchLoader, *, batch_size: int, step_count: int, learning_rate: float
    ) -> None:
        self.observer = loader.observers[0]
        self.positive_rate = loader.dataset.positive_rate
        self.network = network.to(self.observer.item_embeddings.device)
        self.optimizer = torch.optim.AdamW(network.parameters(), lr=learning_rate, weight_decay=0.0, fused=True)
        batches = loader.iterate_training(batch_size, 0.0, upsample=network.upsamples_positives)
        self.batches = islice(batches, step_count)

    def fit(self) -> int:
        example_count = 0
        for batch in self.batches:
            self.network.compute_loss(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            example_count += len(batch)
        return example_count


class RandomPredictor:
    """Predicts a uniformly random score."""

    THRESHOLD = 0.5

    def __init__(self, observer: Observer, seed: int) -> None:
        self.observer = observer
        self.torch_generator = torch.Generator().manual_seed(seed)

    def fit(self) -> int:
        return 0

    def predict(self, state_batch: StateBatch, items: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = torch.rand(len(items), generator=self.torch_generator)
        return scores, scores


class FeedbackBaseline(Baseline):
    """A predictor whose network returns the `(users,)` logit of a positive, under up-sampled positives."""

    def predict(self, state_batch: StateBatch, items: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = self.network(state_batch, items)
        # Up-sampling shifted the log-odds by a known amount. A log with a majority of positives was not up-sampled.
        positive_rate = min(self.positive_rate, UPSAMPLED_POSITIVE_RATE)
        prior_log_odds = math.log(positive_rate / (1 - positive_rate))
        return logits, (logits + prior_log_odds).sigmoid()


class LogisticRegression(BaselineNetwork):
    """LR: logistic regression on the window's concatenated [e; f] and the action's e, with a squared loss."""

    upsamples_positives = True

    def __init__(self, window_length: int) -> None:
        super().__init__()
        self.linear = nn.Linear(window_length * (EMBEDDING_DIM + FEEDBACK_CLASS_COUNT) + EMBEDDING_DIM, 1)
        nn.init.zeros_(self.linear.weight)

    def forward(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        embeddings, feedback = get_state_window(state_batch)
        state = torch.cat([embeddings, feedback], dim=2).transpose(0, 1).flatten(1)
        return self.linear(torch.cat([state, _embed_actions(state_batch, items)], dim=1)).squeeze(1)

    def compute_loss(self, batch: Batch) -> Tensor:
        probabilities = self(batch.state_batch, batch.item).sigmoid()
        return (probabilities - _get_positive_labels(batch)).square().mean()


class StateActionNetwork(nn.Module):
    """Maps (s, a) to `(2, users)` outputs, for negative and for positive feedback, with layers of RecSimu's size."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = GRUEncoder()
        self.action_layer = nn.Sequential(nn.Linear(EMBEDDING_DIM, HIDDEN_DIM), nn.ReLU())
        self.head = nn.Sequential(
            nn.Linear(2 * HIDDEN_DIM, HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, FEEDBACK_CLASS_COUNT)
        )

    def forward(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        state = self.encoder(state_batch)
        action = self.action_layer(_embed_actions(state_batch, items))
        return self.head(torch.cat([state, action], dim=1)).T


class GRUClassifier(BaselineNetwork):
    """GRU: a `StateActionNetwork` trained with cross-entropy."""

    upsamples_positives = True

    def __init__(self) -> None:
        super().__init__()
        self.classifier = StateActionNetwork()

    def forward(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        negative_logits, positive_logits = self.classifier(state_batch, items)
        return positive_logits - negative_logits

    def compute_loss(self, batch: Batch) -> Tensor:
        return binary_cross_entropy_with_logits(self(batch.state_batch, batch.item), _get_positive_labels(batch))


class FeedbackGAN(GRUClassifier):
    """GAN: the generator maps (s, a) to feedback, and a discriminator separates real from generated (s, a, feedback).

    With a `supervised_weight` on the cross-entropy against the logged feedback, this is GAN-s. Both losses take the
    exact expectation over the two feedback classes, because a soft label is trivial to separate from a real one.
    """

    def __init__(self, supervised_weight: float = 0.0) -> None:
        super().__init__()
        self.discriminator = StateActionNetwork()
        self.supervised_weight = supervised_weight

    def compute_loss(self, batch: Batch) -> Tensor:
        logits = self(batch.state_batch, batch.item)
        labels = _get_positive_labels(batch)
        # These three have the shape (2, users).
        generated_distribution = torch.stack([-logits, logits]).sigmoid()
        logged_distribution = torch.stack([1 - labels, labels])
        real_logits = self.discriminator(batch.state_batch, batch.item)

        real_term = logged_distribution * logsigmoid(real_logits)
        fake_term = generated_distribution.detach() * logsigmoid(-real_logits)
        discriminator_loss = -(real_term + fake_term).sum(0).mean()
        generator_loss = -(generated_distribution * logsigmoid(real_logits.detach())).sum(0).mean()
        supervised_loss = binary_cross_entropy_with_logits(logits, labels)
        return discriminator_loss + generator_loss + self.supervised_weight * supervised_loss


class RankingBaseline(Baseline):
    """A recommender whose network is a `RankingNetwork`."""

    def score_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return self.network(state_batch, items)


class RankingNetwork(BaselineNetwork):
    """Learns to select the logged item, with a sampled softmax.

    An item has its frozen embedding e, a learned offset to it, and a bias initialized to its log-popularity.
    """

    def __init__(
        self, item_counts: Tensor, negative_sampler: NegativeSampler, torch_generator: torch.Generator
    ) -> None:
        super().__init__()
        self.negative_sampler = negative_sampler
        self.torch_generator = torch_generator
        self.embedding_offsets = nn.Parameter(torch.zeros(len(item_counts), EMBEDDING_DIM))
        self.item_biases = nn.Parameter(item_counts.float().log1p())

    @abstractmethod
    def compute_query(self, state_batch: StateBatch) -> Tensor:
        """Return the `(users, dim)` representation of the state."""

    def score_pairs(self, query: Tensor, keys: Tensor) -> Tensor:
        """Return `(users, items)` scores, for shared `(1, items, dim)` or per-user `(users, items, dim)` keys."""
        if len(keys) == 1:
            return query @ keys[0].T
        return (query[:, None] @ keys.mT).squeeze(1)

    def get_training_mask(self, batch: Batch) -> Tensor:
        """Return the `(users,)` mask of the events that contribute to the loss."""
        return batch.item != PADDING_INDEX

    def forward(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return self._compute_logits(state_batch, self.compute_query(state_batch), items[None])

    def compute_loss(self, batch: Batch) -> Tensor:
        query = self.compute_query(batch.state_batch)
        negatives = self.negative_sampler(NEGATIVE_SAMPLE_COUNT, self.torch_generator)
        logged_logits = self._compute_logits(batch.state_batch, query, batch.item[:, None])
        negative_logits = self._compute_logits(batch.state_batch, query, negatives.items[None]) + negatives.log_weight
        negative_logits = negative_logits.masked_fill(negatives.items == batch.item[:, None], -torch.inf)
        log_likelihoods = torch.cat([logged_logits, negative_logits], dim=1).log_softmax(1)[:, 0]
        mask = self.get_training_mask(batch)
        return -log_likelihoods.where(mask, 0).sum() / mask.sum().clamp(min=1)

    def _compute_logits(self, state_batch: StateBatch, query: Tensor, items: Tensor) -> Tensor:
        frozen_embeddings = embed_items(state_batch.observer.lookup_embeddings(items)).permute(1, 2, 0)
        return self.score_pairs(query, frozen_embeddings + self.embedding_offsets[items]) + self.item_biases[items]


class FactorizationMachine(RankingNetwork):
    """FM over the pooled state and the item. Terms without the item do not affect a ranking, and are omitted."""

    def __init__(
        self, item_counts: Tensor, negative_sampler: NegativeSampler, torch_generator: torch.Generator
    ) -> None:
        super().__init__(item_counts, negative_sampler, torch_generator)
        self.state_factors = nn.Linear(POOLED_STATE_DIM, EMBEDDING_DIM)

    def compute_query(self, state_batch: StateBatch) -> Tensor:
        return self.state_factors(_pool_state(state_batch))


class WideAndDeep(RankingNetwork):
    """A linear model on the cross features of the pooled state and the item, plus an MLP on their concatenation."""

    def __init__(
        self, item_counts: Tensor, negative_sampler: NegativeSampler, torch_generator: torch.Generator
    ) -> None:
        super().__init__(item_counts, negative_sampler, torch_generator)
        self.wide = nn.Linear(POOLED_STATE_DIM, EMBEDDING_DIM)
        self.state_layer = nn.Linear(POOLED_STATE_DIM, DEEP_HIDDEN_DIM)
        self.item_layer = nn.Linear(EMBEDDING_DIM, DEEP_HIDDEN_DIM, bias=False)
        self.deep = nn.Sequential(
            nn.ReLU(), nn.Linear(DEEP_HIDDEN_DIM, DEEP_HIDDEN_DIM // 2), nn.ReLU(), nn.Linear(DEEP_HIDDEN_DIM // 2, 1)
        )

    def compute_query(self, state_batch: StateBatch) -> Tensor:
        return _pool_state(state_batch)

    def score_pairs(self, query: Tensor, keys: Tensor) -> Tensor:
        state_hidden = self.state_layer(query)[:, None]
        item_chunks = self.item_layer(keys).split(max(PAIR_CHUNK_SIZE // len(query), 1), dim=1)
        deep_scores = torch.cat([self.deep(state_hidden + chunk).squeeze(2) for chunk in item_chunks], dim=1)
        return super().score_pairs(self.wide(query), keys) + deep_scores


class GRU4Rec(RankingNetwork):
    """A GRU over the window, which predicts the next item with positive feedback."""

    def __init__(
        self, item_counts: Tensor, negative_sampler: NegativeSampler, torch_generator: torch.Generator
    ) -> None:
        super().__init__(item_counts, negative_sampler, torch_generator)
        self.encoder = GRUEncoder()
        self.output_layer = nn.Linear(HIDDEN_DIM, EMBEDDING_DIM)

    def compute_query(self, state_batch: StateBatch) -> Tensor:
        return self.output_layer(self.encoder(state_batch))

    def get_training_mask(self, batch: Batch) -> Tensor:
        return super().get_training_mask(batch) & _get_positive_labels(batch).bool()


def _pool_state(state_batch: StateBatch) -> Tensor:
    """Return `(users, POOLED_STATE_DIM)`: for each feedback class, its shrunk mean embedding and its fraction."""
    embeddings, feedback = get_state_window(state_batch)
    window_length = len(feedback)
    embedding_sums = torch.einsum("nue,nuf->ufe", embeddings, feedback)
    counts = feedback.sum(0)[:, :, None]
    return torch.cat([embedding_sums / (counts + 1), counts / window_length], dim=2).flatten(1)


def _embed_actions(state_batch: StateBatch, items: Tensor) -> Tensor:
    """Return the `(users, EMBEDDING_DIM)` embeddings of `(users,)` items."""
    return embed_items(state_batch.observer.lookup_embeddings(items)).T


def _get_positive_labels(batch: Batch) -> Tensor:
    return (batch.feedback > batch.state_batch.observer.classes.negative).float()
