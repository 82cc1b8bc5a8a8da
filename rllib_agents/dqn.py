"""Double DQN with n-step returns, over retrieved candidates. Checkpoints pickle this module's class names."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from recsimu.policies.agents import DQNAgent
from rllib_agents.learner import AgentLearner, AgentModule, Batch, select_next_slate
from rllib_agents.off_policy import OffPolicy, OffPolicyConfig


class DQNModule(AgentModule):
    agent_class = DQNAgent


class DQNLearner(AgentLearner):
    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        self.optimizer = self.create_optimizer("q", self.agent_module.network, config.lr)

    def train_minibatch(self, batch: Batch) -> dict[str, Tensor]:
        """The Q-value of a slate is the mean of its items' Q-values."""
        q_network = self.agent_module.network
        target_network = self.agent_module.target

        with torch.no_grad():
            # Double DQN: the online network selects the next slate, and the target network evaluates it.
            next_slate = select_next_slate(q_network, batch)
            next_q_values = target_network(batch["next_state"], next_slate).mean(1)
            # `reward` is the n-step return. `discount` is γⁿ, or 0 if the episode terminated.
            target_q_values = batch["reward"] + batch["discount"] * next_q_values

        current_q_values = q_network(batch["state"], batch["slate"]).mean(1)
        loss = mse_loss(current_q_values, target_q_values)

        self.optimizer.zero_grad()
        loss.backward()
        self.step_optimizer(self.optimizer)

        self.update_target_network()
        return {"q_loss": loss}


class DQNConfig(OffPolicyConfig):
    """The settings of `DQN`. `OffPolicyConfig` lists those that RLlib does not have."""

    agent_class = DQNAgent
    module_class = DQNModule
    learner_type = DQNLearner

    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class or DQN)


class DQN(OffPolicy):
    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()
