"""The section on the hyperparameter search: the effect of each hyperparameter, compared with the seed noise."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import stats

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import (
    MISSING_VALUE,
    Cell,
    LegendEntry,
    Plot,
    Section,
    Table,
    create_number_cell,
    join_names,
)
from recsimu.app.report.plots import BLUE, GRAY, GREEN, create_axes, render_plot, truncate_label
from recsimu.models.registry import resolve_model_config
from recsimu.settings import Settings

MODEL_OPTION_PREFIX = "model_options."
FORMAT_1_SCALES = {"alpha": "log", "beta": "log", "lambda": "linear", "n": "categorical"}
"""The hyperparameters of a table without field metadata."""
SYMBOLS_AND_DESCRIPTIONS = {
    "alpha": ("α", "weight on predicting feedback"),
    "beta": ("β", "weight on imitating the log"),
    "lambda": ("λ", "weight on generated examples"),
    "n": ("N", "history window length"),
    "model_options.training.weight_decay": ("weight_decay", "strength of the regularization"),
}
DEFAULT_TRIAL = 0
MIN_DEGREES_OF_FREEDOM = 2
SIGNIFICANCE_LEVEL = 0.05
MAX_TICK_COUNT = 6
TICK_LABEL_CHARACTERS = 40
"""The number of characters that fit along the x-axis."""
CAPTION = (
    "Each point is a trial: a simulator trained with other hyperparameters, and scored on validation events. A lower "
    "loss is better. Seed noise is the variation in loss when only the random seed changes. An effect is the change "
    "in loss from the lowest value tried to the highest, or between the best and the worst category, in one linear "
    "regression on all hyperparameters. Early-stopped trials are compared only with trials stopped at the same round. "
    "In a large log, the points are from a small sample, and the best trials then train again on larger ones."
)

type Trial = dict[str, Any]


class Effect(NamedTuple):
    """A change in the loss, and the half-width of its 95% interval."""

    value: float
    margin_of_error: float


@dataclass(frozen=True)
class Hyperparameter:
    column: str
    scale: Literal["log", "linear", "nominal"]
    values: tuple[Any, ...]
    """The distinct values of the trials, in ascending order."""
    is_discrete: bool

    @property
    def label(self) -> str:
        if self.column in SYMBOLS_AND_DESCRIPTIONS:
            return SYMBOLS_AND_DESCRIPTIONS[self.column][0]
        return self.column.removeprefix(MODEL_OPTION_PREFIX)

    @property
    def description(self) -> str:
        if self.column in SYMBOLS_AND_DESCRIPTIONS:
            return SYMBOLS_AND_DESCRIPTIONS[self.column][1]
        return "model option" if self.column.startswith(MODEL_OPTION_PREFIX) else "training setting"

    def to_coordinates(self, values: list[Any]) -> np.ndarray:
        """Return the position of each value on the axis of the plot and of the regression."""
        if self.scale == "nominal":
            return np.array([self.values.index(value) for value in values], dtype=int)
        if self.scale == "linear":
            return np.array(values, dtype=float)
        # The default trial can lie outside the search range, even at 0.
        min_positive = min((value for value in self.values if value > 0), default=1)
        return np.log10([value if value > 0 else min_positive / 10 for value in values])

    def get_trial_coordinates(self, trials: list[Trial]) -> np.ndarray:
        return self.to_coordinates([trial[self.column] for trial in trials])

    def get_ticks(self) -> list[Any] | None:
        """Return the values to label, or None for matplotlib's default on a linear axis."""
        if self.is_discrete:
            return list(self.values)
        if self.scale == "linear":
            return None
        coordinates = self.to_coordinates(list(self.values))
        exponents = range(math.floor(coordinates.min()), math.ceil(coordinates.max()) + 1)
        return [10.0**exponent for exponent in exponents[:: math.ceil(len(exponents) / MAX_TICK_COUNT)]]


def build_search_section(findings: Findings) -> Section | None:
    if findings.trials is None:
        return None
    all_trials = findings.trials.to_pylist()
    trials = [trial for trial in all_trials if trial["objective"] is not None and np.isfinite(trial["objective"])]
    if not trials:
        return None
    hyperparameters = read_hyperparameters(findings.trials)
    settings = findings.simulator.fitted.settings
    selected_values = {parameter.column: _get_setting(settings, parameter.column) for parameter in hyperparameters}
    search = _Search(
        trials=trials,
        default_trial=next((trial for trial in trials if _is_complete_default(trial)), None),
        selected_trial=_find_selected_trial(trials, selected_values),
        seed_noise=findings.seed_noise,
    )
    effects = estimate_effects(hyperparameters, [trial for trial in trials if not trial["repeat"]])
    rows = [
        _build_row(parameter, selected_values[parameter.column], effects.get(parameter.column), search.seed_noise)
        for parameter in hyperparameters
    ]
    return Section(
        name="Search",
        title="Which hyperparameters mattered?",
        summary=[f"{_summarize_trials(all_trials, search)} {_summarize_effects(hyperparameters, effects, search)}"],
        caption=CAPTION,
        plots=[_plot_hyperparameter(parameter, search) for parameter in hyperparameters] if len(trials) > 1 else [],
        table=Table(headers=["Hyperparameter", "Selected", "Effect on loss", "Times seed noise"], rows=rows),
    )


