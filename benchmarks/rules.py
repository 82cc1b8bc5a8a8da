"""Compare the true reward of DQN trained under rules with that of DQN trained without them and filtered afterwards.

    python benchmarks/rules.py [--world shop] [--seeds 0 1 2]

The rules allow a random 70% of the catalog, forbid a repeat within 10 events, and cap each topic at 3 in 10 events.
One filter takes the first permitted item of the agent's top 20, as a business layer behind a ranker does. The other
is `with_rules`, which also masks the agent's retrieval.
"""

import numpy as np
from console import create_parser, print_header, print_row

import recsimu
import rllib_agents
from recsimu.policies.baselines import Popular
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.truth import true_values
from rllib_agents.pretraining import SamplingProgress

FILTERED_LIST_LENGTH = 20


class FilteredPolicy:
    """The first permitted item of `policy`'s list, or else the most popular permitted item."""

    def __init__(self, policy, rules):
        self.policy = policy
        self.fallback = Popular(policy.fitted).with_rules(rules)

    def recommend(self, histories, k=1):
        lists = self.policy.recommend(histories, k=FILTERED_LIST_LENGTH)
        fallbacks = self.fallback.recommend(histories)
        return [
            next(([item] for item in items if self.is_permitted(history, item)), fallback)
            for history, items, fallback in zip(histories, lists, fallbacks, strict=True)
        ]

    def is_permitted(self, history, item):
        rules = self.fallback.rules
        (cap,) = rules.caps
        topics = rules.categories[cap.column]
        return (
            item in rules.allowed
            and all(item != other for other, _ in history[-rules.repeat_after :])
            and sum(topics[other] == topics[item] for other, _ in history[1 - cap.window :]) < cap.limit
        )


def train_dqn(simulator, step_count, seed):
    rllib_agents.register_env(simulator, "rules")
    algorithm = rllib_agents.DQNConfig().environment("rules").debugging(seed=seed).build_algo()
    while step_count > 0:
        step_count -= SamplingProgress.from_result(algorithm.train()).step_count
    policy = algorithm.as_policy()
    algorithm.stop()
    return policy


def measure_world(world, arguments):
    simulator = recsimu.fit(world.log(arguments.users), seed=world.seed)
    rules = recsimu.Rules(
        allowed=np.random.default_rng(world.seed).permutation(simulator.item_ids)[: len(simulator.item_ids) * 7 // 10],
        repeat_after=10,
        caps=[recsimu.Cap("topic", 3, window=10)],
        categories={"topic": dict(zip(world.item_names, world.topics.tolist(), strict=True))},
    )
    unrestricted_policy = train_dqn(simulator, arguments.agent_steps, world.seed)
    policies = {
        "trained": train_dqn(simulator.with_rules(rules), arguments.agent_steps, world.seed),
        "filtered": FilteredPolicy(unrestricted_policy, rules),
        "masked": unrestricted_policy.with_rules(rules),
    }
    return true_values(world, policies, episodes=arguments.episodes, insiders=("production",))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--world", default="shop", choices=sorted(WORLDS.keys() - {"slates"}))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--users", type=int, default=2000)
    parser.add_argument("--agent-steps", type=int, default=100_000)
    parser.add_argument("--episodes", type=int, default=500)
    arguments = parser.parse_args()
    print_header("Seed", "Trained under rules", "Top 20 filtered", "`with_rules`", "Production, without rules")
    for seed in arguments.seeds:
        values = measure_world(WORLDS[arguments.world](seed=seed), arguments).values()
        print_row(seed, *(f"{100 * value.reward_per_step:.1f} ± {100 * value.standard_error:.1f}" for value in values))


if __name__ == "__main__":
    main()
