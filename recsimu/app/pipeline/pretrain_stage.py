"""The second stage: train registered agents in the simulator, resuming from their last checkpoints."""

import hashlib
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from recsimu import terminal
from recsimu.app.agent_search import search_agent
from recsimu.app.pipeline.agent_checkpoint import AgentCheckpoint, load_checkpoint, read_progress
from recsimu.app.pipeline.agent_trainer import MIN_SECONDS_FOR_REMOTE_WORK, AgentTrainer, TrainingUpdate
from recsimu.app.pipeline.guardrail_stage import apply_penalties, refit_penalties
from recsimu.app.pipeline.job import Job
from recsimu.app.pipeline.run_directory import SEARCH_DIRECTORY, TrainingProgress
from recsimu.app.pipeline.training_task import TrainingTask
from recsimu.app.pipeline.tune_stage import format_hyperparameters
from recsimu.errors import InputError
from recsimu.policies.registry import AGENTS
from recsimu.runtime import get_cluster_resources
from recsimu.simulation.simulator import Simulator
from recsimu.storage import artifacts
from tune.tensorboard import write_curves

MIN_STEPS_FOR_CONCURRENT_AGENTS = 100_000
"""With fewer steps, an agent is trained sooner than another process has started."""
SEARCH_TIME_FRACTION = 0.6
"""Of an agent's time under a budget."""


def train_agents(job: Job, simulator: Simulator, agents: Sequence[str]) -> None:
    """Train `agents` within the time budget, and save their policies."""
    if len(agents) > 1 and _can_train_concurrently(job, len(agents)):
        _train_concurrently(job, simulator, agents)
        return
    for index, agent in enumerate(agents):
        train_agent(job, simulator, agent, job.time_budget.get_agent_seconds(len(agents) - index))


def train_agent(job: Job, simulator: Simulator, agent: str, seconds: float) -> None:
    """Train the registered `agent` until it has `agent_steps` steps in total, or for `seconds`. Save its policy."""
    deadline = time.monotonic() + seconds
    AGENTS.get_entry(agent)
    saved = job.run_directory.state.agents.get(agent)
    is_search_requested = (job.requested_config.job.agent_trials or 1) > 1
    if is_search_requested and saved and saved.seed == job.seed and saved.hyperparameters is None:
        raise InputError(f"{agent} was trained without --agent-trials. Pass another --seed to search and train again.")
    if saved and _is_complete(job, saved) and artifacts.is_intact(job.run_directory.get_policy_path(agent), "policy"):
        if job.address:
            # An unreachable address is an error even if no training is needed.
            job.ensure_ray()
        terminal.print_status(f"{agent} already has {saved.steps:,} steps. Raise --agent-steps to continue training.")
        return
    trainer = _create_trainer(job, simulator, agent, deadline)
    if _get_trial_count(job) > 1 and not trainer.checkpoint.progress.steps:
        _search_hyperparameters(job, trainer)
    _save_updates(job, simulator, trainer, trainer.iterate_updates(job.start_algorithm))


def _get_trial_count(job: Job) -> int:
    return job.requested_config.job.agent_trials or job.run_directory.config.job.agent_trials or 1


def _search_hyperparameters(job: Job, trainer: AgentTrainer) -> None:
    """Set the hyperparameters in the checkpoint of `trainer`, which has not trained yet."""
    stored_config = job.run_directory.config
    # Stored results apply only to the simulator and the rewards that they were measured with.
    simulator_digest = hashlib.sha256(stored_config.model_dump_json(include={"winner", "guardrails"}).encode())
    with terminal.show_progress(f"Searching for {trainer.agent}") as update_progress:
        result = search_agent(
            trainer.simulator,
            trainer.agent,
            _get_trial_count(job),
            space=job.requested_config.agent_search or stored_config.agent_search,
            steps=trainer.target_steps,
            seed=job.seed,
            budget=SEARCH_TIME_FRACTION * (trainer.deadline - time.monotonic()),
            directory=job.run_directory / f"{SEARCH_DIRECTORY}/{trainer.agent}-{simulator_digest.hexdigest()[:8]}",
        )
        update_progress(1, 1, f"chose {format_hyperparameters(result.hyperparameters) or 'the default'}")
    trainer.checkpoint.progress.hyperparameters = result.hyperparameters
    job.save_state("search")


def _is_complete(job: Job, progress: TrainingProgress) -> bool:
    has_stopped_early = progress.has_converged and job.requested_config.job.agent_steps is None
    return progress.seed == job.seed and (has_stopped_early or progress.steps >= job.resolve_size("agent_steps"))


def _can_train_concurrently(job: Job, agent_count: int) -> bool:
    """On one machine, a process for each agent starts only once, and needs no averaging of weights."""
    requested_job = job.requested_config.job
    job.ensure_ray()
    cluster = get_cluster_resources()
    return (
        cluster.nodes == 1
        and cluster.cpus >= agent_count
        and _get_trial_count(job) == 1
        and job.requested_config.simulator.device in ("auto", "cpu")
        and (requested_job.env_runners, requested_job.learners) == (None, None)
        and job.resolve_size("agent_steps") >= MIN_STEPS_FOR_CONCURRENT_AGENTS
        and job.time_budget.get_agent_seconds(1) > MIN_SECONDS_FOR_REMOTE_WORK
    )


