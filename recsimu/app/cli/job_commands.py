"""The commands that use Ray. Each validates its inputs before Ray starts.

A command's docstring is its help text. Its `TimeBudget` is created first, so that the budget includes the imports.
"""

from typing import Annotated

from cyclopts import Parameter

from recsimu import terminal
from recsimu.app.cli import flags, inputs
from recsimu.app.cli.custom_policies import load_custom_policies
from recsimu.app.cli.flags import DEFAULT_TRAINING_FLAGS, TrainingFlags
from recsimu.app.cli.plugins import load_plugins
from recsimu.app.config import JobConfig
from recsimu.app.pipeline.budget import TimeBudget
from recsimu.errors import InputError
from recsimu.storage.remote import open_working_directory

DEMO_USER_COUNT = 2000
DEMO_STEP_COUNT = 60
DEMO_JOB_SIZES = {"trials": 6, "agent_steps": 120_000}
"""Fixed amounts of work instead of a time budget, so that a slow machine gets the same result."""


def demo(
    *,
    out: flags.RunPath = "recsimu-demo",
    users: Annotated[int, Parameter(help="Users in the log.", show_default=True)] = DEMO_USER_COUNT,
    budget: flags.Budget = None,
    trials: flags.Trials = None,
    agent_steps: flags.AgentSteps = None,
    address: flags.Address = None,
    plugins: flags.Plugins = None,
    training: TrainingFlags = DEFAULT_TRAINING_FLAGS,
) -> None:
    """Run the pipeline on a synthetic shop, and compare the simulator's estimates with the ground truth."""
    time_budget = TimeBudget()
    load_plugins(plugins, for_ray_workers=True)
    from recsimu.app.pipeline import stages
    from recsimu.worlds.catalog import WORLDS

    config = training.resolve_config(budget=budget, trials=trials, agent_steps=agent_steps)
    job_config = JobConfig(**DEMO_JOB_SIZES | config.job.model_dump(exclude_none=True))
    config = config.model_copy(update={"job": job_config})
    world = WORLDS["shop"](seed=config.simulator.seed)
    log = inputs.attach_user_features(config, world.log(users, DEMO_STEP_COUNT))
    terminal.print_status(f"Sampled {log.events:,} events of {log.users:,} users from the built-in shop.")
    stages.run_pipeline(
        log,
        inputs.load_item_features(config, log),
        uri=out,
        config=config,
        address=address,
        time_budget=time_budget,
        custom_policies={},
        world=world,
    )


def run(
    log: flags.LogPath,
    /,
    *,
    out: flags.RunPath,
    test_from: flags.TestFrom = None,
    allowed: flags.Allowed = None,
    repeat_after: flags.RepeatAfter = None,
    cap: flags.Caps = None,
    guardrail: flags.Guardrails = None,
    budget: flags.Budget = None,
    trials: flags.Trials = None,
    agent_steps: flags.AgentSteps = None,
    agent_trials: flags.AgentTrials = None,
    episodes: flags.Episodes = None,
    horizon: flags.Horizon = None,
    policy: flags.CustomPolicies = None,
    control: flags.Control = None,
    exempt_control: flags.ExemptControl = False,
    address: flags.Address = None,
    plugins: flags.Plugins = None,
    training: TrainingFlags = DEFAULT_TRAINING_FLAGS,
    read_options: flags.LogFlags = None,
) -> None:
    """Tune a simulator, pretrain every agent in it, and compare the policies. The same command resumes."""
    time_budget = TimeBudget()
    load_plugins(plugins, for_ray_workers=True)
    config = training.resolve_config(
        read_options,
        test_from,
        budget=budget,
        trials=trials,
        agent_steps=agent_steps,
        agent_trials=agent_trials,
        episodes=episodes,
        horizon=horizon,
    )
    config = config.with_guardrails(guardrail).with_rules(allowed=allowed, repeat_after=repeat_after, caps=cap)
    event_log = inputs.attach_user_features(config, inputs.load_log(log, config.log))
    items = inputs.load_item_features(config, event_log)
    custom_policies = load_custom_policies(policy or [], config.log)
    from recsimu.app.pipeline import stages

    stages.run_pipeline(
        event_log,
        items,
        uri=out,
        config=config,
        address=address,
        time_budget=time_budget,
        custom_policies=custom_policies,
        control=control,
        exempt_control=exempt_control,
    )


