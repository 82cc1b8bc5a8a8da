"""The interfaces through which the trainer, the simulator and the policies use the networks.

Users are the last dimension of every tensor here, so that each operation runs over long contiguous rows. A new
response model normally subclasses the batch-first `response_model.ResponseModel` and needs none of these classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recsimu.features.observer import Observer
from recsimu.features.state_batch import CandidateFeatures, StateBatch
from recsimu.models.layers import ALL_MEMBERS


@dataclass(frozen=True)
class UserContext:
    """The discriminator's input about a batch of users, apart from the candidates."""

    state_batch: StateBatch
    user_embedding: Tensor
    """`(members, dim, users)`, inferred from logged events."""
    uses_future_events: Tensor
    """`(users,)`: 1 where `user_embedding` also depends on later events, else 0."""
    members: slice
    exposure_logit: Tensor | None = None
    """`(candidates, users)` logits of the exposure model. They exist only for users of the training log."""
    simulated: bool = False
    """Whether the recent events come from a simulated policy and not from the log."""


@dataclass(frozen=True)
class GeneratorOutput:
    """The generator's output for a batch of logged events."""

    action: Tensor
    """G(s): sampled items `(1, users)`, or embeddings `(dim, 1, users)` for the paper's generator."""
    supervised_loss: Tensor
    """`(users,)` L_G_sup of each event."""
    log_probability: Tensor | None = None
    """`(users,)` log-probabilities of sampled items, for the score-function gradient. None for embeddings."""


@dataclass(frozen=True)
class SampledItems:
    """An importance sample of the catalog, which makes the generator's cost independent of the catalog size."""

    items: Tensor
    """`(samples,)`"""
    log_weight: Tensor
    """`(samples,)` log importance weights. The first occurrence of a duplicate has all of its weight."""
    random: torch.Generator


class Discriminator(nn.Module, ABC):
    """An ensemble of response models: it predicts the feedback on candidates, and optionally real against fake."""

    members: int
    """The ensemble size."""
    has_adversarial_head: bool = True
    """Whether `classify_action` is implemented. Otherwise the trainer uses only the supervised loss."""

    @abstractmethod
    def embed_user(self, profile: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Map `(profile_dim, users)` to the `(members, dim, users)` embedding that is constant in an episode."""

    @abstractmethod
    def encode(self, context: UserContext) -> Any:
        """Return the intermediate result that does not depend on the candidates: `encoded` in the other methods."""

    @abstractmethod
    def predict_proba(self, encoded: Any, candidates: CandidateFeatures, slot: Tensor | None = None) -> Tensor:
        """Return p(class | s, a, real) as `(members, classes, candidates, users)`.

        `slot` holds the slate positions and broadcasts to `(candidates, users)`. None applies no position bias.
        """

    def classify_action(
        self, encoded: Any, action: CandidateFeatures | Tensor, slot: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return log p(real k | s, a) and log p(fake k | s, a), each `(members, classes, candidates, users)`."""
        raise NotImplementedError(f"{type(self).__name__} has no adversarial head.")

    @abstractmethod
    def compute_retrieval_keys(self, embeddings: Tensor) -> Tensor:
        """Map item embeddings `(columns, items)` to the first member's keys `(dim, items)`.

        Candidate retrieval selects the items with the highest `query · key`.
        """

    @abstractmethod
    def compute_retrieval_query(self, context: UserContext, encoded: Any) -> Tensor:
        """Return the `(dim, users)` queries for `compute_retrieval_keys`."""

    def scale_item_effects(self, scale: float) -> None:
        """Multiply the dependence of the logits on candidates and on earlier items by `scale`, in place.

        The trainer calls it, without gradients, only on an ensemble of several members.
        """
        raise NotImplementedError(f"{type(self).__name__} has several members, so it must define scale_item_effects.")

    def fit_gate_limits(self, examples: Iterable[tuple[Any, CandidateFeatures]]) -> None:
        """After training, fit the limits on simulated predictions to batches of logged `(encoded, candidates)`."""

    def precompute_item_embeddings(self, table: Tensor) -> None:
        """After training, cache results for `table`, which is the only item table from then on."""

    def map_labels(self, feedback: Tensor) -> Tensor:
        """Map feedback classes to the classes of `classify_action`."""
        return feedback

    def build_context(self, state_batch: StateBatch, members: slice = ALL_MEMBERS) -> UserContext:
        """Return the context that a live system has: from past events only, and without exposure logits."""
        return UserContext(
            state_batch=state_batch,
            user_embedding=self.embed_user(state_batch.profile, members),
            uses_future_events=torch.zeros_like(state_batch.state[0]),
            members=members,
        )


class Generator(nn.Module, ABC):
    """A model of the logging policy."""

    @abstractmethod
    def forward_train(
        self, state_batch: StateBatch, logged_items: Tensor, sampled_items: SampledItems
    ) -> GeneratorOutput:
        """Generate an action for each user, and compute the imitation loss on the `(users,)` `logged_items`."""

    @abstractmethod
    def score_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        """Return `(users, items)` scores that increase with the probability under the logging policy."""

    @abstractmethod
    def compute_log_probabilities(self, state_batch: StateBatch, items: Tensor, sampled_items: SampledItems) -> Tensor:
        """Return the logging policy's log-probability of each of the `(candidates, users)` `items`."""

    @abstractmethod
    def sample_priorities(self, state_batch: StateBatch, sampled_items: SampledItems) -> Tensor:
        """Return `(users, samples)` priorities, whose top k are a sample of k items without replacement."""

    def precompute_item_embeddings(self, table: Tensor) -> None:
        """After training, cache results for `table`, which is the only item table from then on."""


class NegativeSampler:
    """Samples the items that have training events, from an equal mixture of their popularity and a uniform law."""

    def __init__(self, observer: Observer, counts: Tensor) -> None:
        has_events = (counts > 0).double()
        probabilities = (counts / counts.sum() + has_events / has_events.sum()) / 2
        self.probabilities = probabilities.to(observer.item_embeddings.device)
        self.cumulative_probabilities = self.probabilities.cumsum(0)

    def __call__(self, size: int, random: torch.Generator) -> SampledItems:
        """Return a stratified sample of `size` items, in ascending order."""
        offsets = torch.rand(size, generator=random, device=self.probabilities.device)
        return SampledItems(*self.select_strata(offsets), random)

    def select_strata(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the item at each of the `(strata,)` `offsets` within its stratum, from 0 to 1, and its log weight."""
        cumulative = self.cumulative_probabilities
        size = len(offsets)
        strata = torch.arange(size, device=cumulative.device)
        quantiles = (strata + offsets) / size
        items = torch.searchsorted(cumulative, quantiles.double() * cumulative[-1] * (1 - 1e-12), right=True)
        run_starts = torch.searchsorted(items, items)
        run_ends = torch.searchsorted(items, items, right=True)
        draw_counts = torch.where(run_starts == strata, run_ends - run_starts, 0)
        log_weight = torch.log(draw_counts / (size * self.probabilities[items])).float()
        return items, log_weight
