"""Conversion between a module's weights and the named arrays of an artifact.

A module class can declare `storage_keys`, which maps each of its attributes that holds state to its stored name. A
renamed attribute then changes no artifact. Without the table, as in torch's own layers, attribute names are stored.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn


def export_weights(module: nn.Module, prefix: str) -> dict[str, np.ndarray]:
    """Return the `state_dict` of `module` as arrays, under stored keys that start with `prefix`."""
    return {_get_storage_key(module, name, prefix): value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights[Module: nn.Module](module: Module, arrays: Mapping[str, np.ndarray], prefix: str) -> Module:
    """Load the output of `export_weights` into `module`, freeze it and return it."""
    state = {name: torch.tensor(arrays[_get_storage_key(module, name, prefix)]) for name in module.state_dict()}
    module.load_state_dict(state)
    return module.requires_grad_(False)


def _get_storage_key(module: nn.Module, state_name: str, prefix: str) -> str:
    segments = [prefix]
    owner: object = module
    for attribute in state_name.split("."):
        storage_keys = getattr(owner, "storage_keys", None)
        segments.append(attribute if storage_keys is None else storage_keys[attribute])
        owner = getattr(owner, attribute, None)
    return ".".join(segments)
