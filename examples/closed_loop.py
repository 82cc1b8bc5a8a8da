"""Log, run, serve with 5% exploration, and run again on the log that this wrote.

    python examples/closed_loop.py OUTPUT_DIRECTORY [flags of recsimu run]

The `private` world stands in for the live system. Its production recommender has information that the log lacks, so
the first run must assume how large the selection bias is. The random impressions let the second run measure it.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import recsimu
from recsimu.app.cli import run_command
from recsimu.worlds.catalog import WORLDS

EXPLORATION_RATE = 0.05
HORIZON = 50
MIN_HISTORY_LENGTH = 20
"""As in `recsimu run`, an episode starts at a random point of a history after this many events."""


class Site:
    """The live system: its users, their histories and its log."""

    def __init__(self, world, user_count, rng):
        self.world = world
        self.rng = rng
        self.users = world.sample_users(user_count, rng)
        self.histories = [[] for _ in range(user_count)]
        self.events = []

    def show_items(self, item_ids, propensities=None, is_random=None):
        """Show one item to each user, log it, and return the click rate."""
        items = np.array([[self.world.item_index_by_name[item_id]] for item_id in item_ids])
        clicks = self.world.serve_items(self.users, items, self.rng)[0][:, 0]
        feedback = np.array(self.world.classes.names)[clicks].tolist()
        columns = {
            "user_id": np.arange(len(items)),
            "step": [len(history) for history in self.histories],
            "item_id": item_ids,
            "feedback": feedback,
            "propensity": pa.array(propensities or [None] * len(items), pa.float64()),
            "is_random": is_random or [False] * len(items),
        }
        self.events.append(pa.table(columns))
        for history, *event in zip(self.histories, item_ids, feedback, strict=True):
            history.append(event)
        return clicks.mean()

    def serve_production(self, step_count):
        for _ in range(step_count):
            self.show_items(self.world.item_names[self.world.select_logging_items(self.users, self.rng)[:, 0]])

    def serve_policy(self, policy, step_count):
        for _ in range(step_count):
            lists = policy.recommend_with_scores(self.histories, exploration_rate=EXPLORATION_RATE, seed=self.rng)
            item_ids, _, propensities, is_random = zip(*(first for (first,) in lists), strict=True)
            self.show_items(item_ids, propensities, is_random)

    def measure_true_value(self, policy, episode_count):
        """Return the real click rate of `policy` in episodes like the simulator's, which only a synthetic site can."""
        site = copy.copy(self)
        site.rng = np.random.default_rng(0)
        site.events = []
        site.users = {name: state[:episode_count].copy() for name, state in self.users.items()}
        # The users of this world do not change, so cutting a history gives an earlier point in time.
        site.histories = [
            history[: site.rng.integers(MIN_HISTORY_LENGTH, len(history))] for history in self.histories[:episode_count]
        ]
        click_rates = [site.show_items([item for (item,) in policy.recommend(site.histories)]) for _ in range(HORIZON)]
        return np.mean(click_rates)


def run_round(site, run_directory, flags, episode_count):
    """Run recsimu on the site's log. Return its best policy, and its mean error over all its policies."""
    log_file = run_directory.with_suffix(".csv")
    pyarrow.csv.write_csv(pa.concat_tables(site.events), log_file)
    if status := run_command(["run", str(log_file), "--out", str(run_directory), *flags]):
        sys.exit(status)
    summary = json.loads((run_directory / "summary.json").read_text())
    estimates = {name: row["reward_per_step"] for name, row in summary["policies"].items()}
    policies = {name: recsimu.load_policy(run_directory / "policies" / name) for name in estimates}
    errors = []
    for name, estimate in estimates.items():
        true_value = site.measure_true_value(policies[name], episode_count)
        print(f"{name:10} simulated {estimate:.3f}, true {true_value:.3f}")
        errors.append(abs(estimate - true_value))
    # `logger` has no propensities, and only imitates the production recommender.
    best_name = max(estimates.keys() - {"logger"}, key=estimates.get)
    return policies[best_name], np.mean(errors)


def main(output_directory, *flags, users=2000, items=2000, steps=100, episodes=500, seed=0):
    """Return the error of each run, and the true value of each run's best policy on the same episodes."""
    output_directory = Path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    site = Site(WORLDS["private"](seed=seed, items=items), users, np.random.default_rng(seed))
    site.serve_production(steps)
    first_policy, first_error = run_round(site, output_directory / "first", flags, episodes)
    site.serve_policy(first_policy, steps)
    second_policy, second_error = run_round(site, output_directory / "second", flags, episodes)

    values = [site.measure_true_value(policy, episodes) for policy in (first_policy, second_policy)]
    print(f"Mean error: {first_error:.3f} in the first run, {second_error:.3f} in the second.")
    print(f"True value: {values[0]:.3f} ({first_policy.kind}), then {values[1]:.3f} ({second_policy.kind}).")
    return [first_error, second_error], values


if __name__ == "__main__":
    main(*sys.argv[1:])
