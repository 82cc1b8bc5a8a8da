"""Train DQN on watch time and on clicks in the world `video`, and compare the simulator's values with the true ones.

    python benchmarks/watch_time.py

Both agents train in one simulator, which is fitted to the world's log.
"""

from console import create_parser, print_header, print_row

import recsimu
import rllib_agents
from recsimu.policies.baselines import Greedy
from recsimu.runtime import ray_session
from recsimu.worlds.truth import true_values
from recsimu.worlds.video import VideoWorld

REWARDS = {"watch time": {"watch_seconds": 1}, "clicks": {"click": 1}}
HORIZON = 50


def train_agent(simulator, step_count, seed):
    rllib_agents.register_env(simulator)
    config = rllib_agents.DQNConfig().environment("recsimu").env_runners(num_env_runners=0).debugging(seed=seed)
    algorithm = config.build_algo()
    try:
        while algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"] < step_count:
            pass
        return algorithm.as_policy()
    finally:
        algorithm.stop()


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, default=2000, help="Each has 100 logged events.")
    parser.add_argument("--agent-steps", type=int, default=100_000)
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    world = VideoWorld(seed=arguments.seed)
    simulator = recsimu.fit(world.log(arguments.users), seed=arguments.seed)
    policies = {}
    with ray_session():
        for name, weights in REWARDS.items():
            policies[f"DQN on {name}"] = train_agent(
                simulator.with_reward(weights), arguments.agent_steps, arguments.seed
            )
            policies[f"greedy on {name}"] = Greedy(simulator.fitted.with_reward(weights))

    estimates = recsimu.evaluate(simulator, policies, arguments.episodes, HORIZON, arguments.seed).to_pylist()
    truths = true_values(world, policies, arguments.episodes, HORIZON, arguments.seed, insiders=["production"])
    print_header("Per step: true (simulated)", "Seconds watched", "Clicks", "Hates")
    for name, truth in truths.items():
        true_means = truth.outcomes_per_step | {"reward": truth.reward_per_step}
        cells = []
        for column, format_spec in (("watch_seconds", ".2f"), ("reward", ".3f"), ("is_hate", ".4f")):
            simulated = [f"({row[f'{column}_per_step']:{format_spec}})" for row in estimates if row["policy"] == name]
            cells.append(" ".join([f"{true_means[column]:{format_spec}}", *simulated]))
        print_row(name, *cells)


if __name__ == "__main__":
    main()
