"""The hyperparameters that response models share. An artifact stores every field, so field names are a stable API."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Hyperparameters(BaseModel):
    """Base class of all model configs: immutable, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class GeneratorConfig(Hyperparameters):
    """Hyperparameters of `SoftmaxGenerator`."""

    rank: int = Field(default=24, ge=1)
    """The dimension of queries and keys."""
    hidden_dim: int = Field(default=64, ge=1)
    recent_item_count: int = Field(default=16, ge=1, le=64)
    """The number of recent events that the query reads."""
    decays: tuple[float, float, float] = (0.5, 0.85, 0.85)
    """Per-event decay of three sums of recent item embeddings: two over impressions and one over positives."""
    logit_offset: float = 2.0
    """Subtracted from `query · key`, so that training starts in the unsaturated lower tail of the sigmoid."""
    initial_exploration_logit: float = -3.0
    """The logit of ε before training."""
    parameter_scale: float = Field(default=4.0, gt=0)
    """Multiplies the parameter of ε, so that it learns as fast as the output of a layer."""


class SessionEndConfig(Hyperparameters):
    """Hyperparameters of `SessionEndModel`."""

    hidden_dim: int = Field(default=32, ge=1)
    max_z_score: float = Field(default=4.0, gt=0)
    """Inputs are clipped to this many standard deviations. Session ends are rare, so the weights are too noisy to be
    extrapolated."""
    logit_offset: float = 2.0
    """Subtracted from the output, so that the initial probability is low."""
    moment_update_rate: float = Field(default=0.05, gt=0, le=1)
    """The weight of one batch in the running moments of the inputs."""


class TrainingConfig(Hyperparameters):
    """The training hyperparameters whose defaults depend on the model. The others are fields of `Settings`."""

    weight_decay: float = Field(default=0.02, ge=0)
    """AdamW's decay of weight matrices. Other parameters do not decay."""
    learning_rate_schedule: Literal["decay", "constant"] = "decay"
    """`decay` holds the learning rate for 40% of the steps, then lowers it linearly to 0."""
    future_events_fraction: float = Field(default=0.5, ge=0, le=1)
    """The fraction of examples whose profile also covers the user's later events, as it does in the environment."""
    upsample_positives: bool = False
    """Repeat positives until they are as frequent as the other events. The model must undo this in its predictions."""
    bagging_fraction: float = Field(default=0.8, gt=0, le=1)
    """The fraction of users that each ensemble member trains on."""

    def get_default_passes(self, example_count: int) -> float:
        """Return the number of epochs: small logs need more to converge, and large logs are redundant."""
        return min(6.0, 3000 / math.sqrt(example_count))


class SharedConfig(Hyperparameters):
    """The fields that the trainer and the simulator read from the config of any model."""

    session_end: SessionEndConfig = SessionEndConfig()
    training: TrainingConfig = TrainingConfig()


class ModelConfig(SharedConfig):
    """The config of a model that uses the default generator. Subclass it to add hyperparameters."""

    generator: GeneratorConfig = GeneratorConfig()
