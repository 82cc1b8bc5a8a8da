"""One search trial on a worker. Each Tune step is one training round."""

import math
import time
from typing import Any

from recsimu.runtime import get_node_address
from recsimu.training.trainer import DivergenceError, Trainer
from tune.results import RoundScores, TrialResult
from tune.runner import SharedDataTrainable


class SimulatorTrainable(SharedDataTrainable):
    """`shared_data` is a trainer factory and the base `Settings`. The config has `fold_count` and a `TrialResult`.

    Every report carries the whole `TrialResult`, so the driver keeps no state for a running trial. There are no
    checkpoints, because they would need storage that all nodes share: a killed trial restarts from its first round.
    """

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.trial_result = TrialResult(**new_config, node=get_node_address())
        self.fold_count = new_config["fold_count"]
        self.trainer: Trainer | None = None
        return True

    def step(self) -> dict[str, Any]:
        result = self.trial_result
        start_time = time.monotonic()
        if self.trainer is None:
            create_trainer, settings = self.shared_data
            self.trainer = create_trainer(result.apply_to(settings), self.fold_count)
        trainer = self.trainer
        objective = math.nan
        try:
            if result.rung > 0 and trainer.round + 1 < trainer.rounds:
                trainer.run_round()
            else:
                result.rounds.append(RoundScores.model_validate(trainer.train_round(), from_attributes=True))
                objective = result.final_objective
                result.status = "complete" if trainer.round == trainer.rounds else "stopped"
        except DivergenceError:
            result.status = "failed"
        result.seconds += time.monotonic() - start_time
        return {"objective": objective, "trial_result": result.model_dump_json(), "done": result.status != "stopped"}


def parse_trial_result(report: dict[str, Any]) -> TrialResult:
    """Return the `TrialResult` in a report of `SimulatorTrainable.step`."""
    return TrialResult.model_validate_json(report["trial_result"])
