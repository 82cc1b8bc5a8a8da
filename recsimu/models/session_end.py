"""The probability that a session ends after an event."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from recsimu.features.observer import Observer
from recsimu.features.state_batch import CandidateFeatures, StateBatch
from recsimu.models.config import SessionEndConfig
from recsimu.models.layers import ALL_MEMBERS, Tower

SESSION_STEP_FEATURE_COUNT = 2


class SessionEndModel(nn.Module):
    storage_keys: ClassVar = {"network": "network", "input_moments": "input_moments"}

    input_moments: Tensor
    """`(2, input_dim, 1, 1)`: the running mean of the inputs, then that of their squares."""

    def __init__(self, observer: Observer, member_count: int, config: SessionEndConfig) -> None:
        super().__init__()
        self.config = config
        state_dim = observer.short_term_dim + SESSION_STEP_FEATURE_COUNT
        input_dim = state_dim + observer.cross_feature_dim
        self.network = Tower(member_count, input_dim, config.hidden_dim, len(observer.classes))
        self.item_dependent_indices = [*observer.item_dependent_indices, *range(state_dim, input_dim)]
        self.register_buffer("input_moments", torch.stack([torch.zeros(input_dim, 1, 1), torch.ones(input_dim, 1, 1)]))

    def forward(
        self, state_batch: StateBatch, candidates: CandidateFeatures, session_step: Tensor, members: slice = ALL_MEMBERS
    ) -> Tensor:
        """Return a logit for each feedback class, as `(members, classes, candidates, users)`.

        `session_step`, `(users,)`, counts the earlier steps of the session.
        """
        log_step = torch.log(session_step[None] + 1.0) - 1
        is_first_step = (session_step[None] == 0).float()
        state = torch.cat([state_batch.short_term_features, log_step, is_first_step])
        inputs = torch.cat([state[:, None].expand(-1, *candidates.items.shape), candidates.cross_features])
        if torch.is_grad_enabled() and self.network.input_layer.weight.requires_grad:
            batch_moments = torch.stack([inputs, inputs.square()]).mean((2, 3), keepdim=True)
            self.input_moments.lerp_(batch_moments, self.config.moment_update_rate)
        mean, mean_square = self.input_moments
        clip_limit = self.config.max_z_score * (mean_square - mean.square()).relu().sqrt()
        return self.network((inputs - mean).clamp(-clip_limit, clip_limit), members) - self.config.logit_offset

    def scale_item_effects(self, scale: float) -> None:
        """Multiply the weights on item-dependent inputs by `scale`."""
        self.network.input_layer.weight[..., self.item_dependent_indices] *= scale
