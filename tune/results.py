"""The results of trials: their record, their table, and the selection of the winner."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel, model_validator

from recsimu.errors import InputError
from recsimu.hyperparameters import apply_hyperparameters, normalize_name
from recsimu.settings import Settings
from tune.space import SearchSpace, get_value_kind

DEFAULT_TRIAL = 0
"""The number of the trial that runs the settings as they were given."""
REPEAT_TRIALS = (1, 2)
"""The numbers of the trials that repeat the default trial with other seeds."""

FORMAT_1_HYPERPARAMETER_KEYS = ("alpha", "beta", "lam", "n")
RESULT_COLUMN_TYPES = {
    "seed": pa.int64(),
    "objective": pa.float64(),
    "feedback_loss": pa.float64(),
    "generator_loss": pa.float64(),
    "random_loss": pa.float64(),
    "rounds": pa.int64(),
    "status": pa.string(),
    "seconds": pa.float64(),
    "node": pa.string(),
    "repeat": pa.bool_(),
    "rung": pa.int64(),
    "rung_objective": pa.float64(),
}


def get_trial_numbers(trial_count: int) -> range:
    """Return the numbers of `trial_count` trials and of the repeats, which a single trial does not need."""
    return range(trial_count + len(REPEAT_TRIALS) if trial_count > 1 else 1)


class RoundScores(BaseModel):
    """The scores on validation events after one round of training."""

    objective: float
    feedback_loss: float
    generator_loss: float
    random_loss: float | None = None


class TrialResult(BaseModel):
    """One trial's hyperparameters and its scores so far on one rung."""

    trial: int
    rung: int = 0
    hyperparameters: dict[str, Any]
    """A value for each of `SearchSpace.names`."""
    seed: int
    rounds: list[RoundScores] = []
    """Above the first rung, only the last round is scored."""
    status: Literal["complete", "stopped", "failed"] = "stopped"
    """A running trial has the status "stopped", which becomes final if ASHA stops it."""
    seconds: float = 0.0
    node: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: Any) -> Any:
        """A format 1 journal stores α, β, λ and N as fields of the trial."""
        if isinstance(values, dict) and values.keys() >= set(FORMAT_1_HYPERPARAMETER_KEYS):
            return values | {
                "hyperparameters": {normalize_name(key): values[key] for key in FORMAT_1_HYPERPARAMETER_KEYS}
            }
        return values

    @property
    def objectives(self) -> list[float]:
        return [scores.objective for scores in self.rounds]

    @property
    def final_objective(self) -> float:
        return self.rounds[-1].objective

    @property
    def is_repeat(self) -> bool:
        return self.trial in REPEAT_TRIALS

    def apply_to(self, settings: Settings) -> Settings:
        """Return `settings` with this trial's hyperparameters and seed."""
        return apply_hyperparameters(settings, self.hyperparameters).model_copy(update={"seed": self.seed})

    def to_row(self) -> dict[str, Any]:
        """Return the trial as a row of the trials table. A failed trial has null scores."""
        has_scores = self.rounds and self.status != "failed"
        scores = self.rounds[-1].model_dump() if has_scores else dict.fromkeys(RoundScores.model_fields)
        return {
            "trial": self.trial,
            **self.hyperparameters,
            "seed": self.seed,
            **scores,
            "rounds": len(self.rounds),
            "status": self.status,
            "seconds": self.seconds,
            "node": self.node,
            "repeat": self.is_repeat,
            "rung": self.rung,
            "rung_objective": scores["objective"],
        }


def build_trials_table(results: Sequence[TrialResult], space: SearchSpace) -> pa.Table:
    """Return a row for each trial. The field metadata of each searched column gives its `role` and `scale`."""
    rows_by_trial: dict[int, dict[str, Any]] = {}
    for result in sorted(results, key=lambda result: (result.trial, result.rung)):
        row = result.to_row()
        if first_row := rows_by_trial.get(result.trial):
            row = first_row | {name: row[name] for name in ("rung", "rung_objective")}
            row["seconds"] += result.seconds
        rows_by_trial[result.trial] = row
    rows = list(rows_by_trial.values())
    fields = [pa.field("trial", pa.int64())]
    for name in space.names:
        space_values = space.get_extreme_values(name)
        for row in rows:
            # A column has one type, but a model option with a numeric range may have a default such as "auto".
            if get_value_kind(row[name]) is not get_value_kind(space_values[0]):
                row[name] = None
        values = [*space_values, *(row[name] for row in rows)]
        metadata = {"role": "hyperparameter", "scale": space.get_scale(name)} if name in space.distributions else None
        fields.append(pa.field(name, pa.array(values).type, metadata=metadata))
    fields += [pa.field(name, column_type) for name, column_type in RESULT_COLUMN_TYPES.items()]
    return pa.Table.from_pylist(rows, pa.schema(fields))


def compute_seed_noise(results: Sequence[TrialResult], rung: int = 0) -> float | None:
    """Return the standard deviation of the default objective over seeds, or None with fewer than two complete runs."""
    objectives = _get_default_objectives(results, rung)
    return statistics.stdev(objectives) if len(objectives) > 1 else None


def select_best_trial(results: Sequence[TrialResult], rung_count: int) -> TrialResult:
    """Return the best trial of the top rung if it beats the default there significantly, else the default."""
    candidates = [result for result in results if not result.is_repeat]
    complete_results = [result for result in candidates if result.status == "complete"]
    if not complete_results:
        raise InputError("No trial completed its training. Lower learning_rate, or raise the number of trials.")
    best_trial = min(complete_results, key=lambda result: (-result.rung, result.final_objective))
    default_results = [result for result in complete_results if result.trial == DEFAULT_TRIAL]
    if not default_results:
        return best_trial
    default_trial = max(default_results, key=lambda result: result.rung)
    top_rung = rung_count - 1
    seed_noise = compute_seed_noise(results, top_rung)
    if seed_noise is None or default_trial.rung < top_rung:
        return default_trial
    # A default trial that is worse than its repeats by random variation must not inflate the improvement.
    baseline_objective = min(default_trial.final_objective, statistics.mean(_get_default_objectives(results, top_rung)))
    min_improvement = get_z_threshold(sum(result.rung == 0 for result in candidates)) * seed_noise
    return best_trial if baseline_objective - best_trial.final_objective > min_improvement else default_trial


def get_z_threshold(trial_count: int) -> float:
    """Return how many times the seed noise a winner must gain: √(2 ln n) bounds the expected maximum of n draws."""
    return max(math.sqrt(2 * math.log(trial_count)), 1)


def _get_default_objectives(results: Sequence[TrialResult], rung: int) -> list[float]:
    return [
        result.final_objective
        for result in results
        if result.trial in (DEFAULT_TRIAL, *REPEAT_TRIALS) and result.rung == rung and result.status == "complete"
    ]
