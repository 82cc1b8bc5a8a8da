"""Stock RLlib DQN with recsimu's batched env, layer sizes, batch size, n-step returns and replay ratio."""

from ray.rllib.algorithms.dqn import DQNConfig

from recsimu.policies.networks import HIDDEN_DIMS


def build_stock_dqn_config(recsimu_config):
    return (
        DQNConfig()
        .environment(recsimu_config.env, env_config=recsimu_config.env_config, disable_env_checking=True)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=recsimu_config.num_envs_per_env_runner,
            # Longer fragments amortize the cost of RLlib's episode objects.
            rollout_fragment_length=16,
            gym_env_vectorize_mode="vector_entry_point",
        )
        .rl_module(
            model_config={
                "fcnet_hiddens": HIDDEN_DIMS[:1],
                "head_fcnet_hiddens": HIDDEN_DIMS[1:],
                "fcnet_activation": "relu",
            }
        )
        .training(
            gamma=recsimu_config.gamma,
            n_step=recsimu_config.n_step,
            dueling=False,
            train_batch_size_per_learner=recsimu_config.train_batch_size_per_learner,
            training_intensity=recsimu_config.replay_ratio,
            num_steps_sampled_before_learning_starts=0,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": recsimu_config.replay_capacity},
        )
    )
