"""Local updates with periodic averaging. Each worker has its own env, replay buffer and learner; only weights travel.

In a round, a worker starts from the shared weights, samples and trains by itself, and reports how its weights changed.
The shared weights then move by the mean of the changes that have arrived, so no worker waits for another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from recsimu.runtime.threads import limit_threads
from rllib_agents.learner import AgentLearner
from rllib_agents.replay_buffer import ReplayBuffer

if TYPE_CHECKING:
    from rllib_agents.runner import ArrayRunner

MAX_FRESH_AGE = 3
"""A change that arrives more rounds than this after its request gets a proportionally lower weight."""
MAX_STEP_SCALE = 4.0
STEP_SCALE_HALF_LIFE = 8
"""In rounds."""
WORKERS_PER_FRAGMENT = 32
"""A round has one fragment for each this many workers, which bounds the number of reports per second."""


@dataclass(frozen=True)
class RoundRequest:
    weights: np.ndarray
    """The shared weights, as `AgentLearner.get_weight_vector` returns them."""
    round_index: int
    worker_count: int
    merged_round_counts: np.ndarray
    """By worker index, the `round_count` of the last report that `weights` includes."""


@dataclass(frozen=True)
class RoundReport:
    weight_change: np.ndarray
    round_index: int
    """That of the request."""
    worker_index: int
    round_count: int
    """The number of rounds that this worker has completed."""
    runner_metrics: dict[str, Any]
    learner_metrics: list[dict[str, Any]]


class Worker:
    """Trains `learner` on the samples of `runner`, in the runner's process."""

    def __init__(self, runner: ArrayRunner, learner: AgentLearner) -> None:
        self.runner = runner
        self.learner = learner
        self.config = runner.config
        self.index = runner.worker_index or 0
        seed = self.config.seed
        self.replay_buffer = ReplayBuffer(self.config.replay_capacity, None if seed is None else seed + self.index)
        self.pending_transition_count = 0.0
        """How many more transitions must be trained on to reach `replay_ratio`."""
        self.last_report: RoundReport | None = None

    @limit_threads()
    def run_round(self, request: RoundRequest) -> RoundReport:
        initial_weights = request.weights
        round_count = self.last_report.round_count if self.last_report else 0
        if self.last_report and request.merged_round_counts[self.index] != round_count:
            # The request was queued during the last round, whose change estimates how the shared weights have moved.
            initial_weights = initial_weights + self.last_report.weight_change
        self.learner.set_weight_vector(initial_weights)
        self.learner.step_scale = compute_step_scale(request.worker_count, request.round_index)

        learner_metrics = []
        for _ in range(count_round_fragments(request.worker_count)):
            self.update_runner_weights()
            self._sample_fragment()
            learner_metrics += self._train_learner()
        self.last_report = RoundReport(
            weight_change=self.learner.get_weight_vector() - initial_weights,
            round_index=request.round_index,
            worker_index=self.index,
            round_count=round_count + 1,
            runner_metrics=self.runner.get_metrics(),
            learner_metrics=learner_metrics,
        )
        return self.last_report

    def update_runner_weights(self) -> None:
        self.runner.module.load_state_dict(self.learner.agent_module.state_dict())

    def _sample_fragment(self) -> None:
        fragment = self.runner.sample()
        self.replay_buffer.add_rows(fragment)
        self.pending_transition_count += int(fragment["n_step_length"].count_nonzero()) * self.config.replay_ratio

    def _train_learner(self) -> list[dict[str, Any]]:
        """Train on as many whole minibatches as are pending. Return the learner's metrics, if there were any."""
        batch_size = self.config.train_batch_size_per_learner
        transition_count = int(self.pending_transition_count // batch_size) * batch_size
        if not transition_count:
            return []
        self.pending_transition_count -= transition_count
        transitions = SampleBatch(self.replay_buffer.sample(transition_count))
        return [self.learner.update(batch=MultiAgentBatch({DEFAULT_MODULE_ID: transitions}, transition_count))]


def compute_step_scale(worker_count: int, round_index: int) -> float:
    """Return the factor on the step size. It decays to 1.

    With n workers, a number of samples gives 1/n of the consecutive updates, which slows the first rounds. Averaging
    also divides the noise by √n, so those rounds can take steps that are √n times as large.
    """
    return max(min(math.sqrt(worker_count), MAX_STEP_SCALE) * 0.5 ** (round_index / STEP_SCALE_HALF_LIFE), 1.0)


def count_round_fragments(worker_count: int) -> int:
    return math.ceil(worker_count / WORKERS_PER_FRAGMENT)


def average_weight_changes(reports: Sequence[RoundReport], round_index: int) -> np.ndarray:
    """Return the mean of the changes that arrived in round `round_index`, with less weight on the stale ones."""
    ages = np.array([round_index - report.round_index for report in reports], np.float32)
    report_weights = MAX_FRESH_AGE / np.maximum(ages, MAX_FRESH_AGE)
    return np.average([report.weight_change for report in reports], axis=0, weights=report_weights)


def run_remote_round(runner: ArrayRunner, request: RoundRequest) -> RoundReport:
    """Run a round in a remote env runner. One that is new, or was restarted, first gets a learner and a buffer."""
    if runner.worker is None:
        config = runner.config.copy(copy_frozen=False)
        config.learners(num_gpus_per_learner=config.num_gpus_per_env_runner, local_gpu_idx=0)
        runner.worker = Worker(runner, config.build_learner(spaces=runner.get_spaces()))
    return runner.worker.run_round(request)
