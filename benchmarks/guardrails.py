"""Train DQN for watch time with and without a guardrail on hates, and measure what each truly does.

    python benchmarks/guardrails.py --out DIRECTORY

Both runs share one simulator, which is fitted without a search on a log of the world `video`.
"""

import json
import shutil
from pathlib import Path

from console import create_parser, print_header, print_row

import recsimu
from recsimu.app.cli import run_command
from recsimu.runtime import ray_session
from recsimu.storage.tables import write_table
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values
from recsimu.worlds.video import VideoWorld

GUARDRAIL = "is_hate:max=+5%"
LOG_FLAGS = ["--context", "setting", "--outcomes", "watch_seconds,is_hate", "--reward", "watch_seconds=1"]
ITEM_COUNT = 200
HORIZON = 20


def run_cli(*arguments):
    if run_command(list(map(str, arguments))):
        raise SystemExit(f"recsimu {arguments[0]} failed.")


def create_runs(world, arguments):
    """Return the directories of the run without the guardrail and of the run with it."""
    directory = arguments.out
    free_run, guarded_run = directory / "free", directory / "guarded"
    write_table(table_of(world.log(arguments.users, steps=80)), directory / "log.parquet")
    settings = f"seed = {arguments.seed}\nmembers = {arguments.members}"
    (directory / "config.toml").write_text(f"[simulator]\n{settings}\n[job]\nhorizon = {HORIZON}\n")
    config_flags = ["--trials", 1, "--config", directory / "config.toml"]
    run_cli("tune", directory / "log.parquet", "--out", free_run, *config_flags, *LOG_FLAGS)
    if not guarded_run.exists():
        # This equals a second `tune` with --guardrail, without its fit.
        config_file = shutil.copytree(free_run, guarded_run) / "run.toml"
        config_file.write_text(f'guardrails = ["{GUARDRAIL}"]\n{config_file.read_text()}')
    with ray_session():
        for run in (free_run, guarded_run):
            run_cli("pretrain", run, "--agent", "dqn", "--agent-steps", arguments.agent_steps)
            run_cli("evaluate", run, "--guardrail", GUARDRAIL)
    return free_run, guarded_run


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--users", type=int, default=1500, help="in the log")
    parser.add_argument("--members", type=int, default=2)
    parser.add_argument("--agent-steps", type=int, default=50_000)
    parser.add_argument("--episodes", type=int, default=600, help="in the world, for each policy")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    world = VideoWorld(seed=arguments.seed, items=ITEM_COUNT)
    keys = [(run, name) for run in create_runs(world, arguments) for name in ("greedy", "dqn")]
    policies = {f"{name}, {run.name}": recsimu.load_policy(run / "policies" / name) for run, name in keys}
    values = true_values(world, policies, arguments.episodes, HORIZON, insiders=["production"])

    print_header("Policy", "True watch time", "True hates", "Simulated hates", "Guardrail", "Recommended")
    for label, (run, name) in zip(policies, keys, strict=True):
        summary = json.loads((run / "summary.json").read_text())
        [check] = summary["guardrails"][name]
        change, low, high = (check["change"][key] / check["change"]["baseline"] for key in ("change", "low", "high"))
        true_changes = [
            f"{mean / values['production'].outcomes_per_step[outcome] - 1:+.0%}"
            for outcome, mean in values[label].outcomes_per_step.items()
        ]
        is_recommended = "yes" if summary["recommended"] == name else "no"
        print_row(label, *true_changes, f"{change:+.0%} ({low:+.0%} to {high:+.0%})", check["status"], is_recommended)


if __name__ == "__main__":
    main()
