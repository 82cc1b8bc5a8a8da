"""Compare the simulator that `recsimu run` fits on a world's log with that world's ground truth.

    python benchmarks/sim_to_real.py shop wear bored --seed 1 --budget 3m

Unrecognized flags are passed to `recsimu run`. docs/worlds.md defines the metrics.
"""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from console import RECSIMU_COMMAND, create_parser, print_header, print_row

import recsimu
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.figures import BUILT_IN_POLICY_KINDS, compute_decision_metrics, compute_sim_to_real_metrics
from recsimu.worlds.outsiders import outside_policies
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values
from recsimu.worlds.world import World, select_top_columns

SARDINE_VARIANTS = {"static": "Static", "uncertain": "Uncertain", "bored": "BoredInf"}
HORIZON = 50


class SardineUser:
    """One SARDINE environment, which holds one user. A deep copy shares the attributes of `template_env`."""

    def __init__(self, template_env, env):
        self.template_env = template_env
        self.env = env

    def __deepcopy__(self, memo):
        env = copy.copy(self.env)
        shared_attributes = vars(self.template_env)
        user_attributes = {name: value for name, value in vars(env).items() if value is not shared_attributes.get(name)}
        vars(env).update(copy.deepcopy(user_attributes))
        return SardineUser(self.template_env, env)


class SardineWorld(World):
    """The logging policy is uniform over the user's `pool_size` best items, or over all with probability `epsilon`."""

    def __init__(self, name, seed, pool_size=60, epsilon=0.3):
        env_id = f"sardine:sardine/SingleItem-{SARDINE_VARIANTS[name]}-v0"
        self.template_env = gymnasium.make(env_id, disable_env_checker=True).unwrapped
        self.seed = seed
        self.pool_size = pool_size
        self.epsilon = epsilon
        self.topics = self.template_env.item_comp
        self.vectors = self.template_env.item_embedd

    def sample_users(self, count, rng):
        sardine_users = [SardineUser(self.template_env, copy.copy(self.template_env)) for _ in range(count)]
        for user, seed in zip(sardine_users, rng.integers(2**31, size=count).tolist(), strict=True):
            user.env.reset(seed=seed)
        return {"user": np.array(sardine_users, object)}

    def serve_items(self, users, items, rng):
        clicks = []
        for user, slate in zip(users["user"], items, strict=True):
            observation, *_ = user.env.step(slate)
            clicks.append(observation["clicks"])
        return np.array(clicks, np.int8), np.zeros(len(items), bool)

    def select_logging_items(self, users, rng):
        pool = select_top_columns(self._compute_relevance(users), self.pool_size)
        shape = (len(pool), 1)
        pool_items = np.take_along_axis(pool, rng.integers(self.pool_size, size=shape), axis=1)
        explores = rng.random(shape) < self.epsilon
        return np.where(explores, rng.integers(len(self.topics), size=shape), pool_items)

    def select_oracle_items(self, users, myopic=False):
        scores = self._compute_relevance(users)
        if not myopic:
            for user_scores, user in zip(scores, users["user"], strict=True):
                topics, click_counts = np.unique(user.env.clicked_item_topics, return_counts=True)
                # One more click in these topics would reach the boredom threshold.
                saturated_topics = topics[click_counts + 1 >= self.template_env.boredom_thresh]
                user_scores[np.isin(self.topics, saturated_topics)] = -np.inf
        return select_top_columns(scores, 1)

    def _compute_relevance(self, users):
        return np.array([user.env.user_embedd for user in users["user"]]) @ self.vectors.T


@dataclass(frozen=True)
class RunResult:
    policies: dict
    recommended: str | None
    evaluate: Callable[..., pa.Table]
    """`recsimu.evaluate`, bound to the run's simulator."""


def run_recsimu(log_file, run_directory, flags):
    subprocess.run([*RECSIMU_COMMAND, "run", log_file, "--out", run_directory, *flags], check=True, stdout=sys.stderr)
    return RunResult(
        policies={kind: recsimu.load_policy(run_directory / "policies" / kind) for kind in BUILT_IN_POLICY_KINDS},
        recommended=json.loads((run_directory / "summary.json").read_text())["recommended"],
        evaluate=partial(recsimu.evaluate, recsimu.load_simulator(run_directory / "simulator")),
    )


