"""Stable-Baselines3's TD3 with the batched env, layer sizes, batch size and replay ratio of recsimu's DDPG."""

import gymnasium
import numpy as np
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv
from workloads import ENV_ID

from recsimu.policies.networks import HIDDEN_DIMS

FRAGMENT_LENGTH = 16


class VecEnvAdapter(VecEnv):
    """The batched env as a `VecEnv`. An autoreset step is stored as a transition, which does not affect the timing."""

    def __init__(self, envs):
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self):
        return self.envs.reset(seed=0)[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.envs.step(self.actions)
        infos = [{"TimeLimit.truncated": is_truncated} for is_truncated in truncated]
        return observations, rewards, terminated | truncated, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.envs, attr_name)] * self.num_envs

    def set_attr(self, attr_name, value, indices=None):
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name, *args, indices=None, **kwargs):
        return [getattr(self.envs, method_name)(*args, **kwargs)]

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self):
        self.envs.close()


def create_td3_workload(simulator, recsimu_config):
    user_count = recsimu_config.num_envs_per_env_runner
    batch_size = recsimu_config.train_batch_size_per_learner
    steps_per_iteration = FRAGMENT_LENGTH * user_count
    envs = gymnasium.make_vec(ENV_ID, user_count, simulator=simulator, action="embedding", **recsimu_config.env_config)
    action_shape = envs.single_action_space.shape
    model = TD3(
        "MlpPolicy",
        VecEnvAdapter(envs),
        buffer_size=recsimu_config.replay_capacity,
        learning_starts=0,
        batch_size=batch_size,
        gamma=recsimu_config.gamma,
        train_freq=FRAGMENT_LENGTH,
        gradient_steps=round(recsimu_config.replay_ratio * steps_per_iteration / batch_size),
        action_noise=NormalActionNoise(np.zeros(action_shape), np.full(action_shape, recsimu_config.action_noise)),
        policy_kwargs={"net_arch": list(HIDDEN_DIMS)},
        seed=0,
        device="cpu",
    )

    def run_iteration():
        model.learn(steps_per_iteration, reset_num_timesteps=False)
        return steps_per_iteration

    return run_iteration
