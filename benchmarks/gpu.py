"""Compare a CUDA GPU with the same machine's CPU: the speed of fitting, stepping and training DQN.

python benchmarks/gpu.py --users 3000 30000
"""

import os
import tempfile

import numpy as np
import torch
from console import create_parser, print_header, print_row
from scoring import compute_auc, get_test_mask
from timing import measure_rate, time_call
from workloads import create_batched_env_workload

import recsimu
import rllib_agents
from recsimu.data.splits import select_training_events
from recsimu.runtime import ray_session
from recsimu.worlds.catalog import WORLDS

DEVICES = ("cpu", "cuda")
MODEL_SETTINGS = {"default": {}, "--paper": {"paper": True}}
ENV_USER_COUNTS = (4096, 65_536)
AGENT_BATCH_SIZES = ((256, 512), (8192, 16_384))
"""Users per step, and transitions per gradient step. The first pair is the default."""


def compare_fits(log):
    training_log = select_training_events(log)
    for name, settings in MODEL_SETTINGS.items():
        results = [time_call(recsimu.fit, training_log, device=device, **settings) for device in DEVICES]
        print_row(f"{name} fit on {log.events:,} events, s", *(f"{seconds:.1f}" for _, seconds in results))
        print_row("its AUC", *(f"{compute_auc(simulator, log, get_test_mask(log)):.4f}" for simulator, _ in results))


def compare_inference(log):
    with tempfile.TemporaryDirectory() as directory:
        recsimu.fit(select_training_events(log), device="cuda").save(directory)
        for user_count in ENV_USER_COUNTS:
            rates = [
                measure_rate(create_batched_env_workload(directory, user_count, device), seconds=1)
                for device in DEVICES
            ]
            print_row(f"env of {user_count:,} users, steps/s", *(f"{rate:,.0f}" for rate in rates))
        cpu_probabilities, cuda_probabilities = (
            recsimu.load_simulator(directory, device).predict_proba(log) for device in DEVICES
        )
    max_difference = np.abs(cpu_probabilities - cuda_probabilities).max()
    print(f"\nOne simulator's predictions differ between the devices by at most {max_difference:.1e}.")


def measure_dqn_rate(device, user_count, batch_size):
    config = rllib_agents.DQNConfig().environment("recsimu").env_runners(num_envs_per_env_runner=user_count)
    config.training(train_batch_size_per_learner=batch_size).learners(num_gpus_per_learner=int(device == "cuda"))
    algorithm = config.build_algo()
    try:
        return measure_rate(lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"], seconds=2)
    finally:
        algorithm.stop()


def compare_agents(log):
    with ray_session():
        rllib_agents.register_env(recsimu.fit(log, device="cuda"))
        for user_count, batch_size in AGENT_BATCH_SIZES:
            rates = [measure_dqn_rate(device, user_count, batch_size) for device in DEVICES]
            print_row(f"DQN on {user_count:,} users, steps/s", *(f"{rate:,.0f}" for rate in rates))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[3000], help="users in the log, with 100 events each")
    parser.add_argument("--threads", type=int, default=4, help="CPU threads")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch.cuda.is_available() is False")
    # recsimu lowers torch's thread count to OMP_NUM_THREADS, or to 1 if that is unset.
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    world = WORLDS["shop"](seed=0)
    recsimu.fit(world.log(100), device="cuda")  # Excludes CUDA initialization from the measurements.
    print(f"{torch.cuda.get_device_name()}, {arguments.threads} threads")
    print_header("", "CPU", "CUDA")
    for user_count in arguments.users:
        compare_fits(world.log(user_count))
    log = world.log(1000)
    compare_agents(log)
    compare_inference(log)


if __name__ == "__main__":
    main()