def measure_world(world, directory, user_count, episode_count, extra_flags, run_pipeline=run_recsimu):
    """Print each policy's simulated and true value. Return the rows of metrics, keyed by the suffix of their label."""
    directory.mkdir(parents=True)
    log = world.log(user_count // world.k)
    log_file = directory / "log.parquet"
    pq.write_table(table_of(log), log_file)
    flags = ["--seed", str(world.seed)]
    if world.k > 1:
        flags += ["--slate", "slate", "--position", "position"]
    if world.has_sessions:
        flags += ["--session", "session"]
    if world.marks_exploration:
        flags += ["--random", "is_rand"]
    result = run_pipeline(log_file, directory / "run", [*flags, *extra_flags])

    policies = outside_policies(world, log) | result.policies
    estimates = result.evaluate(policies, episodes=episode_count, horizon=HORIZON)
    truths = true_values(world, policies, episodes=episode_count, horizon=HORIZON)
    print_policy_values(world, estimates, truths)
    print(f"recommended: {result.recommended or 'the logging policy'}")
    rows = {"": compute_sim_to_real_metrics(estimates, truths, result.recommended, k=world.k)}
    if world.has_sessions:
        session_values = {name: truth.reward_per_session for name, truth in truths.items()}
        rows[", per session"] = compute_decision_metrics(session_values, result.recommended)
    return rows


def print_policy_values(world, estimates, truths):
    step_scale = 100 / world.k
    columns = [("per 100 items", "reward_per_step", step_scale)]
    if world.has_sessions:
        columns += [("per session", "reward_per_session", 1), ("session length", "session_length", 1)]

    def print_line(label, cells):
        print(f"{label:20}" + "".join(f"{cell:>18}" for cell in cells))

    print_line("simulator / truth", [*(heading for heading, _, _ in columns), "interval"])
    estimate_by_name = {row["policy"]: row for row in estimates.to_pylist()}
    for name, truth in truths.items():
        estimate = estimate_by_name.get(name)
        cells = []
        for _, column, scale in columns:
            prefix = f"{scale * estimate[column]:.1f} / " if estimate else ""
            cells.append(f"{prefix}{scale * getattr(truth, column):5.1f}")
        if estimate:
            cells.append(f"{step_scale * estimate['low']:.1f} to {step_scale * estimate['high']:.1f}")
        print_line(name, cells)


def print_metrics(rows):
    columns = list(next(iter(rows.values())))
    print_header("world", *columns)
    for label, metrics in rows.items():
        print_row(label, *(f"{metrics[column]:.2f}" if column in metrics else "" for column in columns))


def main():
    parser = create_parser(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("worlds", nargs="+", choices=[*WORLDS, *SARDINE_VARIANTS])
    parser.add_argument("--out", type=Path, help="keep each world's log and run in a new subdirectory of this one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logged-users", type=int, default=3000, help="divided by the slate size")
    parser.add_argument("--episodes", type=int, default=500)
    arguments, extra_flags = parser.parse_known_args()
    for name in arguments.worlds:
        if arguments.out and (arguments.out / name).exists():
            parser.error(f"{arguments.out / name} already exists: pass another --out")

    rows = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = arguments.out or Path(temporary_directory)
        for name in dict.fromkeys(arguments.worlds):
            print(f"\n{name}", flush=True)
            world = WORLDS[name](seed=arguments.seed) if name in WORLDS else SardineWorld(name, arguments.seed)
            world_rows = measure_world(
                world,
                output_directory / name,
                user_count=arguments.logged_users,
                episode_count=arguments.episodes,
                extra_flags=extra_flags,
            )
            rows |= {name + suffix: metrics for suffix, metrics in world_rows.items()}
            # The table is printed after every world, so that a late failure does not lose the earlier results.
            print_metrics(rows)


if __name__ == "__main__":
    main()