def read_hyperparameters(trials: pa.Table) -> list[Hyperparameter]:
    """Return the columns whose field metadata has the role "hyperparameter", or else those of format 1."""
    scales = {
        field.name: field.metadata[b"scale"].decode()
        for field in trials.schema
        if field.metadata and field.metadata.get(b"role") == b"hyperparameter"
    }
    hyperparameters = []
    for column, declared_scale in (scales or FORMAT_1_SCALES).items():
        values = tuple(sorted(trials[column].drop_null().unique().to_pylist()))
        if not values:
            continue
        column_type = trials.schema.field(column).type
        is_discrete = declared_scale == "categorical"
        scale: Literal["log", "linear", "nominal"]
        if not (pa.types.is_integer(column_type) or pa.types.is_floating(column_type)):
            scale = "nominal"
        elif declared_scale == "log" or (is_discrete and min(values) > 0):
            # Numeric choices are ordered, and positive ones, such as window lengths, usually grow geometrically.
            scale = "log"
        else:
            scale = "linear"
        hyperparameters.append(Hyperparameter(column=column, scale=scale, values=values, is_discrete=is_discrete))
    return hyperparameters


def estimate_effects(hyperparameters: list[Hyperparameter], trials: list[Trial]) -> dict[str, Effect]:
    """Regress the loss on all `hyperparameters` that vary, with one intercept per stopping round.

    Return the effect of each by its column, or an empty dict if `trials` cannot separate the effects.
    """
    trials = [trial for trial in trials if all(trial[parameter.column] is not None for parameter in hyperparameters)]
    varied = [parameter for parameter in hyperparameters if len({trial[parameter.column] for trial in trials}) > 1]
    if not varied:
        return {}
    regressors = [_build_regressors(parameter, trials) for parameter in varied]
    design = np.column_stack([*regressors, _encode_one_hot(np.array([trial["rounds"] for trial in trials]))])
    losses = _get_losses(trials)
    coefficients, _, rank, _ = np.linalg.lstsq(design, losses)
    degrees_of_freedom = len(trials) - design.shape[1]
    if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM or rank < design.shape[1]:
        return {}
    residual_variance = np.square(losses - design @ coefficients).sum() / degrees_of_freedom
    covariance = residual_variance * np.linalg.inv(design.T @ design)

    effects = {}
    start = 0
    for parameter, columns in zip(varied, regressors, strict=True):
        end = start + columns.shape[1]
        # Each row maps the coefficients to the loss offset of one level. The first level is the reference.
        levels = np.vstack([np.zeros(len(coefficients)), np.eye(len(coefficients))[start:end]])
        if parameter.scale == "nominal":
            offsets = levels @ coefficients
            contrast = levels[offsets.argmax()] - levels[offsets.argmin()]
        else:
            contrast = levels[-1]
        # The largest difference is selected among all pairs of levels, so the interval is Bonferroni-corrected.
        tail_probability = SIGNIFICANCE_LEVEL / 2 / math.comb(len(levels), 2)
        margin_of_error = stats.t.isf(tail_probability, degrees_of_freedom) * np.sqrt(contrast @ covariance @ contrast)
        effects[parameter.column] = Effect(float(contrast @ coefficients), float(margin_of_error))
        start = end
    return effects


@dataclass(frozen=True)
class _Search:
    trials: list[Trial]
    """The trials with a finite loss."""
    default_trial: Trial | None
    selected_trial: Trial | None
    seed_noise: float | None


def _build_regressors(hyperparameter: Hyperparameter, trials: list[Trial]) -> np.ndarray:
    """Return `(trials, columns)`: the coordinate divided by its range, or indicators of all but one category."""
    coordinates = hyperparameter.get_trial_coordinates(trials)
    if hyperparameter.scale == "nominal":
        return _encode_one_hot(coordinates)[:, 1:]
    return (coordinates / np.ptp(coordinates))[:, None]


def _encode_one_hot(values: np.ndarray) -> np.ndarray:
    return (values[:, None] == np.unique(values)).astype(float)


def _get_losses(trials: list[Trial]) -> np.ndarray:
    return np.array([trial["objective"] for trial in trials])