def tune(
    log: flags.LogPath,
    /,
    *,
    out: flags.RunPath,
    test_from: flags.TestFrom = None,
    allowed: flags.Allowed = None,
    repeat_after: flags.RepeatAfter = None,
    cap: flags.Caps = None,
    guardrail: flags.Guardrails = None,
    budget: flags.Budget = None,
    trials: flags.Trials = None,
    address: flags.Address = None,
    plugins: flags.Plugins = None,
    training: TrainingFlags = DEFAULT_TRAINING_FLAGS,
    read_options: flags.LogFlags = None,
) -> None:
    """Search the simulator's hyperparameters, and fit the winner."""
    time_budget = TimeBudget()
    load_plugins(plugins, for_ray_workers=True)
    config = training.resolve_config(read_options, test_from, budget=budget, trials=trials)
    config = config.with_guardrails(guardrail).with_rules(allowed=allowed, repeat_after=repeat_after, caps=cap)
    event_log = inputs.attach_user_features(config, inputs.load_log(log, config.log))
    items = inputs.load_item_features(config, event_log)
    from recsimu.app.pipeline import stages

    stages.run_tune_stage(event_log, items, uri=out, config=config, address=address, time_budget=time_budget)


def pretrain(
    directory: flags.RunPath,
    /,
    *,
    agent: Annotated[str, Parameter(help="The name of a registered agent, such as dqn or ddpg.")],
    budget: flags.Budget = None,
    agent_steps: flags.AgentSteps = None,
    agent_trials: flags.AgentTrials = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    address: flags.Address = None,
    plugins: flags.Plugins = None,
    config: flags.ConfigFile = None,
) -> None:
    """Train an agent in a run's simulator, resuming from its checkpoint if there is one."""
    time_budget = TimeBudget()
    load_plugins(plugins, for_ray_workers=True)
    training = TrainingFlags(seed=seed, device=device, config=config)
    run_config = training.resolve_config(budget=budget, agent_steps=agent_steps, agent_trials=agent_trials)
    from recsimu.app.pipeline import stages

    stages.run_pretrain_stage(agent, uri=directory, config=run_config, address=address, time_budget=time_budget)


def evaluate(
    directory: flags.RunPath,
    /,
    *,
    episodes: flags.Episodes = None,
    horizon: flags.Horizon = None,
    policy: flags.CustomPolicies = None,
    control: flags.Control = None,
    exempt_control: flags.ExemptControl = False,
    guardrail: flags.Guardrails = None,
    allowed: flags.Allowed = None,
    seed: flags.Seed = None,
    address: flags.Address = None,
    plugins: flags.Plugins = None,
    config: flags.ConfigFile = None,
) -> None:
    """Compare a run's policies, and write its summary and report."""
    time_budget = TimeBudget()
    load_plugins(plugins, for_ray_workers=True)
    run_config = TrainingFlags(seed=seed, config=config).resolve_config(episodes=episodes, horizon=horizon)
    run_config = run_config.with_guardrails(guardrail).with_rules(allowed=allowed)
    custom_policies = load_custom_policies(policy or [], run_config.log)
    from recsimu.app.pipeline import stages

    stages.run_evaluate_stage(
        uri=directory,
        config=run_config,
        address=address,
        time_budget=time_budget,
        custom_policies=custom_policies,
        control=control,
        exempt_control=exempt_control,
    )


def reproduce(
    log: flags.LogPath,
    /,
    *,
    out: flags.RunPath,
    budget: flags.Budget = None,
    address: flags.Address = None,
    plugins: flags.Plugins = None,
    training: TrainingFlags = DEFAULT_TRAINING_FLAGS,
    read_options: flags.LogFlags = None,
) -> None:
    """Run the paper's experiments on a log, and write its tables and figures."""
    load_plugins(plugins, for_ray_workers=True)
    config = training.resolve_config(read_options, budget=budget)
    if config.items:
        raise InputError(f"The paper's experiments use no item features, but --items is {config.items}. Omit it.")
    if config.user_features or config.log.context or config.log.outcomes:
        raise InputError(
            "The paper's experiments use no user features, context or outcomes. "
            "Omit --user-features, --context and --outcomes."
        )
    if config.test_from:
        raise InputError("The paper's experiments have their own split. Remove test_from from --config.")
    event_log = inputs.load_log(log, config.log)
    from recsimu.app.pipeline.reproduction import run_reproduction

    with open_working_directory(out) as directory:
        run_reproduction(
            event_log,
            directory.path.expanduser(),
            config.simulator,
            budget=config.job.budget,
            address=address,
            print_status=terminal.print_status,
        )
