"""Training each ensemble member in a process of its own.

A member starts from the weights, and sees the users and batches, that it would in one trainer. Each process trains its
own generator against its member, and the ensemble keeps the first one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsimu.runtime.map_type import ParallelMap
from recsimu.settings import Settings
from recsimu.training.dataset import Dataset
from recsimu.training.trainer import Trainer

MIN_DISTRIBUTED_EXAMPLES = 1_000_000
"""A training with fewer examples per member would gain less time than the processes need to start."""


@dataclass(frozen=True)
class TrainedMember:
    weights: dict[str, np.ndarray]
    optimizer_states: dict[str, dict[str, np.ndarray]]
    """By parameter name. `Trainer.finalize_model` continues with them."""
    example_count: int
    step_count: int


def should_distribute_members(trainer: Trainer) -> bool:
    is_long = trainer.passes * trainer.batches.examples >= MIN_DISTRIBUTED_EXAMPLES
    return is_long and trainer.model.discriminator.members > 1 and trainer.bagging_mask.is_cpu


def train_members(trainer: Trainer, parallel_map: ParallelMap) -> None:
    """Run all rounds of the new `trainer`, with one job of `parallel_map` for each member."""
    members = range(trainer.model.discriminator.members)
    results = parallel_map(_train_member, members, (trainer.batches.dataset, trainer.settings))
    weights = trainer.model.state_dict()
    parameters = dict(trainer.model.named_parameters())
    # The first member is last, so that its generator remains.
    for member in reversed(members):
        for name, array in results[member].weights.items():
            _write_member_rows(weights[_get_ensemble_name(name, member)], array, member)
        for name, member_state in results[member].optimizer_states.items():
            parameter = parameters[_get_ensemble_name(name, member)]
            state = trainer.discriminator_optimizer.state[parameter]
            for key, array in member_state.items():
                target = state.setdefault(key, parameter.new_zeros(parameter.shape if array.ndim else ()))
                _write_member_rows(target, array, member)
    trainer.round = trainer.rounds
    trainer.step_count = results[0].step_count
    trainer.examples = sum(result.example_count for result in results)


def _train_member(shared: tuple[Dataset, Settings], member: int) -> TrainedMember:
    dataset, settings = shared
    settings = settings.model_copy(update={"device": "cpu"})
    ensemble = Trainer(dataset, settings)
    trainer = Trainer(dataset, settings.model_copy(update={"members": 1}))
    trainer.bagging_mask = ensemble.bagging_mask[member, None]
    ensemble_weights = ensemble.model.state_dict()
    for name, tensor in trainer.model.state_dict().items():
        tensor.copy_(_select_member_rows(ensemble_weights[_get_ensemble_name(name, member)], tensor.shape, member))

    while trainer.round < trainer.rounds:
        trainer.run_round()
    states = trainer.discriminator_optimizer.state
    return TrainedMember(
        weights=_to_arrays(trainer.model.state_dict()),
        optimizer_states={
            name: _to_arrays(states[parameter])
            for name, parameter in trainer.model.named_parameters()
            if parameter in states
        },
        example_count=trainer.examples,
        step_count=trainer.step_count,
    )


def _get_ensemble_name(name: str, member: int) -> str:
    """A `ResponseEnsemble` has a module for each member. In other modules, the members are rows of each tensor."""
    return name.replace("discriminator.networks.0.", f"discriminator.networks.{member}.")


def _select_member_rows(ensemble_tensor: Tensor, member_shape: tuple[int, ...], member: int) -> Tensor:
    """Return a view of `member`, along the dimension in which the shapes differ, if there is one."""
    sizes = zip(ensemble_tensor.shape, member_shape, strict=True)
    return ensemble_tensor[tuple(slice(None) if size == own else slice(member, member + 1) for size, own in sizes)]


def _write_member_rows(ensemble_tensor: Tensor, array: np.ndarray, member: int) -> None:
    _select_member_rows(ensemble_tensor, array.shape, member).copy_(torch.tensor(array))


def _to_arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
