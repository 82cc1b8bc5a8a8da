"""The agents' networks. They are separate from the training code, so that serving needs no Ray."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsimu.models.candidate_index import MASKED_SCORE

HIDDEN_DIMS = (64, 32)
PREDICTED_REWARD_FEATURE = 0
"""The index of the simulator's predicted reward among a candidate's features."""
LOGIT_SCALE = 10.0
"""The inverse temperature of a softmax over candidate scores, which are in units of a typical positive reward."""

STORED_ATTRIBUTE_NAMES = {
    "state_layer": "state",
    "candidate_layer": "item",
    "head": "head",
    "scorer": "preference",
    "actor": "actor",
    "critics": "critics",
}
"""Attribute name -> its name in saved policies and in release 0.1.0's checkpoints. The values must never change."""


def get_stored_name(parameter_name: str) -> str:
    """Return the stored form of a `state_dict` key, such as `actor.preference.item.weight`."""
    return ".".join(STORED_ATTRIBUTE_NAMES.get(attribute, attribute) for attribute in parameter_name.split("."))


class Critic(nn.Module):
    """Q(s, item): the predicted immediate reward, plus a learned residual for all later rewards."""

    def __init__(self, state_size: int, feature_size: int, hidden_dims: Sequence[int] = HIDDEN_DIMS) -> None:
        super().__init__()
        # These two layers equal one on the concatenated inputs, but project the state only once per user.
        self.state_layer = nn.Linear(state_size, hidden_dims[0])
        self.candidate_layer = nn.Linear(feature_size, hidden_dims[0], bias=False)
        # An untrained network then ranks as the predicted rewards do.
        nn.init.zeros_(self.candidate_layer.weight)
        self.head = nn.Sequential()
        for input_dim, output_dim in zip(hidden_dims, [*hidden_dims[1:], 1], strict=True):
            self.head.append(nn.ReLU(inplace=True))
            self.head.append(nn.Linear(input_dim, output_dim))

    def forward(self, state: Tensor, features: Tensor) -> Tensor:
        """Return (users, candidates). `state` is (users, state_size), `features` (users, candidates, feature_size)."""
        hidden = self.candidate_layer(features).add_(self.state_layer(state)[:, None])
        return features[..., PREDICTED_REWARD_FEATURE] + self.head(hidden).squeeze(-1)


class Actor(nn.Module):
    """μ(s): a point in embedding space, expressed as a weighted mean of the candidates' embeddings."""

    def __init__(self, state_size: int, feature_size: int, hidden_dims: Sequence[int] = HIDDEN_DIMS) -> None:
        super().__init__()
        self.scorer = Critic(state_size, feature_size, hidden_dims)

    def forward(self, state: Tensor, features: Tensor, candidate_mask: Tensor) -> Tensor:
        """Return the weights, (users, candidates). They are 0 where `candidate_mask` is False."""
        return compute_masked_logits(self.scorer(state, features), candidate_mask).softmax(1)


class ActorCritics(nn.Module):
    """DDPG's actor and its twin critics."""

    def __init__(self, state_size: int, feature_size: int, hidden_dims: Sequence[int] = HIDDEN_DIMS) -> None:
        super().__init__()
        self.actor = Actor(state_size, feature_size, hidden_dims)
        self.critics = nn.ModuleList(Critic(state_size, feature_size, hidden_dims) for _ in range(2))


def compute_masked_logits(scores: Tensor, candidate_mask: Tensor) -> Tensor:
    """Convert `scores`, (users, candidates), to logits that give probability 0 where `candidate_mask` is False."""
    return torch.where(candidate_mask, scores * LOGIT_SCALE, MASKED_SCORE)
