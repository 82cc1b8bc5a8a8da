"""The search space: which hyperparameters are searched over which distributions, and which are fixed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import ray.tune
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain

from recsimu.errors import InputError
from recsimu.hyperparameters import (
    DEFAULT_HYPERPARAMETER_NAMES,
    DOMAIN_FUNCTION_NAMES,
    MODEL_OPTION_PREFIX,
    HyperparameterValue,
    apply_hyperparameters,
    flatten_names,
    normalize_name,
)
from recsimu.models.discriminator import GANConfig
from recsimu.models.registry import resolve_model_config
from recsimu.settings import SEARCH_SPACE, WINDOWS, Settings
from recsimu.training.dataset import MAX_TRAINING_EXAMPLES

type Distribution = CategoricalDistribution | FloatDistribution | IntDistribution

UNSEARCHABLE_REASONS = {
    "seed": "the search varies it to measure the seed noise",
    "device": "Ray assigns the devices of trials",
    "rounds": "ASHA compares trials round by round",
    "paper": "the objectives of different models are not comparable",
    "model": "the objectives of different models are not comparable",
    "features": "it is a list",
    "model_options": "it is a table, whose entries are searched as model_options.NAME",
}

WEIGHT_DECAY = "model_options.training.weight_decay"
RANK = "model_options.rank"
LEARNING_RATE_RANGE = (0.005, 0.03)
RANKS = (8, 16, 32)
WEIGHT_DECAY_RANGE = (0.03, 1.0)
FULL_WEIGHT_DECAY_EVENTS = 150_000
"""A larger log has more steps, and its range of weight decays is lower in proportion."""
PASSES_FACTOR_RANGE = (0.4, 2.0)
"""Times the default. No more than the default is searched if that would exceed MAX_TRAINING_EXAMPLES in total."""


@dataclass(frozen=True)
class SearchSpace:
    """The default entries, merged with those of `space=` or `[search]`. Names follow `recsimu.hyperparameters`."""

    distributions: dict[str, Distribution]
    fixed_values: dict[str, HyperparameterValue]
    starting_points: tuple[dict[str, HyperparameterValue], ...] = ()
    """Changes to the default settings that are tried before any random sample."""

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any] | None = None) -> Self:
        """Parse `entries`. Each is a Tune domain, its TOML form such as `{"uniform": [0, 1]}`, or a fixed value."""
        entries = _get_default_entries() | flatten_names(entries or {})
        for name in entries:
            _check_name(name)
        return cls(*parse_entries(entries))

    def add_training_dimensions(self, settings: Settings, event_count: int) -> Self:
        """Return the space with the learning rate, weight decay, passes and rank for a log of `event_count` events.

        A dimension is omitted if the space has an entry for it, `settings` changes it, or the model lacks it.
        """
        passes = get_default_passes(settings, event_count)
        min_passes, max_passes = (factor * passes for factor in PASSES_FACTOR_RANGE)
        max_passes = min(max_passes, max(passes, MAX_TRAINING_EXAMPLES / event_count))
        decay_scale = min(FULL_WEIGHT_DECAY_EVENTS / min(event_count, MAX_TRAINING_EXAMPLES), 1.0)
        min_decay, max_decay = (decay_scale * bound for bound in WEIGHT_DECAY_RANGE)
        domains = {
            "learning_rate": ray.tune.loguniform(*LEARNING_RATE_RANGE),
            WEIGHT_DECAY: ray.tune.loguniform(min_decay, max_decay),
            "passes": ray.tune.loguniform(min_passes, max_passes),
        }
        if isinstance(resolve_model_config(settings), GANConfig):
            domains[RANK] = ray.tune.choice(RANKS)
        values = _dump_values(settings)
        default_values = _dump_values(Settings(model=settings.model))
        added = {
            name: _parse_distribution(name, domain)
            for name, domain in domains.items()
            if name not in self.names and values[name] == default_values[name]
        }
        # A sparse log gains from more regularization, and a dense one from training longer under it.
        regularized = {WEIGHT_DECAY: max_decay / 3, "learning_rate": 0.02, "passes": passes}
        prolonged = {WEIGHT_DECAY: max_decay / 3, "passes": max_passes}
        points: list[dict[str, HyperparameterValue]] = [
            {name: point[name] for name in point if name in added} for point in (regularized, prolonged)
        ]
        starting_points = tuple(points) if WEIGHT_DECAY in added and points[0] != points[1] else ()
        return replace(self, distributions=self.distributions | added, starting_points=starting_points)

    @property
    def names(self) -> list[str]:
        """All hyperparameters, searched or fixed: the four defaults, then the others in alphabetical order."""
        added_names = (self.distributions.keys() | self.fixed_values.keys()) - set(DEFAULT_HYPERPARAMETER_NAMES)
        return [*DEFAULT_HYPERPARAMETER_NAMES, *sorted(added_names)]

    def describe(self) -> dict[str, str]:
        """Return canonical text for every entry. Journals store it, so its format must not change."""
        descriptions = {name: _describe_distribution(distribution) for name, distribution in self.distributions.items()}
        return descriptions | {name: repr(value) for name, value in self.fixed_values.items()}

    def get_values(self, settings: Settings) -> dict[str, Any]:
        """Return the value in `settings` of every name. A model option that is not set has its default."""
        values = _dump_values(settings)
        for name in self.names:
            if name not in values:
                option_names = [known for known in values if known.startswith(MODEL_OPTION_PREFIX)]
                raise InputError(f"The model has no option {name}. Its options are {', '.join(option_names)}.")
        return {name: values[name] for name in self.names}

    def get_scale(self, name: str) -> Literal["log", "linear", "categorical"]:
        distribution = self.distributions[name]
        if isinstance(distribution, CategoricalDistribution):
            return "categorical"
        return "log" if distribution.log else "linear"

    def get_extreme_values(self, name: str) -> list[Any]:
        """Return the bounds, the choices or the fixed value of the entry `name`."""
        if name in self.fixed_values:
            return [self.fixed_values[name]]
        distribution = self.distributions[name]
        if isinstance(distribution, CategoricalDistribution):
            return list(distribution.choices)
        return [distribution.low, distribution.high]

    def check_values(self, settings: Settings) -> None:
        """Raise InputError if `Settings` or the model's config rejects a bound, a choice or a fixed value."""
        settings = apply_hyperparameters(settings, self.fixed_values)
        # An unknown model or option name is reported as such, and not as an invalid value of the first entry.
        self.get_values(settings)
        for name in self.names:
            for value in self.get_extreme_values(name):
                try:
                    parsed_value = self.get_values(apply_hyperparameters(settings, {name: value}))[name]
                except InputError as error:
                    raise InputError(f"The search space allows {name} = {value!r}, which is invalid. {error}") from None
                if parsed_value != value or isinstance(parsed_value, bool) != isinstance(value, bool):
                    raise InputError(f"The search space allows {name} = {value!r}. Write it as {parsed_value!r}.")
                # Validation accepts 256.0 for an integer, but would reject most samples between the bounds.
                if isinstance(self.distributions.get(name), FloatDistribution) and isinstance(parsed_value, int):
                    raise InputError(f"{name} is an integer. Search it with randint, lograndint, qrandint or choice.")

    def check_same_entries(self, stored_descriptions: Mapping[str, str], subject: str) -> None:
        """Raise InputError unless `describe()` equals `stored_descriptions`. `subject` starts the message."""
        descriptions = self.describe()
        differences = [
            f"{name} was {stored_descriptions.get(name, 'not searched')} and is now "
            f"{descriptions.get(name, 'not searched')}"
            for name in {**stored_descriptions, **descriptions}
            if stored_descriptions.get(name) != descriptions.get(name)
        ]
        if differences:
            raise InputError(
                f"{subject} was started with another search space: {'; '.join(differences)}. "
                "Pass the same space, or use another output directory."
            )

    def contains_values(self, values: Mapping[str, Any]) -> bool:
        """Return whether Optuna could have sampled `values`. The user's default settings need not be in the space."""
        return all(_contains_value(distribution, values[name]) for name, distribution in self.distributions.items())


