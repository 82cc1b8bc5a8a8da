"""The interface of a feature block: one named part of the observation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from recsimu.features.history_batch import HistoryBatch
from recsimu.features.state_batch import StateBatch

if TYPE_CHECKING:
    from recsimu.features.observer import Observer


@dataclass(frozen=True, eq=False)
class NextEvent:
    """One new event for each user of a batch."""

    items: Tensor
    """`(users,)` item indices."""
    feedback: Tensor
    """`(users,)` class indices."""
    codes: Tensor
    """`(users,)` feedback codes: above 0 for a positive, and below 0 otherwise."""
    embeddings: Tensor
    """`(columns, users)` the items' rows of the item table."""
    previous: StateBatch
    """The observations before the event. A block may read itself and the blocks before it, but not those after it."""


class FeatureBlock(nn.Module, ABC):
    """A parameter-free summary of a history, in `size` numbers.

    `encode_histories` and `update_values` must agree: encoding a history equals encoding a prefix of it and then
    updating with each remaining event. Use only torch operations that ONNX supports, as the export traces the block.
    """

    size: int
    """The number of values in the observation."""
    max_abs_value: float = 1.0
    """A bound on the magnitude of those values, for the observation space."""
    depends_on_items: bool = True
    """False if the values depend on feedback alone. Training shrinks the weights of item-dependent features."""

    def __init__(self, observer: Observer) -> None:
        """Read the tables, `classes`, `n`, `window_length` or `config` from `observer`, but do not store it."""
        super().__init__()

    @abstractmethod
    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        """Return the `(size, users)` float32 values at the end of each history."""

    @abstractmethod
    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        """Return the `(size, users)` values after `event`. It may modify `values` in place and return it."""

    @property
    def short_term_dim(self) -> int:
        """The number of rows that `compute_short_term_features` returns."""
        return self.size

    @property
    def item_dependent_indices(self) -> Sequence[int]:
        """The short-term features of this block that depend on which items were shown."""
        return range(self.short_term_dim if self.depends_on_items else 0)

    def compute_short_term_features(self, values: Tensor) -> Tensor:
        """Return the `(short_term_dim, users)` features that the networks read. By default, the leading values."""
        return values[: self.short_term_dim]

    def register_constant(self, name: str, value: Tensor) -> None:
        """Set the attribute `name` to a tensor that moves to the observer's device and is not saved."""
        self.register_buffer(name, value, persistent=False)
