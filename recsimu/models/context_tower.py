"""The dependence of a user's long-term preferences on the current context."""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from recsimu.features.context_table import INDICATOR_COLUMNS
from recsimu.features.embedding_layout import FACTOR_COUNT
from recsimu.features.observer import Observer
from recsimu.features.side_blocks import ContextualProfileBlock
from recsimu.models.layers import EnsembleLinear

PRIOR_FRACTION = 0.5
"""The prior of a mean within one context, as a fraction of the profile's."""
TOKEN_STATISTIC_COUNT = 3


class ContextTower(nn.Module):
    """Maps the context, the user's logged events in that context, and the user embedding to `output_dim` values."""

    storage_keys: ClassVar = {"input_layer": "input_layer", "user_layer": "user_layer", "output_layer": "output_layer"}

    def __init__(self, observer: Observer, member_count: int, user_dim: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        profile_block = cast(ContextualProfileBlock, observer.profile_block)
        self.profile_rows = profile_block.context_rows
        self.profile_sizes = profile_block.context_sizes
        self.indicator_count = profile_block.indicator_count
        self.preference_count = profile_block.preference_count
        self.statistic_sizes = [TOKEN_STATISTIC_COUNT * self.indicator_count, self.preference_count * FACTOR_COUNT]
        self.output_sizes = [hidden_dim, output_dim]
        input_dim = observer.context_dim + TOKEN_STATISTIC_COUNT + 1 + FACTOR_COUNT
        # One matrix product computes both the hidden layer and a skip connection.
        self.input_layer = EnsembleLinear(member_count, input_dim, hidden_dim + output_dim)
        self.user_layer = EnsembleLinear(member_count, user_dim, hidden_dim, gain=0.5)
        self.output_layer = EnsembleLinear(member_count, hidden_dim, output_dim, gain=0.0)
        with torch.no_grad():
            self.input_layer.weight[:, hidden_dim:] = 0

    def compute_user_statistics(self, profile: Tensor) -> Tensor:
        """From `(profile_dim, users)` to statistics within each context, which are constant in an episode."""
        frequencies, residuals, preferences = profile[self.profile_rows].split(self.profile_sizes)
        scales = 1 / (frequencies + PRIOR_FRACTION * profile[self.profile_rows.stop])
        preferences = preferences.unflatten(0, (self.preference_count, FACTOR_COUNT))
        preferences = preferences * scales[: self.preference_count, None]
        return torch.cat([frequencies, frequencies * scales, residuals * scales, preferences.flatten(0, 1)])

    def forward(self, context: Tensor, user_statistics: Tensor, user_embedding: Tensor, members: slice) -> Tensor:
        """Return `(members, output_dim, users)`.

        Args:
            context: `(context_dim, users)`.
            user_statistics: The result of `compute_user_statistics`.
            user_embedding: `(members, user_dim, users)`.
            members: The members of `user_embedding`.
        """
        indicators = context[INDICATOR_COLUMNS]
        token_statistics, preferences = user_statistics.split(self.statistic_sizes)
        token_statistics = token_statistics.reshape(TOKEN_STATISTIC_COUNT, self.indicator_count, -1)
        preferences = preferences.reshape(self.preference_count, FACTOR_COUNT, -1)
        # This distinguishes a user who is new to the context from a history that was given without context.
        known_fraction = token_statistics[0].sum(0, keepdim=True).clamp(max=1)
        inputs = [
            context,
            (token_statistics * indicators).sum(1),
            known_fraction,
            (preferences * indicators[: self.preference_count, None]).sum(0),
        ]
        hidden, skip = self.input_layer.forward_shared(torch.cat(inputs), members).split(self.output_sizes, 1)
        return skip + self.output_layer((hidden + self.user_layer(user_embedding, members)).relu(), members)
