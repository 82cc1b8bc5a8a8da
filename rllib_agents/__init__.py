"""DQN and DDPG for recommendation as RLlib algorithms, and the simulator as an environment for any RLlib algorithm."""

from rllib_agents.candidate_actions import use_candidate_actions
from rllib_agents.ddpg import DDPG, DDPGConfig
from rllib_agents.dqn import DQN, DQNConfig
from rllib_agents.registration import register_env

__all__ = ["DDPG", "DQN", "DDPGConfig", "DQNConfig", "register_env", "use_candidate_actions"]
