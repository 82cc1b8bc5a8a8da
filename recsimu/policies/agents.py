"""Trained agents as policies. DQN and DDPG act through `compute_decision` both in training and in serving."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.embedding_layout import UNIT_EMBEDDING
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.models.candidate_index import CandidateIndex
from recsimu.policies.base import BuiltInPolicy
from recsimu.policies.candidates import CandidateGenerator, CandidateSet
from recsimu.policies.config import PolicyConfig
from recsimu.policies.networks import HIDDEN_DIMS, ActorCritics, Critic, get_stored_name
from recsimu.simulation.slate_builder import Slates, get_ranking_length

DDPG_DEFAULTS = {
    # The action retrieves the top items, so none is an anchor.
    "top_candidate_count": 0,
    # The items that the action retrieves from the index; unless it is 0, at least 2k for a slate of k.
    "queried_candidate_count": 3,
    # The anchors nearest to the action that the critic scores; at least 2k.
    "nearest_candidate_count": 3,
    # Added to those for each item beyond the log's slate size. The actor was not trained for longer lists, whose items
    # cannot all be near one point.
    "nearest_per_extra_item": 4,
}


@dataclass(frozen=True)
class Decision:
    """The candidates of a batch of users, and the agent's scores for them."""

    candidates: CandidateSet
    values: Tensor
    """(users, candidates). The agent recommends the candidates with the highest values."""
    actor_candidates: CandidateSet | None = None
    """For DDPG, the anchors that the actor weighted."""


class Agent(BuiltInPolicy):
    """A policy that retrieves candidates and ranks them with a trained network. A subclass sets `kind`.

    To use another network, set `network_class` to a module with the constructor and `forward` signatures of `Critic`.
    """

    network_class: ClassVar[type[nn.Module]] = Critic

    def __init__(
        self, fitted: ModelBundle, network: nn.Module | None = None, *, config: Mapping[str, Any] | None = None
    ) -> None:
        """`network` defaults to a newly initialized one. `config` holds `hidden_dims` and `PolicyConfig`'s fields."""
        super().__init__(fitted, config=config)
        self.hidden_dims = tuple((config or {}).get("hidden_dims", HIDDEN_DIMS))
        if network is None:
            generator = self.candidate_generator
            network = self.create_network(generator.state_size, generator.feature_size, config)
        self.network: Any = network

    @classmethod
    def create_network(cls, state_size: int, feature_size: int, config: Mapping[str, Any] | None) -> nn.Module:
        """Return a newly initialized network. Training and serving both build theirs here."""
        return cls.network_class(state_size, feature_size, (config or {}).get("hidden_dims", HIDDEN_DIMS))

    def _set_index(self, index: CandidateIndex) -> None:
        super()._set_index(index)
        self.candidate_generator = CandidateGenerator(self.fitted, index, self.config)

    def compute_decision(
        self, state_batch: StateBatch, k: int, action_mask: ActionMask, noise: Tensor | None = None
    ) -> Decision:
        """Score the candidates for a slate of `k`. `noise`, (users, dim), applies to actions in embedding space."""
        candidates = self.candidate_generator.generate_candidates(state_batch, k, action_mask)
        return Decision(candidates, self.network(candidates.state, candidates.features))

    def rank_candidates(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        decision = self.compute_decision(state_batch, k, action_mask)
        return decision.candidates.rank_by(decision.values, get_ranking_length(k, action_mask))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"hidden_dims": list(self.hidden_dims)}

    def get_weights(self) -> dict[str, np.ndarray]:
        return {_get_array_key(name): tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    @classmethod
    def from_weights(
        cls, fitted: ModelBundle, weights: dict[str, np.ndarray], config: Mapping[str, Any] | None = None
    ) -> Self:
        agent = cls(fitted, config=config)
        network = agent.network
        network.load_state_dict({name: torch.tensor(weights[_get_array_key(name)]) for name in network.state_dict()})
        network.requires_grad_(False).to(fitted.rewards.device)
        return agent

    @classmethod
    def from_module_state(
        cls, fitted: ModelBundle, module_state: Mapping[str, np.ndarray], config: Mapping[str, Any] | None = None
    ) -> Self:
        """Build the policy from the state of a trained RLModule whose attribute `network` is the policy's network."""
        weights = {
            _get_array_key(name.removeprefix("network.")): array
            for name, array in module_state.items()
            if name.startswith("network.")
        }
        return cls.from_weights(fitted, weights, config)


class DQNAgent(Agent):
    """Computes each candidate's Q-value independently. A slate is the top k, as in SlateQ."""

    kind = "dqn"


class DDPGAgent(Agent):
    """Wolpertinger: the actor's point in embedding space queries the index, and the first critic ranks the result.

    The point is a weighted mean of anchors: the unseen items of several topics, and the recent positives. The critic
    scores the user's best items near the point, and the nearest anchors.
    """

    kind = "ddpg"
    network_class = ActorCritics

    def __init__(
        self, fitted: ModelBundle, network: nn.Module | None = None, *, config: Mapping[str, Any] | None = None
    ) -> None:
        config = DDPG_DEFAULTS | dict(config or {})
        super().__init__(fitted, network, config=config)
        self.action_config = {name: config[name] for name in DDPG_DEFAULTS if name not in PolicyConfig.model_fields}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.action_config

    def compute_decision(
        self, state_batch: StateBatch, k: int, action_mask: ActionMask, noise: Tensor | None = None
    ) -> Decision:
        generator = self.candidate_generator
        retrieval = generator.retrieve_items(state_batch, k, action_mask)
        anchors = generator.describe_retrieved(retrieval)
        unit_embeddings = embedding(anchors.items, self.observer.short_term_embeddings)[..., UNIT_EMBEDDING]
        weights = self.network.actor(anchors.state, anchors.features, anchors.items != PADDING_INDEX)
        action = weights[:, None] @ unit_embeddings
        if noise is not None:
            action = action + noise[:, None]

        indices, items = anchors.select_top_k((unit_embeddings * action).sum(2), self._get_nearest_count(k))
        features = anchors.gather_features(indices)
        if queried_count := self.action_config["queried_candidate_count"]:
            retrieval = generator.retrieve_near_action(
                retrieval, action[:, 0], max(queried_count, 2 * k), excluded=items
            )
            queried = generator.describe_retrieved(retrieval)
            items = torch.cat([items, queried.items], 1)
            features = torch.cat([features, queried.features], 1)
        q_values = self.network.critics[0](anchors.state, features)
        return Decision(CandidateSet(items, features, anchors.state), q_values, actor_candidates=anchors)

    def _get_nearest_count(self, k: int) -> int:
        trained_count = min(k, self.fitted.log_statistics.slate_size)
        count = 2 * trained_count + self.action_config["nearest_per_extra_item"] * (k - trained_count)
        return max(self.action_config["nearest_candidate_count"], count)


def _get_array_key(parameter_name: str) -> str:
    return f"agent.{get_stored_name(parameter_name)}"