def parse_entries(entries: Mapping[str, Any]) -> tuple[dict[str, Distribution], dict[str, HyperparameterValue]]:
    """Split `entries` into distributions and fixed values."""
    distributions = {}
    fixed_values = {}
    for name, entry in entries.items():
        if isinstance(entry, Domain | Mapping):
            distributions[name] = _parse_distribution(name, entry)
        else:
            fixed_values[name] = _parse_value(name, entry)
    return distributions, fixed_values


def get_value_kind(value: Any) -> type:
    """Return the type of `value`, with `float` for every number."""
    return float if type(value) is int else type(value)


def get_default_passes(settings: Settings, event_count: int) -> float:
    """Return the passes of a fit to `event_count` events, if `settings.passes` is not set."""
    return resolve_model_config(settings).training.get_default_passes(min(event_count, MAX_TRAINING_EXAMPLES))


def _dump_values(settings: Settings) -> dict[str, Any]:
    model_options = resolve_model_config(settings).model_dump(mode="json")
    return flatten_names(settings.model_dump(by_alias=True) | {"model_options": model_options})


def _get_default_entries() -> dict[str, Domain]:
    entries = {
        normalize_name(name): ray.tune.loguniform(low, high) if is_log_scale else ray.tune.uniform(low, high)
        for name, (low, high, is_log_scale) in SEARCH_SPACE.items()
    }
    return entries | {"n": ray.tune.choice(WINDOWS)}


