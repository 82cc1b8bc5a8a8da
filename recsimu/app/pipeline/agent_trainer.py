"""Training one agent with validation. It writes no file, so it can run in the command's process or in a Ray task.

RLlib is imported inside the methods, because that takes seconds and only training needs it.
"""

import copy
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ray.exceptions import RayActorError, RayTaskError

from recsimu.app.config import JobConfig
from recsimu.app.pipeline.agent_checkpoint import AgentCheckpoint, Arrays, create_damaged_checkpoint_error
from recsimu.policies.agents import Agent
from recsimu.policies.registry import AGENTS
from recsimu.runtime import MAX_RETRIES, ClusterResources, ray_internals
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.simulator import Simulator

ENV_NAME = "recsimu"
CHECKPOINT_SECONDS = 10
TRAINING_HORIZON = 50
"""The maximum episode length, unless the agent's `env_config` sets `horizon`."""
MIN_SECONDS_FOR_REMOTE_WORK = 30
"""With less time than this, the startup of another process would take too much of it."""
MIN_GAMMA_WITH_SESSIONS = 0.95
"""If users can end their sessions, an item's effect on the return is more delayed than through fatigue alone."""
MIN_VALIDATION_INTERVAL = 8
"""In training iterations."""
MIN_VALIDATION_STEP_RATIO = 1.2
"""The step count grows by this factor between validations, so that a long training has few of them."""

type ContextFactory = Callable[[], AbstractContextManager[None]]


class TrainingUpdate(NamedTuple):
    step_count: int
    note: str
    """For the progress bar."""
    checkpoint: AgentCheckpoint | None = None
    """Set if it is time to save one."""
    policy: Agent | None = None
    """Set in the last update: the policy with the best weights."""


@dataclass
class AgentTrainer:
    simulator: Simulator
    agent: str
    checkpoint: AgentCheckpoint
    """The latest checkpoint. Its `progress` has the seed."""
    checkpoint_path: Path
    target_steps: int
    deadline: float
    """A value of `time.monotonic()`."""
    cluster: ClusterResources
    """The part of the cluster that this agent may use."""
    device: str
    requested_job: JobConfig

    @property
    def stops_early(self) -> bool:
        """A requested step count is trained in full, whereas the default is an upper bound."""
        return self.requested_job.agent_steps is None

    def iterate_updates(self, build_context: ContextFactory = nullcontext) -> Generator[TrainingUpdate]:
        """Train, and yield an update after each iteration. The algorithm is built inside `build_context()`.

        RLlib restarts failed env runners. If a remote learner of a stock algorithm fails, the other learners raise an
        error too, and training restarts from the checkpoint.
        """
        for remaining_retries in reversed(range(MAX_RETRIES + 1)):
            config = self._create_config()
            try:
                with limit_threads(), self._open_algorithm(config, build_context) as algorithm:
                    yield from self._run_training_loop(algorithm)
            except RayActorError, RayTaskError:
                if not (remaining_retries and config.num_learners):
                    raise
            else:
                return

    def _create_config(self) -> Any:
        from rllib_agents.hyperparameters import configure_hyperparameters
        from rllib_agents.pretraining import add_progress_callback
        from rllib_agents.resources import configure_resources

        progress = self.checkpoint.progress
        config = AGENTS[self.agent].create_config()
        config.environment(ENV_NAME)
        # The step count is part of the seed, so that a resumed run does not repeat its episodes.
        config.debugging(seed=(progress.seed + progress.steps) % 2**30)
        if self.simulator.fitted.log_statistics.has_sessions:
            config.training(gamma=max(config.gamma, MIN_GAMMA_WITH_SESSIONS))
        configure_hyperparameters(config, progress.hyperparameters or {})
        add_progress_callback(config)

        has_time_for_startup = self.deadline - time.monotonic() > MIN_SECONDS_FOR_REMOTE_WORK
        return configure_resources(
            config,
            cluster=self.cluster,
            step_count=self.target_steps - progress.steps if has_time_for_startup else 0,
            device=self.device,
            runner_count=self.requested_job.env_runners,
            learner_count=self.requested_job.learners,
        )

    @contextmanager
    def _open_algorithm(self, config: Any, build_context: ContextFactory) -> Iterator[Any]:
        from rllib_agents import register_env

        register_env(self.simulator, ENV_NAME, horizon=TRAINING_HORIZON)
        with tempfile.TemporaryDirectory(prefix="recsimu-") as logdir:
            with build_context(), ray_internals.redirect_algorithm_logdir(logdir):
                algorithm = config.build_algo()
            try:
                if self.checkpoint.module_state:
                    self._restore_checkpoint(algorithm)
                yield algorithm
            finally:
                ray_internals.kill_remote_env_runners(algorithm)
                algorithm.stop()

    def _restore_checkpoint(self, algorithm: Any) -> None:
        from rllib_agents.learner_state import set_learner_state

        checkpoint = self.checkpoint
        try:
            set_learner_state(algorithm, checkpoint.module_state, checkpoint.optimizer_state, checkpoint.progress.steps)
        except (KeyError, ValueError) as error:
            raise create_damaged_checkpoint_error(self.checkpoint_path) from error

    def _run_training_loop(self, algorithm: Any) -> Iterator[TrainingUpdate]:
        """A new agent gets at least one iteration, even after the deadline."""
        training = _Training(algorithm, self)
        progress = training.progress
        checkpoint_time = time.monotonic()
        yield training.create_update()

        while progress.steps < self.target_steps and (time.monotonic() < self.deadline or not progress.steps):
            if self.stops_early and progress.has_converged:
                break
            training.run_iteration()
            update = training.create_update()
            if time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS:
                self.checkpoint = training.create_checkpoint()
                update = update._replace(checkpoint=self.checkpoint)
                checkpoint_time = time.monotonic()
            yield update

        training.record_final_scores()
        has_changed = progress != self.checkpoint.progress
        if has_changed:
            self.checkpoint = training.create_checkpoint()
        policy = training.create_policy(self.checkpoint.best_module_state or self.checkpoint.module_state)
        yield training.create_update()._replace(checkpoint=self.checkpoint if has_changed else None, policy=policy)