def _get_setting(settings: Settings, column: str) -> Any:
    """Return the effective value at the dotted path `column`, or None if it is unset."""
    value: Any = settings.model_dump(by_alias=True)
    value["model_options"] = resolve_model_config(settings).model_dump(mode="json")
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _find_selected_trial(trials: list[Trial], selected_values: dict[str, Any]) -> Trial | None:
    """A time budget may have lowered the passes of the final fit, and then the other values identify the trial."""
    other_values = {column: value for column, value in selected_values.items() if column != "passes"}
    matches = (
        trial for values in (selected_values, other_values) for trial in trials if values.items() <= trial.items()
    )
    return next(matches, None)


def _is_complete_default(trial: Trial) -> bool:
    return trial["trial"] == DEFAULT_TRIAL and trial["status"] == "complete"


def _format_value(value: Any) -> str:
    if value is None:
        return "default"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"


def _build_row(
    hyperparameter: Hyperparameter, selected_value: Any, effect: Effect | None, seed_noise: float | None
) -> list[Cell]:
    cells = [Cell(hyperparameter.label, hyperparameter.description), Cell(_format_value(selected_value))]
    if effect is None:
        return [*cells, Cell(MISSING_VALUE), Cell(MISSING_VALUE)]
    noise_ratio = abs(effect.value) / seed_noise if seed_noise else None
    return [
        *cells,
        Cell(f"{effect.value:+.4f}", f"± {effect.margin_of_error:.4f}"),
        create_number_cell(noise_ratio, ".1f"),
    ]


def _summarize_trials(all_trials: list[Trial], search: _Search) -> str:
    statuses = [trial["status"] for trial in all_trials if not trial["repeat"]]
    failures = f", and {statuses.count('failed')} failed" if "failed" in statuses else ""
    sentences = [f"{statuses.count('complete')} of {len(statuses)} trials ran to completion{failures}."]
    if search.default_trial and search.selected_trial is search.default_trial:
        sentences.append("The initial hyperparameters were kept, because no trial was significantly better.")
    elif search.default_trial and search.selected_trial:
        is_promoted = bool(search.selected_trial.get("rung") and search.default_trial.get("rung_objective"))
        column, subject = ("rung_objective", "On the largest sample, the") if is_promoted else ("objective", "The")
        sentences.append(
            f"{subject} selected trial changed the loss from {search.default_trial[column]:.4f} to "
            f"{search.selected_trial[column]:.4f}."
        )
    if search.seed_noise is None:
        sentences.append("Seed noise was not measured.")
    else:
        sentences.append(f"Seed noise is {search.seed_noise:.4f}.")
    return " ".join(sentences)


def _summarize_effects(hyperparameters: list[Hyperparameter], effects: dict[str, Effect], search: _Search) -> str:
    if not effects:
        return "There were too few trials to separate the effects of the hyperparameters."
    significant_labels = [
        parameter.label
        for parameter in hyperparameters
        if (effect := effects.get(parameter.column))
        and abs(effect.value) > max(effect.margin_of_error, search.seed_noise or 0)
    ]
    if not significant_labels:
        return "No hyperparameter had a significant effect."
    return f"{join_names(significant_labels)} had a significant effect."


def _plot_hyperparameter(hyperparameter: Hyperparameter, search: _Search) -> Plot:
    axes = create_axes(hyperparameter.label, "loss", height=2.1, left_margin=0.72)
    legend = []
    if search.default_trial and search.seed_noise:
        loss = search.default_trial["objective"]
        axes.axhspan(loss - search.seed_noise, loss + search.seed_noise, color=BLUE, alpha=0.15, linewidth=0)
        legend.append(LegendEntry("seed noise", BLUE, "band"))

    def draw_trials(trials: list[Trial], marker: str, **style: Any) -> None:
        trials = [trial for trial in trials if trial[hyperparameter.column] is not None]
        axes.plot(hyperparameter.get_trial_coordinates(trials), _get_losses(trials), marker, **style)

    complete_trials = [trial for trial in search.trials if trial["status"] == "complete"]
    stopped_trials = [trial for trial in search.trials if trial["status"] != "complete"]
    draw_trials(stopped_trials, "o", color=GRAY, markerfacecolor="none")
    draw_trials(complete_trials, "o", color=BLUE)
    legend += [LegendEntry("complete", BLUE), LegendEntry("stopped", GRAY, "ring")]
    if search.selected_trial and search.selected_trial[hyperparameter.column] is not None:
        draw_trials([search.selected_trial], "D", color=GREEN, markeredgecolor="white", markersize=7)
        legend.append(LegendEntry("selected", GREEN, "diamond"))

    if ticks := hyperparameter.get_ticks():
        max_length = max(TICK_LABEL_CHARACTERS // len(ticks), 6)
        labels = [truncate_label(_format_value(tick), max_length) for tick in ticks]
        axes.set_xticks(hyperparameter.to_coordinates(ticks), labels)
    if hyperparameter.scale == "nominal":
        axes.set_xlim(-0.5, len(hyperparameter.values) - 0.5)
    return render_plot(f"{hyperparameter.label}: {hyperparameter.description}", axes, legend)