def _check_name(name: str) -> None:
    if name in UNSEARCHABLE_REASONS:
        raise InputError(
            f"{name} cannot be in the search space, because {UNSEARCHABLE_REASONS[name]}. "
            "Set it in `settings` or under [simulator]."
        )
    searchable_names = [normalize_name(field) for field in Settings.model_fields if field not in UNSEARCHABLE_REASONS]
    if name not in searchable_names and not name.startswith(MODEL_OPTION_PREFIX):
        raise InputError(
            f"The search space has the unknown name {name!r}. "
            f"The valid names are {', '.join(searchable_names)} and model_options.NAME."
        )


def _parse_value(name: str, value: Any) -> HyperparameterValue:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, bool | int | float | str):
        raise InputError(
            f"The search space has {name} = {value!r}, which is not a number, a string or a boolean. "
            "To search over a list of such values, use choice."
        )
    return value


def _parse_distribution(name: str, entry: Domain | Mapping[str, Any]) -> Distribution:
    try:
        domain = _build_domain(entry) if isinstance(entry, Mapping) else entry
        (distribution,) = OptunaSearch.convert_search_space({"dimension": domain}).values()
    except (TypeError, ValueError) as error:
        raise InputError(f"The search space has an invalid distribution for {name}: {error}") from None
    if not isinstance(distribution, CategoricalDistribution):
        return distribution
    choices = [_parse_value(name, choice) for choice in distribution.choices]
    if len({get_value_kind(choice) for choice in choices}) > 1:
        raise InputError(f"The choices for {name} must have one type, but they are {choices!r}.")
    return CategoricalDistribution(choices)


def _build_domain(entry: Mapping[str, Any]) -> Domain:
    match list(entry.items()):
        case [("choice", [*choices])]:
            return ray.tune.choice(choices)
        case [(function_name, [*arguments])] if function_name in DOMAIN_FUNCTION_NAMES:
            return getattr(ray.tune, function_name)(*arguments)
    raise ValueError(
        f"expected one of {', '.join(DOMAIN_FUNCTION_NAMES)} with a list, such as {{ uniform = [0, 1] }}, "
        f"but got {dict(entry)!r}."
    )


def _describe_distribution(distribution: Distribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return f"a choice of {list(distribution.choices)!r}"
    scale = "log-uniform" if distribution.log else "uniform"
    step = f" in steps of {distribution.step!r}" if distribution.step else ""
    return f"{scale} from {distribution.low!r} to {distribution.high!r}{step}"


def _contains_value(distribution: Distribution, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    if value is None or not distribution.low <= value <= distribution.high:
        return False
    if distribution.step is None:
        return True
    step_count = (value - distribution.low) / distribution.step
    # Optuna's tolerance for a value on the grid.
    return abs(step_count - round(step_count)) < 1e-8
