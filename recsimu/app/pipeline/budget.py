"""The wall-clock budget of a run. Each stage gets a fraction of the remaining time, so unused time carries over."""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple


class TuningFractions(NamedTuple):
    """Fractions of the time that remains when the search starts, and when the refit starts."""

    search: float
    refit: float


FULL_RUN_FRACTIONS = TuningFractions(search=0.4, refit=0.4)
TUNE_COMMAND_FRACTIONS = TuningFractions(search=0.6, refit=0.7)
PRETRAIN_COMMAND_FRACTION = 0.9
EVALUATION_FRACTION = 0.4
"""The fraction of the remaining time that the agents reserve for the evaluation, up to MAX_EVALUATION_SECONDS."""
MAX_EVALUATION_SECONDS = 60.0


@dataclass
class TimeBudget:
    start_time: float = field(default_factory=time.monotonic)
    limit: float = math.inf
    """Seconds from `start_time`."""
    recorded_seconds: float = 0.0
    """The sum of the durations that `record_interval` has returned."""

    @property
    def is_limited(self) -> bool:
        return self.limit < math.inf

    def get_remaining_seconds(self) -> float:
        return max(self.limit - (time.monotonic() - self.start_time), 0.0)

    def record_interval(self) -> float:
        """Return the seconds since the previous call, or since `start_time`."""
        seconds = time.monotonic() - self.start_time - self.recorded_seconds
        self.recorded_seconds += seconds
        return seconds

    def get_agent_seconds(self, pending_agent_count: int) -> float:
        """Return the time limit for the next of `pending_agent_count` agents."""
        remaining_seconds = self.get_remaining_seconds()
        evaluation_seconds = min(EVALUATION_FRACTION * remaining_seconds, MAX_EVALUATION_SECONDS)
        return (remaining_seconds - evaluation_seconds) / pending_agent_count
