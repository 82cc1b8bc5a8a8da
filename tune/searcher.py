"""The order of trials: the default, its repeats, the starting points, Optuna's suggestions, and the promotions."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from ray.tune.search.optuna import OptunaSearch

from recsimu.runtime import MAX_RETRIES
from recsimu.settings import Settings
from tune.promotion import TrialKey, find_pending_promotions
from tune.results import REPEAT_TRIALS, TrialResult, get_trial_numbers
from tune.space import SearchSpace
from tune.trainable import parse_trial_result

STARTUP_TRIAL_COUNT = 8
"""Optuna samples at random until it has this many results."""
MIN_TRIALS_FOR_STARTING_POINTS = 4
"""A shorter search would otherwise sample nothing from its space."""


class ResumableOptunaSearch(OptunaSearch):
    """Optuna's TPE sampler, initialized with `finished_trials`.

    `fold_counts` has the sample size of each rung. `has_capacity(running_trial_count)` delays a suggestion until its
    trial can run, so that the sampler has as many results as possible. Once `has_time_for_sampling()` is false, only
    the default, its repeats, retries and promotions start. `storage` holds the Optuna study, by default in memory.
    """

    def __init__(
        self,
        settings: Settings,
        space: SearchSpace,
        trial_count: int,
        finished_trials: Sequence[TrialResult],
        *,
        fold_counts: Sequence[int],
        has_capacity: Callable[[int], bool],
        has_time_for_sampling: Callable[[], bool],
        storage: optuna.storages.BaseStorage | None = None,
    ) -> None:
        # With the original seed, a resumed search would sample the points that it has already evaluated.
        seed = int(np.random.SeedSequence([settings.seed, len(finished_trials)]).generate_state(1)[0])
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT)
        with suppress_optuna_logs():
            super().__init__(space.distributions, metric="objective", mode="min", sampler=sampler, storage=storage)

        self.settings = settings
        self.search_space = space
        self.fold_counts = fold_counts
        self.has_capacity = has_capacity
        self.has_time_for_sampling = has_time_for_sampling
        self.results = list(finished_trials)
        self.running_configs: dict[str, dict[str, Any]] = {}
        self.retry_configs: deque[dict[str, Any]] = deque()
        self.error_counts: Counter[TrialKey] = Counter()
        finished_numbers = {result.trial for result in finished_trials}
        self.pending_numbers = deque(
            number for number in get_trial_numbers(trial_count) if number not in finished_numbers
        )
        starting_points = space.starting_points if trial_count >= MIN_TRIALS_FOR_STARTING_POINTS else ()
        self.preset_changes = dict(enumerate([{}, *({} for _ in REPEAT_TRIALS), *starting_points]))
        """By trial number, the changes to the default settings of the trials that Optuna does not suggest."""
        for result in finished_trials:
            self._add_finished_trial(result)

    def find_next_trial(self) -> TrialKey | None:
        """Return the next trial that has not started, or None if none can until a running one finishes."""
        if not self.has_time_for_sampling():
            self.pending_numbers = deque(number for number in self.pending_numbers if number <= max(REPEAT_TRIALS))
        if self.pending_numbers:
            return TrialKey(self.pending_numbers[0])
        running_keys = [_get_key(config) for config in self.running_configs.values()]
        unfinished_count = sum(key.rung == 0 and key.trial not in REPEAT_TRIALS for key in running_keys)
        promotions = find_pending_promotions(self.results, unfinished_count, rung_count=len(self.fold_counts))
        return next((key for key in promotions if key not in running_keys), None)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if not self.has_capacity(len(self.running_configs)):
            return None
        if self.retry_configs:
            config = self.retry_configs.popleft()
        elif (key := self.find_next_trial()) is not None:
            config = self._create_config(key)
        else:
            return None if self.running_configs else self.FINISHED
        self.running_configs[trial_id] = config | {
            "is_last_attempt": self.error_counts[_get_key(config)] == MAX_RETRIES
        }
        return self.running_configs[trial_id]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Do nothing. `on_trial_complete` reports all rounds, because a retried trial would report them twice here."""

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        config = self.running_configs.pop(trial_id)
        # Tune's `max_failures` does not retry a trial whose worker dies while it receives that trial.
        if error and not config["is_last_attempt"]:
            self.error_counts[_get_key(config)] += 1
            self.retry_configs.append(config)
            return
        trial_result = parse_trial_result(result) if result else TrialResult(**config, status="failed")
        self.results.append(trial_result)
        if not config["is_stoppable"]:
            self._add_finished_trial(trial_result)
            return
        number = trial_result.trial
        for step, objective in enumerate(_get_intermediate_values(trial_result)):
            super().on_trial_result(str(number), {"objective": objective, "training_iteration": step})
        # Optuna marks a trial without a result as pruned, and ranks it below all complete trials.
        super().on_trial_complete(str(number), result if trial_result.status == "complete" else None)

    def save(self, checkpoint_path: str) -> None:
        """Do nothing. Tune would pickle the study, which the journal makes redundant."""

    def _create_config(self, key: TrialKey) -> dict[str, Any]:
        is_suggested = key.rung == 0 and key.trial not in self.preset_changes
        if key.rung > 0:
            hyperparameters = next(result.hyperparameters for result in self.results if result.trial == key.trial)
        else:
            self.pending_numbers.popleft()
            changes = super().suggest(str(key.trial)) if is_suggested else self.preset_changes[key.trial]
            hyperparameters = self.search_space.get_values(self.settings) | changes
        return {
            **key._asdict(),
            "hyperparameters": hyperparameters,
            "seed": self.settings.seed + (key.trial if key.trial in REPEAT_TRIALS else 0),
            "fold_count": self.fold_counts[key.rung],
            "is_stoppable": is_suggested,
        }

    def _add_finished_trial(self, result: TrialResult) -> None:
        """Add a trial that this instance's sampler did not suggest to the study."""
        if result.is_repeat or result.rung > 0 or not self.search_space.contains_values(result.hyperparameters):
            return
        is_complete = result.status == "complete"
        self.add_evaluated_point(
            parameters={name: result.hyperparameters[name] for name in self.search_space.distributions},
            value=result.final_objective if is_complete else None,
            pruned=not is_complete,
            intermediate_values=_get_intermediate_values(result),
        )


@contextmanager
def suppress_optuna_logs() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _get_key(config: dict[str, Any]) -> TrialKey:
    return TrialKey(config["trial"], config["rung"])


def _get_intermediate_values(result: TrialResult) -> list[float]:
    """A pruned trial without intermediate values ranks last, so Optuna avoids the region where training diverges."""
    return [] if result.status == "failed" else result.objectives
