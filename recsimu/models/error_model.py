"""The size of the errors that all ensemble members share, and that their disagreement therefore cannot show."""

from pydantic import BaseModel, ConfigDict


class ErrorModel(BaseModel):
    """The field names are stored keys. The defaults are for the paper's model, whose errors are not measured."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    calibration_error: float = 0.1
    """The error of the mean prediction for a kind of action, in standard deviations of one event's reward."""
    metric_errors: tuple[float, ...] = ()
    """The same error of each feedback class and outcome, in its own unit. Empty if it was not measured."""
    unlearned_fraction: float = 0.25
    """The fraction of the predictions' variance that users' later events add to their earlier ones. It estimates how
    much of their preferences even the whole log does not reveal."""
