"""The hyperparameters of the history encoder. A saved model stores them, as its predictions depend on them."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from recsimu.settings import MAX_WINDOW_LENGTH

type Decay = Annotated[float, Field(ge=0, le=1)]


class LockoutRule(BaseModel):
    """`threshold` similar events within `window` events start a lockout, which lasts for `duration` events."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    threshold: int = Field(ge=2)
    window: int = Field(ge=2)
    duration: PositiveInt
    min_similarity: float = Field(gt=0, lt=1)
    """Two items are similar if the cosine of their embeddings exceeds this."""
    counts_positives: bool
    """Whether only positives count, or all impressions."""

    @property
    def lag_count(self) -> int:
        """The number of recent events that determine a lockout."""
        return self.duration + self.window - 1


class EncoderConfig(BaseModel):
    """Every hyperparameter of an observation, and of the features derived from it, except `Settings.n`."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    window_steps: PositiveInt = MAX_WINDOW_LENGTH
    """The number of recent steps that an observation lists. It also caps N, counted in events."""
    max_window_events: PositiveInt = 256
    """With slates, the maximum number of events in those steps."""
    positive_similarity_lags: PositiveInt = 10
    """The number of recent events for which the similarity of consecutive positives is listed."""
    decays: tuple[Decay, ...] = Field(default=(0.0, 0.7, 0.92), min_length=1)
    """The decay per event of each decayed sum. The defaults span the last event, a few events and a dozen."""
    repeat_decays: tuple[Decay, Decay, Decay] = (0.5, 0.9, 1.0)
    """The decay per step of a candidate's short-term, medium-term and whole-window impression counts."""
    repeat_count_gain: PositiveFloat = 2.0
    """The scale of the linear repeat count, which is small because repeats are rare in a log."""
    prior_event_count: PositiveFloat = 10.0
    """The profile divides its sums by `event_count + prior_event_count`, so it starts at zero and stays bounded."""
    fatigue_decay: float = Field(default=0.96, gt=0, lt=1)
    """The decay per event of the fatigue state."""
    fatigue_max_event_age: PositiveInt = 600
    """Older events decay no further: their weight is negligible, and subnormal floats are slow."""
    fatigue_lag_weights: tuple[float, ...] = Field(default=(0.4, 0.28, 0.19, 0.13), min_length=1)
    """The weight of each preceding event, newest first, in an event's recent similarity."""
    fatigue_gains: tuple[PositiveFloat, PositiveFloat] = (6.0, 10.0)
    """The scale of each fatigue sum, which is small because high recent similarity is rare in a log."""
    max_tenure_feature: PositiveFloat = 3.0
    """The upper limit of a tenure feature. The default corresponds to twice `LogStatistics.history_length_p99`."""
    lockout: LockoutRule | None = None
    """The threshold that the fit found in the log, if any."""
    blocks: tuple[str, ...] = ()
    """The names of registered feature blocks to append to the built-in ones."""

    @model_validator(mode="after")
    def _check_window_length(self) -> Self:
        required_length = max(self.positive_similarity_lags + 1, len(self.fatigue_lag_weights))
        if self.window_steps < required_length:
            raise ValueError(
                f"window_steps is {self.window_steps}, but positive_similarity_lags and fatigue_lag_weights "
                f"need at least {required_length}"
            )
        if self.max_window_events < self.window_steps:
            raise ValueError(
                f"max_window_events is {self.max_window_events}, which is less than window_steps, {self.window_steps}"
            )
        return self

    def get_window_length(self, slate_size: int) -> int:
        """Return the number of recent events that an observation lists."""
        return min(self.window_steps * slate_size, self.max_window_events)


DEFAULT_ENCODER_CONFIG = EncoderConfig()
