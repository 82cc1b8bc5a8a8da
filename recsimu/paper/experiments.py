"""The trainings that the experiments need, and their length.

They run in two stages: every model's hyperparameter grid, and then the selected specs under further seeds.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain

from recsimu.paper.models import (
    ABLATIONS,
    DEFAULT_GENERATOR,
    LITERAL_MODEL,
    PAPER_SETTINGS,
    PREDICTORS,
    RANKING_BASELINES,
    RECOMMENDERS,
    TrainingSpec,
    get_batch_size,
    list_candidate_specs,
)
from recsimu.paper.training import TrainingResult
from recsimu.settings import Settings
from recsimu.training.dataset import Dataset
from recsimu.training.trainer import get_default_passes

SEED_COUNT = 3
SEED_LIMIT = 2**31
WINDOWS = (5, 10, 20, 40)
LAMBDAS = (0.0, 0.3, 0.6, 1.0)
MODELS = (*PREDICTORS, *ABLATIONS, *RANKING_BASELINES, DEFAULT_GENERATOR)
TRIAL_OVERHEAD_SECONDS = 0.2
"""The time per trial for building its model and for Tune's bookkeeping."""

type TrainingResults = dict[TrainingSpec, TrainingResult]
type SpecRunner = Callable[[list[TrainingSpec]], TrainingResults]
"""Trains the specs that have no result yet, and returns the results of all."""


@dataclass(frozen=True)
class ExperimentPlan:
    """For each row of each experiment, one spec per seed."""

    predictors: dict[str, list[TrainingSpec]]
    """Includes the ablations."""
    recommenders: dict[str, list[TrainingSpec]]
    windows: dict[int, list[TrainingSpec]]
    lambdas: dict[float, list[TrainingSpec]]

    @property
    def specs(self) -> list[TrainingSpec]:
        rows = chain(self.predictors.values(), self.recommenders.values(), self.windows.values(), self.lambdas.values())
        return _deduplicate_specs(chain.from_iterable(rows))


@dataclass(frozen=True)
class CostModel:
    """The single-core time of all trainings, as a linear function of the number of examples in each."""

    min_example_count: int
    fixed_seconds: float
    min_training_seconds: float
    """The time that each further `min_example_count` examples add."""
    measurement_seconds: float
    """The single-core time that the measurement itself took."""

    def estimate_seconds(self, example_count: int) -> float:
        return self.fixed_seconds + self.min_training_seconds * example_count / self.min_example_count

    def get_max_example_count(self, seconds: float) -> int:
        """Return the largest multiple of `min_example_count` that fits in `seconds`, but at least that minimum."""
        multiple = int((seconds - self.fixed_seconds) / self.min_training_seconds)
        return max(multiple, 1) * self.min_example_count


def run_experiments(
    run_specs: SpecRunner, example_count: int, settings: Settings
) -> tuple[ExperimentPlan, TrainingResults]:
    """Run both stages. Return the plan of the second stage, and the results of both."""
    tuning_results = run_specs(_list_tuning_specs(example_count, settings))

    def select_best_spec(model: str, metric: str) -> TrainingSpec:
        return max(
            list_candidate_specs(model, example_count, settings),
            key=lambda spec: (not tuning_results[spec].diverged, getattr(tuning_results[spec], metric)),
        )

    plan = _build_plan(
        predictors={name: select_best_spec(name, "validation_auc") for name in (*PREDICTORS, *ABLATIONS)},
        recommenders={name: select_best_spec(model, "validation_ndcg") for name, model in RECOMMENDERS.items()},
    )
    return plan, tuning_results | run_specs(plan.specs)


def get_min_example_count(dataset: Dataset) -> int:
    """Return the examples in one step per round of the trainer. Every training length is a multiple of this."""
    return PAPER_SETTINGS.rounds * get_batch_size(dataset)


def get_full_example_count(dataset: Dataset, settings: Settings) -> int:
    """Return the training length without a budget: `settings.passes`, or else `fit`'s default for the literal model."""
    event_count = int(dataset.training_lengths.sum())
    epochs = settings.passes or get_default_passes(event_count, paper=True)
    min_example_count = get_min_example_count(dataset)
    return max(round(epochs * event_count / min_example_count), 1) * min_example_count


def measure_cost(run_specs: SpecRunner, dataset: Dataset, settings: Settings) -> CostModel:
    """Time the shortest training of each model. The literal model's time is also used for its ablations."""
    min_example_count = get_min_example_count(dataset)
    probe_specs = {
        model: list_candidate_specs(model, min_example_count, settings)[0] for model in MODELS if model not in ABLATIONS
    }
    probe_results = run_specs(list(probe_specs.values()))

    fixed_seconds = 0.0
    min_training_seconds = 0.0
    for spec in _list_worst_case_specs(min_example_count, settings):
        probe_spec = probe_specs[LITERAL_MODEL if spec.model in ABLATIONS else spec.model]
        probe_result = probe_results[probe_spec]
        window_ratio = spec.n / probe_spec.n
        fixed_seconds += TRIAL_OVERHEAD_SECONDS + window_ratio * probe_result.prediction_seconds
        if spec.is_recommender:
            fixed_seconds += probe_result.ranking_seconds
        min_training_seconds += window_ratio * probe_result.training_seconds
    return CostModel(
        min_example_count=min_example_count,
        fixed_seconds=fixed_seconds,
        min_training_seconds=min_training_seconds,
        measurement_seconds=sum(result.total_seconds for result in probe_results.values()),
    )


def _list_tuning_specs(example_count: int, settings: Settings) -> list[TrainingSpec]:
    return [spec for model in MODELS for spec in list_candidate_specs(model, example_count, settings)]


def _list_worst_case_specs(example_count: int, settings: Settings) -> list[TrainingSpec]:
    """Return the specs of both stages if no model has the same best spec as a predictor and as a recommender."""
    candidates = {model: list_candidate_specs(model, example_count, settings) for model in MODELS}
    plan = _build_plan(
        predictors={name: candidates[name][0] for name in (*PREDICTORS, *ABLATIONS)},
        recommenders={name: candidates[model][-1] for name, model in RECOMMENDERS.items()},
    )
    return _deduplicate_specs([*_list_tuning_specs(example_count, settings), *plan.specs])


def _build_plan(predictors: dict[str, TrainingSpec], recommenders: dict[str, TrainingSpec]) -> ExperimentPlan:
    """Repeat each selected spec over the seeds. The spec itself is the first seed, so its result is reused."""

    def repeat_over_seeds(spec: TrainingSpec) -> list[TrainingSpec]:
        return [replace(spec, seed=(spec.seed + offset) % SEED_LIMIT) for offset in range(SEED_COUNT)]

    literal_spec = predictors[LITERAL_MODEL]
    # A sensitivity run needs no ranking scores, but it keeps them where that makes it equal to `literal_spec`.
    window_specs = {n: replace(literal_spec, n=n, is_recommender=n == literal_spec.n) for n in WINDOWS}
    lambda_specs = {lam: replace(literal_spec, lam=lam, is_recommender=lam == literal_spec.lam) for lam in LAMBDAS}
    return ExperimentPlan(
        predictors={name: repeat_over_seeds(spec) for name, spec in predictors.items()},
        recommenders={name: repeat_over_seeds(spec) for name, spec in recommenders.items()},
        windows={n: repeat_over_seeds(spec) for n, spec in window_specs.items()},
        lambdas={lam: repeat_over_seeds(spec) for lam, spec in lambda_specs.items()},
    )


def _deduplicate_specs(specs: Iterable[TrainingSpec]) -> list[TrainingSpec]:
    return list(dict.fromkeys(specs))
