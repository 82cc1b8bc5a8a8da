"""The settings of a simulator's training, and the default search space."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from recsimu.errors import InputError

MAX_WINDOW_LENGTH = 64
"""The number of recent events that an observation lists, and therefore the maximum N."""

SEARCH_SPACE = {"alpha": (1.0, 100.0, True), "beta": (0.1, 100.0, True), "lam": (0.0, 1.0, False)}
"""The lower bound, the upper bound and whether the scale is logarithmic, for each continuous dimension."""
WINDOWS = (5, 10, 20, 40, 64)
"""The values of N that the search tries."""

DEFAULT_MODEL = "gan"
PAPER_MODEL = "gru_gan"
PAPER_DEFAULTS = {"alpha": 1.0, "beta": 1.0, "members": 1, "batch_size": 500, "learning_rate": 0.001, "game_share": 1.0}


class Settings(BaseModel):
    """The model of a simulator and the hyperparameters of its training."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", populate_by_name=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    alpha: float = Field(default=10.0, gt=0)
    """α: the weight of the discriminator's supervised loss."""
    beta: float = Field(default=10.0, ge=0)
    """β: the weight of the generator's supervised loss."""
    lam: float = Field(default=0.3, ge=0, alias="lambda")
    """λ: the weight of generated examples in the discriminator's supervised loss."""
    n: int = Field(default=20, ge=1, le=MAX_WINDOW_LENGTH)
    """N: the number of recent events, or slates, in a user's short-term state."""
    paper: bool = False
    """Use the paper's hyperparameters as defaults, and its networks (`gru_gan`) in place of `gan`."""
    model: str = DEFAULT_MODEL
    """The name of a registered response model."""
    model_options: dict[str, JsonValue] = {}
    """Hyperparameters of that model, which its config class validates."""
    features: tuple[str, ...] = ()
    """The names of registered feature blocks to add to the observation."""
    members: int = Field(default=6, ge=1, le=32)
    """The ensemble size. Agents train on the first half of the members and are evaluated on the second."""
    passes: float | None = Field(default=None, gt=0)
    """The number of epochs. The default depends on the size of the log."""
    rounds: int = Field(default=10, ge=4)
    """Training is divided into this many equal rounds. The first 30% are pretraining."""
    batch_size: int = Field(default=1024, ge=2)
    learning_rate: float = Field(default=0.01, gt=0)
    game_share: float = Field(default=0.3, gt=0, le=1)
    """The fraction of the discriminator's steps that use the generator. The others use only logged feedback."""
    fake_classes: Literal["each", "one"] = "each"
    """`one` is the ablation RecSimu-1: K + 1 logits in place of 2K."""
    unsupervised: bool = True
    """False is the ablation RecSimu-3: no unsupervised losses, and no generator updates after pretraining."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    device: str = "auto"
    """auto, cpu, cuda or cuda:N. `auto` selects CUDA if it is available."""

    @model_validator(mode="wrap")
    @classmethod
    def _apply_paper_defaults(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        settings = validate(values)
        if isinstance(values, dict) and settings.paper:
            settings = validate(PAPER_DEFAULTS | values)
            # They are defaults, not explicit values, so a later `paper=False` must drop them.
            settings.model_fields_set.difference_update(PAPER_DEFAULTS.keys() - values.keys())
        return settings

    @property
    def model_name(self) -> str:
        """The registered model to use. `paper` leaves the field `model` unchanged, so that stored runs still match."""
        return PAPER_MODEL if self.paper and self.model == DEFAULT_MODEL else self.model

    @property
    def corrects_selection(self) -> bool:
        """The paper's generator gives no exposure probabilities, which the selection model needs."""
        return self.model_name != PAPER_MODEL

    @property
    def generator_rounds(self) -> int:
        """The number of rounds that pretrain the generator. Twice as many then pretrain the discriminator."""
        return max(1, self.rounds // 10)

    @property
    def first_adversarial_round(self) -> int:
        """The first round after pretraining, counted from 1."""
        return 3 * self.generator_rounds + 1

    def get_fake_class_count(self, class_count: int) -> int:
        """Return the number of fake classes of a discriminator with `class_count` real ones."""
        return class_count if self.fake_classes == "each" else 1


def apply_overrides[Model: BaseModel](model: type[Model], base: Model | None, changes: Mapping[str, Any]) -> Model:
    """Return `base`, or the defaults of `model`, with `changes`. An invalid value raises an `InputError`."""
    values = {} if base is None else base.model_dump(exclude_unset=True)
    changes = {"lam" if name == "lambda" else name: value for name, value in changes.items()}
    try:
        return model.model_validate(values | changes)
    except ValidationError as error:
        raise InputError(f"Bad setting. {format_validation_error(error)}.") from None


def format_validation_error(error: ValidationError, prefix: str = "") -> str:
    """Return one line that names each invalid field, after `prefix`, with the reason."""
    return "; ".join(
        f"{prefix}{'.'.join(map(str, detail['loc']))}: {detail['msg'].lower()}" for detail in error.errors()
    )
