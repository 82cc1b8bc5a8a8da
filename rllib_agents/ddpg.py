"""Wolpertinger DDPG with twin critics and n-step returns. Checkpoints pickle this module's class names.

The actor outputs an embedding, which queries the candidate index, and the first critic ranks the result. The learner
represents an action by the same weighted mean of the anchors' features as the action is of their embeddings.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from recsimu.policies.agents import DDPGAgent
from rllib_agents.learner import AgentLearner, AgentModule, Batch
from rllib_agents.off_policy import OffPolicy, OffPolicyConfig

ENTROPY_COEFFICIENT = 0.01
"""Keeps the actor's softmax from saturating, where its gradient would vanish."""
ACTOR_BATCH_FRACTION = 0.25
"""The fraction of each minibatch that trains the actor. It scores every anchor, a critic only the slate."""
ACTOR_LEARNING_RATE_FACTOR = 0.5


class DDPGModule(AgentModule):
    agent_class = DDPGAgent


class DDPGLearner(AgentLearner):
    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        network = self.agent_module.network
        self.actor_optimizer = self.create_optimizer("actor", network.actor, ACTOR_LEARNING_RATE_FACTOR * config.lr)
        self.critic_optimizer = self.create_optimizer("critics", network.critics, config.lr)

    def train_minibatch(self, batch: Batch) -> dict[str, Tensor]:
        """The Q-value of a slate is the mean of its items' Q-values."""
        network = self.agent_module.network
        target_network = self.agent_module.target
        next_state, anchors, anchor_mask = batch["next_state"], batch["next_candidates"], batch["next_candidate_mask"]

        with torch.no_grad():
            # Clipped double Q-learning: the target actor selects the next action, and the lower target value counts.
            next_action = target_network.actor(next_state, anchors, anchor_mask)[:, None] @ anchors
            twin_q_values = [critic(next_state, next_action)[:, 0] for critic in target_network.critics]
            next_q_values = torch.minimum(*twin_q_values)
            # `reward` is the n-step return. `discount` is γⁿ, or 0 if the episode terminated.
            target_q_values = batch["reward"] + batch["discount"] * next_q_values

        current_q_values = [critic(batch["state"], batch["slate"]).mean(1) for critic in network.critics]
        critic_loss = mse_loss(current_q_values[0], target_q_values) + mse_loss(current_q_values[1], target_q_values)

        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.step_optimizer(self.critic_optimizer)

        # The policy gradient passes through the frozen target critic, so this loss changes no critic.
        rows = slice(math.ceil(ACTOR_BATCH_FRACTION * len(target_q_values)))
        weights = network.actor(next_state[rows], anchors[rows], anchor_mask[rows])
        action_q_values = target_network.critics[0](next_state[rows], weights[:, None] @ anchors[rows])
        entropy = -(weights * (weights + 1e-8).log()).sum(1)
        actor_loss = -action_q_values.mean() - ENTROPY_COEFFICIENT * entropy.mean()

        self.actor_optimizer.zero_grad()
        actor_loss.backward()
        self.step_optimizer(self.actor_optimizer)

        self.update_target_network()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}


class DDPGConfig(OffPolicyConfig):
    """The settings of `DDPG`. `OffPolicyConfig` lists those that RLlib does not have."""

    agent_class = DDPGAgent
    module_class = DDPGModule
    learner_type = DDPGLearner

    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class or DDPG)
        self.training(action_noise=0.4, epsilon=0.05)


class DDPG(OffPolicy):
    @classmethod
    def get_default_config(cls) -> DDPGConfig:
        return DDPGConfig()
