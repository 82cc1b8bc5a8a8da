"""Training for a run's guardrails. Greedy determines the penalties that the agents train on, and each agent's are then
fitted again to its trained network."""

from collections.abc import Mapping
from dataclasses import replace

from recsimu import terminal
from recsimu.app.pipeline.job import Job
from recsimu.app.pipeline.run_directory import GuardrailTraining, RunDirectory
from recsimu.data.guardrail import Guardrail, parse_guardrails
from recsimu.evaluation.guardrail_search import fit_to_guardrails, rebase_guardrails
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.user_table import resolve_user_table
from recsimu.policies.base import BuiltInPolicy, Policy
from recsimu.policies.baselines import Greedy
from recsimu.simulation.simulator import Simulator


def prepare_guardrails(
    job: Job, simulator: Simulator, custom_policies: Mapping[str, Policy] | None = None, control: str | None = None
) -> None:
    """Commit the penalties and the penalized greedy policy, once for each simulator.

    The limits are against `control` if that is one of `custom_policies`, and otherwise against the log.
    """
    run_directory = job.run_directory
    if not run_directory.config.guardrails or run_directory.state.guardrail_training:
        return
    guardrails = parse_guardrails(run_directory.config.guardrails, simulator.fitted.reward_weights.names)
    with terminal.show_progress("Fitting to the guardrails"):
        if control and custom_policies and control in custom_policies:
            user_table = resolve_user_table(simulator, run_directory.path)
            rollout = run_rollout(
                simulator, custom_policies[control], *_get_rollout_sizes(job), "train", user_table=user_table
            )
            guardrails = rebase_guardrails(simulator, guardrails, rollout)
        greedy = _fit_policy(job, simulator, Greedy(simulator.fitted), guardrails)
    with run_directory.commit_results({}) as transaction:
        reward_weights = greedy.fitted.reward_weights.values
        run_directory.state.guardrail_training = GuardrailTraining(guardrails=guardrails, reward_weights=reward_weights)
        greedy.save(transaction.stage_path(run_directory.get_policy_path(Greedy.kind)))
    job.save_state("guardrails")


def apply_penalties(run_directory: RunDirectory, simulator: Simulator) -> Simulator:
    """Return the simulator whose reward the run's policies are trained on."""
    if (training := run_directory.state.guardrail_training) is None:
        return simulator
    weights = replace(simulator.fitted.reward_weights, values=training.reward_weights)
    return replace(simulator, fitted=simulator.fitted.with_reward(weights))


def refit_penalties(job: Job, simulator: Simulator, agent: BuiltInPolicy) -> BuiltInPolicy:
    """An agent earns more than greedy over an episode, which moves the other metrics too."""
    training = job.run_directory.state.guardrail_training
    return agent if training is None else _fit_policy(job, simulator, agent, training.guardrails)


def _fit_policy(job: Job, simulator: Simulator, policy: BuiltInPolicy, guardrails: list[Guardrail]) -> BuiltInPolicy:
    return fit_to_guardrails(simulator, policy, guardrails, *_get_rollout_sizes(job))


def _get_rollout_sizes(job: Job) -> tuple[int, int, int]:
    """Return the episodes, the horizon and the seed."""
    return job.resolve_size("episodes"), job.resolve_size("horizon"), job.seed
