"""Run the report's A/B plans 200 times each in built-in worlds, and compare their real power with the stated one.

    python benchmarks/ab_plan.py shop mood

A plan comes from a simulator that is fitted on the world's log. Each test draws its arms from populations of other
users of that world, who really met the policy or the logging recommender. For the power at the stated effect, a
constant moves the policy's true gain to that effect. An A/A test draws both arms from the logging recommender's users.
"""

import numpy as np
from console import create_parser, print_header, print_row
from scipy import stats

import recsimu
from recsimu.data.splits import select_training_events
from recsimu.evaluation.ab_test import plan_ab_test
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import run_rollout
from recsimu.policies.baselines import Greedy, Popular
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.truth import simulate_episodes

TEST_COUNT = 200
ITEM_COUNT = 200


def measure_rejection_rate(control_rewards, treatment_rewards, size, rng):
    """Return the fraction of Welch's t-tests that reject. The arguments have each user's reward per step."""
    arms = [rng.choice(rewards, (TEST_COUNT, size.users_per_arm)) for rewards in (control_rewards, treatment_rewards)]
    return np.mean(stats.ttest_ind(*arms, axis=1, equal_var=False).pvalue < size.level)


def run_world(name, arguments):
    world = WORLDS[name](seed=arguments.seed, items=ITEM_COUNT)
    log = select_training_events(world.log(arguments.users, steps=60))
    simulator = recsimu.fit(log, members=arguments.members, seed=arguments.seed)
    policies = {"greedy": Greedy(simulator.fitted), "popular": Popular(simulator.fitted)}
    rollouts = {key: run_rollout(simulator, policy, horizon=arguments.horizon) for key, policy in policies.items()}
    comparison = Comparison(simulator, rollouts)
    episodes = simulate_episodes(world, policies, arguments.population, arguments.horizon, insiders=["production"])
    rewards = {key: result.returns / result.lengths for key, result in episodes.items()}
    control = rewards["production"]
    rng = np.random.default_rng(arguments.seed)
    for policy in policies:
        true_gain = rewards[policy].mean() - control.mean()
        for source, size in plan_ab_test(comparison, policy).items():
            treatments = (rewards[policy] - true_gain + size.effect, rewards[policy], control)
            rates = [measure_rejection_rate(control, treatment, size, rng) for treatment in treatments]
            print_row(
                f"`{name}`, {policy}",
                f"{size.effect:+.3f} ({source})",
                f"{true_gain:+.3f}",
                f"{size.users_per_arm:,}",
                *(f"{rate:.2f}" for rate in (size.power, *rates)),
            )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("worlds", nargs="+", choices=[name for name in WORLDS if name != "leaving"])
    parser.add_argument("--users", type=int, default=1000, help="in the log")
    parser.add_argument("--members", type=int, default=2)
    parser.add_argument("--population", type=int, default=4000, help="real users for each policy")
    parser.add_argument("--horizon", type=int, default=10, help="steps for each user of a test")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_header(
        "World and policy",
        "Stated effect",
        "True gain",
        "Users per arm",
        "Stated power",
        "Real, at the stated effect",
        "Real, at the true gain",
        "A/A rejected",
    )
    for name in arguments.worlds:
        run_world(name, arguments)


if __name__ == "__main__":
    main()