class _Training:
    """The state of a running algorithm: its progress, its reward curve, and its best weights."""

    def __init__(self, algorithm: Any, trainer: AgentTrainer) -> None:
        from rllib_agents.validation import create_validation_env

        self.algorithm = algorithm
        self.policy_class = AGENTS[trainer.agent].policy_class
        self.fitted = trainer.simulator.fitted
        self.progress = copy.deepcopy(trainer.checkpoint.progress)
        self.best_module_state = trainer.checkpoint.best_module_state
        self.validation_env = create_validation_env(algorithm)
        self.unvalidated_iteration_count = 0
        # An env runner's episodes are synchronized, so a point of the curve must average over whole episodes.
        horizon = self.validation_env.episode_batch.horizon
        self.steps_per_curve_point = algorithm.config.num_envs_per_env_runner * horizon
        self.window_steps = 0
        self.window_reward = 0.0

    def run_iteration(self) -> None:
        from rllib_agents.pretraining import SamplingProgress

        progress = self.progress
        if not progress.validation_curve:
            self._validate_weights()
        sampled = SamplingProgress.from_result(self.algorithm.train())
        progress.steps += sampled.step_count
        for node, step_count in sampled.steps_by_node.items():
            progress.nodes[node] = progress.nodes.get(node, 0) + step_count

        self.window_steps += sampled.step_count
        self.window_reward += sampled.reward_sum
        if self.window_steps >= self.steps_per_curve_point:
            self._add_curve_point()

        self.unvalidated_iteration_count += 1
        validated_steps, _ = progress.validation_curve[-1]
        has_grown = progress.steps >= MIN_VALIDATION_STEP_RATIO * validated_steps
        if has_grown and self.unvalidated_iteration_count >= MIN_VALIDATION_INTERVAL:
            self._validate_weights()

    def record_final_scores(self) -> None:
        progress = self.progress
        if self.window_steps and not progress.curve:
            self._add_curve_point()
        if progress.validation_curve and progress.validation_curve[-1][0] < progress.steps:
            self._validate_weights()

    def create_update(self) -> TrainingUpdate:
        note = f"{self.progress.steps:,} steps"
        if self.progress.curve:
            _, reward_per_step = self.progress.curve[-1]
            note += f", reward {reward_per_step:.3f}"
        if self.progress.validation_curve:
            note += f", best at {self.progress.best_steps:,}"
        return TrainingUpdate(self.progress.steps, note)

    def create_checkpoint(self) -> AgentCheckpoint:
        from rllib_agents.learner_state import get_module_state, get_optimizer_state

        return AgentCheckpoint(
            progress=copy.deepcopy(self.progress),
            module_state=get_module_state(self.algorithm),
            optimizer_state=get_optimizer_state(self.algorithm),
            best_module_state=self.best_module_state,
        )

    def create_policy(self, module_state: Arrays) -> Agent:
        return self.policy_class.from_module_state(self.fitted, module_state, self.algorithm.get_module().model_config)

    def _add_curve_point(self) -> None:
        self.progress.curve.append((self.progress.steps, self.window_reward / self.window_steps))
        self.window_steps = 0
        self.window_reward = 0.0

    def _validate_weights(self) -> None:
        from rllib_agents.learner_state import get_module_state
        from rllib_agents.pretraining import extract_policy
        from rllib_agents.validation import compute_validation_return, has_plateaued

        progress = self.progress
        policy = extract_policy(self.algorithm, self.policy_class, self.validation_env.fitted)
        validation_return = compute_validation_return(self.validation_env, policy, progress.seed)
        progress.validation_curve.append((progress.steps, validation_return))
        if progress.best_steps == progress.steps:
            self.best_module_state = get_module_state(self.algorithm)
        # An agent can be worse than the untrained network for a while, and still be improving.
        progress.has_converged = has_plateaued([value for steps, value in progress.validation_curve if steps])
        self.unvalidated_iteration_count = 0
