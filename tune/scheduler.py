"""Early stopping of trials with ASHA."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from recsimu.runtime.ray_internals import get_tune_trials, has_started_actor
from recsimu.settings import Settings
from tune.results import REPEAT_TRIALS, TrialResult


class ResumableASHA(ASHAScheduler):
    """ASHA whose rungs are initialized with `finished_trials`. It stops only the trials that Optuna suggested.

    Its rungs are rounds of training on the smallest sample. `tune.promotion` has the rungs of larger samples.
    """

    def __init__(self, settings: Settings, finished_trials: Sequence[TrialResult]) -> None:
        # α, β and λ have no measurable effect before the adversarial phase.
        grace_period = min(settings.first_adversarial_round + 1, settings.rounds)
        super().__init__(
            metric="objective", mode="min", max_t=settings.rounds, grace_period=grace_period, reduction_factor=2
        )
        for result in finished_trials:
            config = {"trial": result.trial, "rung": result.rung, "is_stoppable": False}
            trial = SimpleNamespace(trial_id=f"finished-{result.trial}", config=config)
            self.on_trial_add(None, trial)
            for round_number, objective in enumerate(result.objectives, start=1):
                self.on_trial_result(None, trial, {"training_iteration": round_number, "objective": objective})

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Return the oldest pending trial whose actor has not started.

        Tune gives the next free actor to this trial, and discards the actor that was requested for it. If a trial with
        a started actor could be chosen, a node that joins a busy search would never finish starting one.
        """
        for trial in get_tune_trials(tune_controller):
            if trial.status == trial.PENDING and not has_started_actor(tune_controller, trial):
                return trial
        return None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if trial.config["trial"] in REPEAT_TRIALS or trial.config["rung"] > 0:
            return self.CONTINUE
        decision = super().on_trial_result(tune_controller, trial, result)
        return decision if trial.config["is_stoppable"] else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Record nothing. ASHA would add `result` to the highest rung without the trial, whatever that rung's round."""
        self.on_trial_remove(tune_controller, trial)
