"""Add RLlib's stock PPO as an agent, beside DQN and DDPG.

    cd examples
    recsimu run events.csv --out run --plugin ppo_agent
    recsimu recommend run/policies/ppo events.csv --out slates.csv --plugin ppo_agent

In Python, import this module before calling `recsimu.load_policy("run/policies/ppo")`.
"""

from recsimu.policies.agents import Agent
from recsimu.policies.registry import register_agent


class PPOAgent(Agent):
    """Serves the candidates with the highest logits. `Agent` retrieves and masks them, and saves the network."""

    kind = "ppo"


def create_config():
    # These imports are local, so that serving needs no Ray.
    from ray.rllib.algorithms.ppo import PPOConfig

    from rllib_agents import use_candidate_actions

    config = PPOConfig()
    config.env_runners(num_envs_per_env_runner=128)
    config.training(
        gamma=0.9,
        lambda_=0.8,
        lr=0.003,
        train_batch_size_per_learner=4096,
        minibatch_size=256,
        num_epochs=4,
        entropy_coeff=0.01,
        use_kl_loss=False,
    )
    return use_candidate_actions(config, PPOAgent)


register_agent("ppo", description="plans ahead (PPO)", policy_class=PPOAgent, config_factory=create_config)
