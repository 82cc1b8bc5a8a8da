"""Layers that hold the weights of all ensemble members, so that one matrix product evaluates the ensemble."""

from typing import ClassVar

import torch
from torch import Tensor, nn

ALL_MEMBERS = slice(None)
MAX_CACHED_ITEMS = 200_000
"""For a larger catalog, a cache of an item tower's output costs more in memory than it saves in time."""
CACHE_CHUNK_SIZE = 8192


class EnsembleLinear(nn.Module):
    """One linear layer for each member. Initial weights have the standard deviation `gain / √input_dim`."""

    storage_keys: ClassVar = {"weight": "weight", "bias": "bias"}

    def __init__(self, member_count: int, input_dim: int, output_dim: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(member_count, output_dim, input_dim) * gain / input_dim**0.5)
        self.bias = nn.Parameter(torch.zeros(member_count, output_dim, 1))

    def forward(self, inputs: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Map `(members, input_dim, ...)` to `(members, output_dim, ...)`."""
        weight, bias = self._select_members(members)
        outputs = torch.baddbmm(bias, weight, inputs.flatten(2))
        return outputs.view(len(weight), -1, *inputs.shape[2:])

    def forward_shared(self, inputs: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Map one input for all members, `(input_dim, ...)`, to `(members, output_dim, ...)`."""
        weight, bias = self._select_members(members)
        outputs = torch.addmm(bias.flatten(0, 1), weight.flatten(0, 1), inputs.flatten(1))
        return outputs.view(len(weight), -1, *inputs.shape[1:])

    def _select_members(self, members: slice) -> tuple[Tensor, Tensor]:
        if members == ALL_MEMBERS:
            return self.weight, self.bias
        return self.weight[members], self.bias[members]


class Tower(nn.Module):
    """A network with one hidden layer and a linear skip connection, for each member."""

    storage_keys: ClassVar = {"input_layer": "input_layer", "output_layer": "output_layer"}

    def __init__(self, member_count: int, input_dim: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        self.hidden_dim = hidden_dim
        self.output_dim = output_dim
        # One matrix product computes both the hidden layer and the skip connection.
        self.input_layer = EnsembleLinear(member_count, input_dim, hidden_dim + output_dim)
        self.output_layer = EnsembleLinear(member_count, hidden_dim, output_dim, gain=0.1)
        with torch.no_grad():
            self.skip_weight.mul_(0.2)

    @property
    def skip_weight(self) -> Tensor:
        """A `(members, output_dim, input_dim)` view of the weights of the skip connection."""
        return self.input_layer.weight[:, self.hidden_dim :]

    def scale_outputs(self, outputs: slice, scale: float) -> None:
        """Multiply the dependence of `outputs` on the input by `scale`."""
        self.skip_weight[:, outputs] *= scale
        self.output_layer.weight[:, outputs] *= scale

    def forward(self, inputs: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Map `(input_dim, ...)` to `(members, output_dim, ...)`."""
        hidden, skip = self.input_layer.forward_shared(inputs, members).split([self.hidden_dim, self.output_dim], 1)
        return skip + self.output_layer(hidden.relu(), members)

    def build_cache(self, table: Tensor) -> Tensor | None:
        """Return the outputs for the rows of `table` as `(items * members, output_dim)`, or None if it has too many."""
        if len(table) > MAX_CACHED_ITEMS:
            return None
        return torch.cat([self(chunk.T).permute(2, 0, 1) for chunk in table.split(CACHE_CHUNK_SIZE)]).flatten(0, 1)
