"""An upper limit on the gate in simulated episodes, estimated from the gate's range on logged events.

In a log, a high gate is often evidence about the user, such as a click on a similar item. A policy can accumulate far
more of that evidence than any logged user had, and the network would extrapolate it to a preference that does not
exist. There is no lower limit, so negative effects are still extrapolated.
"""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from recsimu.features.state_batch import CandidateFeatures
from recsimu.models.config import Hyperparameters


class GateClipperConfig(Hyperparameters):
    """Hyperparameters of `GateClipper`."""

    bin_count: int = Field(default=10, ge=1)
    """The gate's range depends on the base probability, which is divided into this many equal bins."""
    min_bin_examples: int = Field(default=500, ge=1)
    """A bin with fewer examples is widened until it has this many."""
    gate_quantile: float = Field(default=0.995, gt=0, le=1)
    """The quantile of the logged gate that is the upper limit."""
    repeat_quantile: float = Field(default=0.9, gt=0, le=1)
    """The quantile of the logged repeat counts that is the repeat threshold."""


class GateClipper(nn.Module):
    storage_keys: ClassVar = {"gate_statistics": "gate_statistics", "repeat_threshold": "repeat_threshold"}

    gate_statistics: Tensor
    """`(2, members, levels, bins)`: the mean of the logged gate, then its upper limit."""
    repeat_threshold: Tensor
    """The number of earlier impressions of an item beyond which the log has few examples."""

    def __init__(
        self, member_count: int, level_count: int, first_positive_level: int, config: GateClipperConfig
    ) -> None:
        super().__init__()
        self.config = config
        self.first_positive_level = first_positive_level
        self.register_buffer("gate_statistics", torch.ones(2, member_count, level_count, config.bin_count))
        self.register_buffer("repeat_threshold", torch.tensor(1.0))

    def fit(self, base_probability: Tensor, gate: Tensor, repeat_counts: Tensor) -> None:
        """Fit to logged examples. `repeat_counts` is `(examples,)`; the others are `(members, levels, examples)`."""
        config = self.config
        self.repeat_threshold.copy_(repeat_counts.quantile(config.repeat_quantile).clamp(min=1))
        neighbor_count = min(config.min_bin_examples, len(repeat_counts))
        for bin_index in range(config.bin_count):
            distance = (base_probability * config.bin_count - bin_index - 0.5).abs()
            radius = distance.kthvalue(neighbor_count, keepdim=True).values.clamp(min=0.5)
            gate_in_bin = torch.where(distance <= radius, gate, torch.nan)
            statistics = [gate_in_bin.nanmean(2), gate_in_bin.nanquantile(config.gate_quantile, 2)]
            self.gate_statistics[..., bin_index] = torch.stack(statistics)

    def forward(
        self,
        base_probability: Tensor,
        max_probability: Tensor,
        gate: Tensor,
        candidates: CandidateFeatures,
        members: slice,
    ) -> Tensor:
        """Return the clipped `gate`. All tensors are `(members, levels, candidates, users)`.

        `max_probability` is the probability at a gate of 1: `base_probability` after position bias. Beyond the repeat
        threshold, the limit moves towards the item's observed positive rate for that user.
        """
        bin_indices = (base_probability.flatten(2) * (self.config.bin_count - 1e-3)).long()
        statistics = self.gate_statistics[:, members].gather(3, bin_indices.expand(2, -1, -1, -1))
        mean_gate, upper_limit = statistics.view(2, *gate.shape).unbind()
        recent_impressions, repeat_counts, recent_positives = candidates.repeat_statistics

        # The observed positive rate, with one pseudo-observation at the mean. Sampling from it preserves its mean.
        level = slice(self.first_positive_level, self.first_positive_level + 1)
        gate_total = mean_gate[:, level] + recent_positives / (max_probability[:, level] + 1e-6)
        observed_gate = (gate_total / (recent_impressions + 1)).minimum(upper_limit[:, level])
        levels = torch.arange(gate.shape[1], device=gate.device)[:, None, None]
        repeat_limit = torch.where(levels == self.first_positive_level, observed_gate, mean_gate)

        # At a high base probability the long-term preference supports the item, and a low rate is probably transient.
        squared_counts = repeat_counts * repeat_counts
        repeat_weight = squared_counts / (squared_counts + self.repeat_threshold**2)
        repeat_weight = repeat_weight * (1 - base_probability * base_probability)
        # Under an arithmetic mean, the weight left on `upper_limit` would yield positives that raise the observed rate.
        geometric_mean = upper_limit * ((repeat_limit.clamp(min=1e-6) / upper_limit).log() * repeat_weight).exp()
        return gate.minimum(geometric_mean)
