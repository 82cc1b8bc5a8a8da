"""The statistics of a training log that determine the structure of its simulator."""

from dataclasses import dataclass

from recsimu.data.log import FeedbackLabels


@dataclass(frozen=True)
class LogStatistics:
    class_frequencies: tuple[float, ...]
    """The fraction of events in each feedback class."""
    fatigue_clip_limits: tuple[float, ...]
    """See `fatigue.compute_clip_limits`."""
    history_length_p99: int
    """The 99th percentile of history lengths. Tenure effects extrapolate to twice this length, then stay constant."""
    slate_size: int = 1
    """The number of items shown in one step."""
    has_sessions: bool = False
    has_repeats: bool = True
    """Whether the log has enough repeated impressions to estimate their effect."""
    repeat_budget: float = 1.0
    """Where `has_repeats` is true, the maximum fraction of repeats among a user's recent events. See `repeat_rule`."""
    max_recent_impressions: int | None = None
    """The maximum impressions of one item among a user's last `Observer.window_length` events. None is unlimited."""

    def get_positive_rate(self, classes: FeedbackLabels) -> float:
        return sum(self.class_frequencies[classes.negative + 1 :])
