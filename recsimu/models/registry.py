"""The response models by name. The built-in ones are registered like any other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError

from recsimu.data.log_statistics import LogStatistics
from recsimu.errors import InputError
from recsimu.features.observer import Observer
from recsimu.models.base import Discriminator, Generator
from recsimu.models.config import SharedConfig
from recsimu.models.discriminator import GANConfig, GatedDiscriminator
from recsimu.models.generator import SoftmaxGenerator
from recsimu.models.gru_gan import GRUGANConfig, PaperDiscriminator, PaperGenerator
from recsimu.models.response_model import ResponseEnsemble, ResponseModel
from recsimu.registry import Registry
from recsimu.settings import DEFAULT_MODEL, PAPER_MODEL, Settings, format_validation_error


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model that implements `Discriminator` itself. Both factories receive the config last."""

    config_class: type[SharedConfig]
    build_discriminator: Callable[[Observer, LogStatistics, Settings, Any], Discriminator]
    build_generator: Callable[[Observer, Any], Generator] = SoftmaxGenerator


MODELS: Registry[ModelSpec] = Registry("response model")


def register_model(name: str, model: type[ResponseModel] | ModelSpec) -> None:
    """Make a response model available as `Settings(model=name)`, replacing any model of that name.

    Args:
        name: The name in settings and artifacts. A process that loads the artifact must register it too.
        model: A subclass of `ResponseModel`, or a `ModelSpec` to replace the default ensembling or the generator.
    """
    if isinstance(model, type) and issubclass(model, ResponseModel):
        model = ModelSpec(model.config_class, partial(ResponseEnsemble, model))
    if not isinstance(model, ModelSpec):
        raise InputError(f"model must be a subclass of ResponseModel or a ModelSpec, not {model!r}.")
    if not issubclass(model.config_class, SharedConfig):
        raise InputError(f"config_class must be a subclass of ModelConfig, not {model.config_class.__name__}.")
    MODELS.add_entry(name, model)


def resolve_model_config(settings: Settings) -> SharedConfig:
    """Return the config of the model that `settings` names. An unknown model or option raises `InputError`."""
    config_class = MODELS.get_entry(settings.model_name).config_class
    try:
        return config_class.model_validate(settings.model_options)
    except ValidationError as error:
        details = format_validation_error(error, prefix="model_options.")
        raise InputError(f"Bad setting for the model {settings.model_name!r}. {details}.") from None


register_model(DEFAULT_MODEL, ModelSpec(GANConfig, GatedDiscriminator))
register_model(PAPER_MODEL, ModelSpec(GRUGANConfig, PaperDiscriminator, PaperGenerator))