def _train_concurrently(job: Job, simulator: Simulator, agents: Sequence[str]) -> None:
    """Train the last agent here and the others in Ray tasks, whose policies are saved after it has finished."""
    deadline = time.monotonic() + job.time_budget.get_agent_seconds(1)
    trainers = [_create_trainer(job, simulator, agent, deadline) for agent in agents]
    for trainer in trainers:
        trainer.cluster = replace(trainer.cluster, cpus=trainer.cluster.cpus // len(agents))
    *remote_trainers, local_trainer = trainers
    with ExitStack() as stack:
        tasks = [stack.enter_context(closing(TrainingTask(trainer))) for trainer in remote_trainers]

        def save_remote_checkpoints() -> None:
            for task in tasks:
                if checkpoint := task.poll_checkpoint():
                    _save_checkpoint(job, task.trainer, checkpoint)

        local_updates = local_trainer.iterate_updates(job.start_algorithm)
        _save_updates(job, simulator, local_trainer, local_updates, on_update=save_remote_checkpoints)
        for task in tasks:
            _save_updates(job, simulator, task.trainer, task.iterate_updates(job.start_algorithm))


def _create_trainer(job: Job, simulator: Simulator, agent: str, deadline: float) -> AgentTrainer:
    artifacts.check_artifact_replaceable(job.run_directory.get_policy_path(agent), "policy")
    checkpoint_path = _select_checkpoint_path(job, agent)
    checkpoint = load_checkpoint(job.run_directory, agent, checkpoint_path, job.seed)
    job.ensure_ray()
    return AgentTrainer(
        simulator=apply_penalties(job.run_directory, simulator),
        agent=agent,
        checkpoint=checkpoint,
        checkpoint_path=checkpoint_path,
        target_steps=job.resolve_size("agent_steps"),
        deadline=deadline,
        cluster=get_cluster_resources(),
        device=job.requested_config.simulator.device,
        requested_job=job.requested_config.job,
    )


def _select_checkpoint_path(job: Job, agent: str) -> Path:
    """Return the checkpoint directory to use. One with another seed is preserved until the new policy is committed."""
    checkpoint_path = job.run_directory.get_checkpoint_path(agent)
    saved = read_progress(checkpoint_path)
    if saved and saved.seed != job.seed:
        return job.run_directory.get_pending_checkpoint(agent)
    return checkpoint_path


def _save_updates(
    job: Job,
    simulator: Simulator,
    trainer: AgentTrainer,
    updates: Generator[TrainingUpdate],
    on_update: Callable[[], None] | None = None,
) -> None:
    """Show the progress, save each checkpoint, and commit the policy of the last update."""
    run_directory = job.run_directory
    agent = trainer.agent
    with terminal.show_progress(f"Training {agent}") as update_progress, closing(updates):
        for update in updates:
            update_progress(update.step_count, trainer.target_steps, update.note)
            if update.checkpoint:
                _save_checkpoint(job, trainer, update.checkpoint)
            if on_update:
                on_update()
    assert update.policy is not None
    policy = refit_penalties(job, simulator, update.policy)

    progress = trainer.checkpoint.progress
    with run_directory.commit_results({"agent_steps": trainer.target_steps}) as transaction:
        run_directory.state.agents[agent] = progress
        run_directory.state.discard_estimates(agent)
        if _is_pending(job, trainer):
            transaction.rename_path(trainer.checkpoint_path, run_directory.get_checkpoint_path(agent))
            _write_progress_curves(transaction.stage_path(_get_curve_path(job, agent)), progress)
        policy.save(transaction.stage_path(run_directory.get_policy_path(agent)))
    job.save_state(agent)


def _save_checkpoint(job: Job, trainer: AgentTrainer, checkpoint: AgentCheckpoint) -> None:
    checkpoint.save(trainer.checkpoint_path)
    if not _is_pending(job, trainer):
        _write_progress_curves(_get_curve_path(job, trainer.agent), checkpoint.progress)
    job.save_state(trainer.agent)


def _is_pending(job: Job, trainer: AgentTrainer) -> bool:
    """Return whether the checkpoints are written beside those of another seed, which they will replace."""
    return trainer.checkpoint_path != job.run_directory.get_checkpoint_path(trainer.agent)


def _get_curve_path(job: Job, agent: str) -> Path:
    return job.run_directory / f"tensorboard/{agent}"


def _write_progress_curves(directory: Path, progress: TrainingProgress) -> None:
    values_by_step = {step: {"reward_per_step": reward} for step, reward in progress.curve}
    for step, validation_return in progress.validation_curve:
        values_by_step.setdefault(step, {})["validation_return"] = validation_return
    write_curves(directory, dict(sorted(values_by_step.items())))
