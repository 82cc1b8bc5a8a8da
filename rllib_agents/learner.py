"""The RLModule and Learner base classes of DQN and DDPG. Each algorithm implements `train_minibatch`."""

import copy
import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.torch_utils import clip_gradients
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import get_ema_multi_avg_fn

from recsimu.models.candidate_index import MASKED_SCORE
from recsimu.policies.agents import Agent
from recsimu.policies.candidates import gather_candidates
from recsimu.policies.networks import get_stored_name
from rllib_agents.replay_buffer import Batch

STATE_SPACE_KEY = "state"
CANDIDATE_SPACE_KEY = "options"
"""The keys of the module's observation space. Checkpoints store them."""


class AgentModule(TorchRLModule):
    """The agent's `network`, and its `target` network. The frozen item embeddings are not part of this state."""

    agent_class: ClassVar[type[Agent]]

    def setup(self) -> None:
        (state_size,) = self.observation_space[STATE_SPACE_KEY].shape
        (feature_size,) = self.observation_space[CANDIDATE_SPACE_KEY].shape
        self.network: Any = self.agent_class.create_network(state_size, feature_size, self.model_config)
        self.target: Any = copy.deepcopy(self.network).requires_grad_(False)

    def set_state(self, state: dict[str, Any]) -> None:
        """Also accept the keys of release 0.1.0. RLlib would ignore them, and keep the initial weights."""
        renamed_state = {}
        for name in self.state_dict():
            key = name if name in state else get_stored_name(name)
            if key not in state:
                raise ValueError(f"The state of {type(self).__name__} has no key {name!r}.")
            renamed_state[name] = state[key]
        super().set_state(renamed_state)


class AgentLearner(TorchLearner):
    """Takes one gradient step for every `train_batch_size_per_learner` transitions of an update's batch."""

    step_scale = 1.0
    """Multiplies the learning rates and the speed of the target network."""

    @property
    def agent_module(self) -> AgentModule:
        return self.module[DEFAULT_MODULE_ID].unwrapped()

    def build(self) -> None:
        super().build()
        # Traversing the modules at every step would cost more than averaging their parameters.
        self.online_parameters = list(self.agent_module.network.parameters())
        self.target_parameters = list(self.agent_module.target.parameters())

    def get_weight_vector(self) -> np.ndarray:
        """Return a copy of the parameters of the network and the target network."""
        return parameters_to_vector(self.online_parameters + self.target_parameters).numpy(force=True)

    @torch.no_grad()
    def set_weight_vector(self, vector: np.ndarray) -> None:
        parameters = self.online_parameters + self.target_parameters
        chunks = parameters[0].new_tensor(vector).split([parameter.numel() for parameter in parameters])
        for parameter, chunk in zip(parameters, chunks, strict=True):
            parameter.copy_(chunk.view_as(parameter))

    @abstractmethod
    def train_minibatch(self, batch: Batch) -> dict[str, Tensor]:
        """Update the networks and the target networks on `batch`, and return the losses by name."""

    def _update(self, batch: dict[str, Batch], **kwargs: Any) -> tuple[dict, dict[str, Tensor], dict]:
        """Replace RLlib's loop, whose minibatch iterator, metrics and gradient checks cost more than the networks."""
        columns = dict(batch[DEFAULT_MODULE_ID])
        batch_size = self.config.train_batch_size_per_learner
        for start in range(0, len(columns["reward"]), batch_size):
            minibatch = {name: column[start : start + batch_size] for name, column in columns.items()}
            losses = self.train_minibatch(minibatch)
        self.metrics.log_dict({name: loss.item() for name, loss in losses.items()}, key=DEFAULT_MODULE_ID, window=1)
        total_loss = torch.stack(list(losses.values())).sum().detach()
        return {}, {DEFAULT_MODULE_ID: total_loss}, {}

    def compute_loss_for_module(self, **kwargs: Any) -> Tensor:
        """RLlib declares this abstract, but calls it only from the loop that `_update` replaces."""
        raise NotImplementedError(f"{type(self).__name__} computes its losses in train_minibatch.")

    def create_optimizer(self, name: str, network: nn.Module, learning_rate: float) -> torch.optim.Adam:
        """Return an Adam optimizer for `network`. Checkpoints store its state under `name`, in parameter order."""
        parameters = list(network.parameters())
        optimizer = torch.optim.Adam(parameters, fused=True)
        self.register_optimizer(
            module_id=DEFAULT_MODULE_ID,
            optimizer_name=name,
            optimizer=optimizer,
            params=parameters,
            lr_or_lr_schedule=learning_rate,
        )
        return optimizer

    @torch.no_grad()
    def step_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Call `optimizer.step()` on gradients that are clipped as configured.

        The step is skipped if any gradient is not finite.
        """
        (parameter_group,) = optimizer.param_groups
        parameters = parameter_group["params"]
        gradients = [parameter.grad for parameter in parameters]
        if not math.isfinite(parameters_to_vector(gradients).sum()):
            return
        if self.config.grad_clip:
            gradients_by_parameter = dict(zip(parameters, gradients, strict=True))
            clip_gradients(
                gradients_by_parameter, grad_clip=self.config.grad_clip, grad_clip_by=self.config.grad_clip_by
            )
            for parameter, gradient in gradients_by_parameter.items():
                parameter.grad = gradient
        learning_rate = parameter_group["lr"]
        parameter_group["lr"] = learning_rate * self.step_scale
        optimizer.step()
        parameter_group["lr"] = learning_rate

    def update_target_network(self) -> None:
        """Polyak averaging: set each target parameter to `(1 - tau) * target + tau * parameter`."""
        decay = (1 - self.config.tau) ** self.step_scale
        get_ema_multi_avg_fn(decay)(self.target_parameters, self.online_parameters, None)


def select_next_slate(q_network: nn.Module, batch: Batch) -> Tensor:
    """Return the features, (batch, slate, feature_size), of the next candidates with the highest Q-values."""
    q_values = q_network(batch["next_state"], batch["next_candidates"])
    q_values = torch.where(batch["next_candidate_mask"], q_values, MASKED_SCORE)
    slate_size = batch["slate"].shape[1]
    return gather_candidates(batch["next_candidates"], q_values.topk(slate_size).indices)
