"""The input of a run's report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

import pyarrow as pa

from recsimu.evaluation.accuracy import Accuracy
from recsimu.evaluation.doubly_robust import CrossCheck
from recsimu.evaluation.estimate import Estimate
from recsimu.evaluation.fidelity import Fidelity
from recsimu.evaluation.launch import LaunchAnalysis
from recsimu.evaluation.replay import ReplayCheck
from recsimu.evaluation.reward_unit import RewardUnit
from recsimu.evaluation.rollouts import Rollout
from recsimu.evaluation.verdict import Verdict
from recsimu.simulation.simulator import Simulator
from recsimu.worlds.truth import GroundTruthValue


@dataclass(frozen=True)
class Findings:
    """The results of a run. The report omits each section whose optional fields are missing."""

    simulator: Simulator
    table: pa.Table
    """The result of `Comparison.build_table`."""
    verdict: Verdict
    rollouts: dict[str, Rollout]
    """Each policy's rollout on the test users and the evaluation members."""
    train_rollouts: dict[str, Rollout] = field(default_factory=dict)
    """Each agent's rollout on the users and the ensemble members that it trained on."""
    trials: pa.Table | None = None
    """The content of trials.parquet."""
    seed_noise: float | None = None
    """The variation of the search objective between trials that differ only in their seed."""
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    """Each agent's learning curve, as (training steps, reward per step) points."""
    accuracy: Accuracy | None = None
    fidelity: Fidelity | None = None
    doubly_robust: CrossCheck | None = None
    replay: ReplayCheck | None = None
    truths: dict[str, GroundTruthValue] | None = None
    """If a built-in world generated the log: the true values of the policies, of "production" and of "oracle"."""
    launch: LaunchAnalysis | None = None
    dates: tuple[date, date] | None = None
    """The first and the last day of the log."""
    log_gains: Mapping[str, Estimate] = field(default_factory=dict)
    """`Comparison.log_gains`. The report computes those that it needs and that are missing."""

    @property
    def per_session(self) -> bool:
        return self.verdict.logged_per_session is not None

    @property
    def unit(self) -> str:
        """The unit per which rewards are compared."""
        return "session" if self.per_session else "step"

    @property
    def logged_reward(self) -> float:
        """The logged reward per `unit`."""
        if self.verdict.logged_per_session is None:
            return self.verdict.logged_per_step
        return self.verdict.logged_per_session

    @property
    def baseline_name(self) -> str:
        """What the gains in `table` are measured against."""
        return self.verdict.control or "your log"

    @property
    def baseline_reward(self) -> float:
        """The reward of that baseline per `unit`."""
        control = self.verdict.control
        return self.logged_reward if control is None else self.get_row(control)[f"reward_per_{self.unit}"]

    @property
    def reward_unit(self) -> RewardUnit:
        return RewardUnit.from_bundle(self.simulator.fitted, self.baseline_reward)

    def get_row(self, policy: str) -> dict[str, Any]:
        return next(row for row in self.ranked_rows if row["policy"] == policy)

    @cached_property
    def ranked_rows(self) -> list[dict[str, Any]]:
        """The rows of `table`, in descending order of reward."""
        return sorted(self.table.to_pylist(), key=lambda row: -row[f"reward_per_{self.unit}"])
