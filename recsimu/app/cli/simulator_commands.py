"""The commands on logs and simulators. None starts Ray."""

import json
import time
from typing import Annotated

from cyclopts import Parameter

import recsimu
from recsimu import terminal
from recsimu.app.cli import flags, inputs
from recsimu.app.cli.flags import DEFAULT_TRAINING_FLAGS, TrainingFlags
from recsimu.app.cli.plugins import load_plugins
from recsimu.data.summary import summarize_log
from recsimu.hyperparameters import apply_hyperparameters
from recsimu.ingest.paths import expand_paths
from recsimu.storage import artifacts
from recsimu.storage.tables import check_table_path, write_table

SimulatorPath = Annotated[str, Parameter(help="A simulator's directory.")]


def inspect(
    log: flags.LogPath,
    /,
    *,
    as_json: flags.JsonFlag = False,
    config: flags.ConfigFile = None,
    read_options: flags.LogFlags = None,
) -> None:
    """Show how a log is parsed."""
    run_config = TrainingFlags(config=config).resolve_config(read_options)
    event_log = inputs.load_log(log, run_config.log, verbose=as_json)
    summary = summarize_log(event_log)
    if as_json:
        print(json.dumps(summary))
        return
    terminal.print_result(inputs.describe_log(event_log))
    rows = (
        (name, f"{count:,}", f"{count / event_log.events:.1%}", f"{summary['rewards'][name]:g}")
        for name, count in summary["feedback"].items()
    )
    terminal.print_table(("feedback", "events", "share", "reward"), rows)


def fit(
    log: flags.LogPath,
    /,
    *,
    out: SimulatorPath,
    as_json: flags.JsonFlag = False,
    plugins: flags.Plugins = None,
    training: TrainingFlags = DEFAULT_TRAINING_FLAGS,
    read_options: flags.LogFlags = None,
) -> None:
    """Fit a simulator, without a search."""
    load_plugins(plugins)
    config = training.resolve_config(read_options)
    output_directory = inputs.require_local_path(out)
    settings = apply_hyperparameters(config.simulator, config.winner)
    artifacts.check_artifact_target(output_directory, "simulator")
    event_log = inputs.attach_user_features(config, inputs.load_log(log, config.log))
    items = inputs.load_item_features(config, event_log)
    # The attribute access imports torch, which the reported duration must exclude.
    fit_simulator = recsimu.fit
    start_time = time.perf_counter()
    with terminal.show_progress("Fitting") as update_progress:

        def record_round(round_count: int) -> None:
            update_progress(round_count, settings.rounds, f"{round_count} rounds")

        simulator = fit_simulator(event_log, settings, items, on_round=record_round)
    seconds = time.perf_counter() - start_time
    if simulator.fitted.calendar is not None:
        terminal.print_status(simulator.fitted.calendar.describe_departures())
    simulator.save(output_directory)
    if as_json:
        print(json.dumps({"examples": simulator.examples, "seconds": round(seconds, 3)}))
    else:
        terminal.print_result(f"Saved the simulator in {out}.")


def predict(
    simulator: SimulatorPath,
    log: flags.LogPath,
    /,
    *,
    out: flags.TablePath,
    user_features: flags.UserTable = None,
    device: flags.Device = None,
    plugins: flags.Plugins = None,
    config: flags.ConfigFile = None,
    read_options: flags.LogFlags = None,
) -> None:
    """Predict the feedback probabilities of each event from the user's earlier events."""
    load_plugins(plugins)
    run_config = TrainingFlags(user_features=user_features, device=device, config=config).resolve_config(read_options)
    input_paths = [path for path in (*expand_paths(log), simulator, run_config.user_features) if path]
    output_path = check_table_path(inputs.require_local_path(out), input_paths)
    loaded_simulator = recsimu.load_simulator(inputs.require_local_path(simulator), run_config.simulator.device)
    event_log = inputs.load_log(log, run_config.log, loaded_simulator.fitted)
    table = loaded_simulator.predict(inputs.attach_user_features(run_config, event_log, loaded_simulator.fitted))
    write_table(table, output_path)
    terminal.print_result(f"Wrote {len(table):,} predictions to {out}.")


def sample(
    simulator: SimulatorPath,
    /,
    *,
    out: flags.TablePath,
    users: Annotated[int, Parameter(help="The number of users to simulate.", show_default=True)] = 1000,
    steps: Annotated[int, Parameter(help="The maximum number of steps for each user.", show_default=True)] = 50,
    seed: flags.Seed = None,
    device: flags.Device = None,
    plugins: flags.Plugins = None,
    config: flags.ConfigFile = None,
) -> None:
    """Write a synthetic log: the generator samples items, and the discriminator samples feedback."""
    load_plugins(plugins)
    settings = TrainingFlags(seed=seed, device=device, config=config).resolve_config().simulator
    output_path = check_table_path(inputs.require_local_path(out), (simulator,))
    loaded_simulator = recsimu.load_simulator(inputs.require_local_path(simulator), settings.device)
    table = recsimu.sample(loaded_simulator, users, steps, settings.seed)
    write_table(table, output_path)
    terminal.print_result(f"Wrote {len(table):,} events to {out}.")
