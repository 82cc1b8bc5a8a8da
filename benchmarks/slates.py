"""Competition within slates: held-out log loss, and simulated against true policy values. docs/slates.md has results.

python benchmarks/slates.py [--world choice] [--users 1000] [--steps 30]
"""

import argparse
from dataclasses import replace

import numpy as np

import recsimu
from recsimu.data.splits import compute_training_lengths, get_held_out_mask, select_training_events
from recsimu.evaluation.accuracy import accuracy
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy, Popular
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.outsiders import outside_policies
from recsimu.worlds.truth import true_values

EPISODES = 300
HORIZON = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world", default="choice", choices=["choice", "slates"])
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    world = WORLDS[arguments.world]()
    log = world.log(arguments.users, arguments.steps)
    training_log = select_training_events(log)
    simulator = recsimu.fit(training_log)
    choice = simulator.fitted.slate_choice
    print(f"{log.events:,} events. Diversion ratio: {'none' if choice is None else f'{choice.diversion_ratio:.2f}'}")

    def create_policies() -> dict:
        fitted = simulator.fitted
        built_in = {"greedy": Greedy(fitted), "popular": Popular(fitted), "logger": BehaviorCloningPolicy(fitted)}
        return built_in | outside_policies(world, training_log)

    truths = true_values(world, create_policies(), EPISODES, HORIZON, insiders=("production",))
    print(f"The logging policy truly earns {truths['production'].reward_per_step:.3f} a slate.")
    independent = replace(simulator, fitted=replace(simulator.fitted, slate_choice=None))
    held_out_mask = get_held_out_mask(log, compute_training_lengths(log))
    for name, variant in {"With competition": simulator, "Without": independent}.items():
        scores = accuracy(variant, log, held_out_mask)
        print(f"\n{name}: log loss {scores.log_loss:.4f}, AUC {scores.auc:.3f}")
        errors = []
        for row in recsimu.evaluate(variant, create_policies(), EPISODES, HORIZON).to_pylist():
            truth = truths[row["policy"]].reward_per_step
            errors.append(row["reward_per_step"] - truth)
            print(
                f"{row['policy']:16} simulated {row['reward_per_step']:.3f} ({row['low']:.2f} to {row['high']:.2f}), "
                f"true {truth:.3f}, simulated gain {row['gain']:+.3f}"
            )
        print(f"Mean absolute error: {np.abs(errors).mean():.3f}")


if __name__ == "__main__":
    main()
