"""Measure the speedup from a second worker and the bytes that it costs, and project both to larger clusters.

    python benchmarks/scaling.py            # pretraining
    python benchmarks/scaling.py --search   # the search

Run it on an idle machine with two or more cores. It prints the tables of docs/cluster.md.
"""

import os

from timing import SINGLE_THREAD_ENVIRONMENT

os.environ.update(SINGLE_THREAD_ENVIRONMENT)

import logging
import pickle
import statistics
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import psutil
import ray
from console import create_parser, format_number, print_header, print_row

import recsimu
import rllib_agents
import tune
from recsimu.hyperparameters import apply_hyperparameters
from recsimu.runtime import ray_session
from recsimu.settings import Settings
from recsimu.worlds.catalog import WORLDS
from rllib_agents.worker import count_round_fragments
from tune.promotion import choose_fold_counts
from tune.sampling import get_min_sample_size
from tune.trainable import SimulatorTrainable
from tune.trial_data import prepare_trial_data
from tune.trial_trainer import TrialTrainer

TRIAL_SETTINGS = Settings(members=1, device="cpu")
WARM_UP_ROUND_COUNT = 3
PROJECTED_NODE_COUNTS = (16, 256)
CPUS_PER_NODE = 8
LINK_BYTES_PER_SECOND = 10e9 / 8


@dataclass(frozen=True)
class Counters:
    wall_seconds: float
    driver_cpu_seconds: float
    loopback_bytes: int
    """The bytes sent between Ray's processes."""

    def __sub__(self, other):
        return Counters(
            wall_seconds=self.wall_seconds - other.wall_seconds,
            driver_cpu_seconds=self.driver_cpu_seconds - other.driver_cpu_seconds,
            loopback_bytes=self.loopback_bytes - other.loopback_bytes,
        )


def read_counters():
    return Counters(time.perf_counter(), time.process_time(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


@contextmanager
def start_local_ray(cpu_count):
    with patch.object(ray, "init", partial(ray.init, num_cpus=cpu_count)), ray_session():
        yield


def time_trial_in_process(data, trial, names, fold_count):
    """Return the seconds that the first rung of `trial`, a row of the trial table, takes without Tune."""
    settings = apply_hyperparameters(TRIAL_SETTINGS, {name: trial[name] for name in [*names, "seed"]})
    start_time = time.perf_counter()
    trainer = TrialTrainer(data, settings, fold_count)
    for _ in range(trial["rounds"]):
        trainer.train_round()
    return time.perf_counter() - start_time


def measure_search(log, worker_count, trial_count):
    """Trials differ in N and in length, so the work of a trial is defined as its duration without Tune."""
    trials = []
    trial_end_counters = []
    cpu_seconds_by_pid = {}

    def record_trial(trial):
        trials.append(trial)
        trial_end_counters.append(read_counters())
        for process in psutil.Process().children(recursive=True):
            if process.is_running() and process.name().startswith(f"ray::{SimulatorTrainable.__name__}"):
                cpu_times = process.cpu_times()
                cpu_seconds_by_pid[process.pid] = cpu_times.user + cpu_times.system

    with start_local_ray(worker_count):
        start_counters = read_counters()
        result = tune.search(log, trials=trial_count, settings=TRIAL_SETTINGS, refit=False, on_trial=record_trial)
    wall_seconds = (trial_end_counters[-1] - start_counters).wall_seconds
    data = prepare_trial_data(log, None, TRIAL_SETTINGS, result.events, is_multi_fidelity=True)
    names = [field.name for field in result.trials.schema if field.metadata]
    fold_count, *_ = choose_fold_counts(result.events, get_min_sample_size(log))
    training_seconds = [time_trial_in_process(data, trial, names, fold_count) for trial in trials]
    # The interval from the end of the first trial to the end of the last one excludes the workers' start-up.
    steady_state = trial_end_counters[-1] - trial_end_counters[0]
    steady_training_seconds = training_seconds[1:]
    return {
        "training seconds per CPU second of the workers": sum(training_seconds) / sum(cpu_seconds_by_pid.values()),
        "training seconds per wall second": sum(training_seconds) / wall_seconds,
        "a trial's seconds under Tune, over those outside it": (
            steady_state.wall_seconds * worker_count / sum(steady_training_seconds)
        ),
        "seconds per trial": statistics.mean(training_seconds),
        "driver's CPU ms per trial": 1000 * steady_state.driver_cpu_seconds / len(steady_training_seconds),
        "kB sent per trial": steady_state.loopback_bytes / 1000 / len(steady_training_seconds),
        "MB sent once to each node": len(pickle.dumps(data)) / 1e6,
    }


@dataclass(frozen=True)
class TrainingSample:
    """One interval of training."""

    counters: Counters
    step_count: int
    remote_round_count: int
    coordination_seconds: float
    """The driver's CPU time, in all its threads, outside its own rounds."""

    @property
    def steps_per_second(self):
        return self.step_count / self.counters.wall_seconds


def build_dqn(worker_count):
    """Return the algorithm when all its workers have started and warmed up."""
    config = rllib_agents.DQNConfig().environment("recsimu").env_runners(num_env_runners=worker_count - 1)
    algorithm = config.debugging(seed=0, log_level="ERROR", log_sys_usage=False).build_algo()
    algorithm.env_runner_group.foreach_env_runner(lambda _: None)
    while algorithm.merged_round_counts.min() < WARM_UP_ROUND_COUNT:
        algorithm.train()
    return algorithm


def sample_training(algorithm, seconds):
    round_seconds = []
    run_round = algorithm.worker.run_round

    def run_timed_round(request):
        start_time = time.thread_time()
        report = run_round(request)
        round_seconds.append(time.thread_time() - start_time)
        return report

    # This merges the rounds that ended before the interval, and fills the queue of requests.
    algorithm.train()
    initial_round_count = algorithm.merged_round_counts[1:].sum()
    initial_counters = read_counters()
    step_count = 0
    with patch.object(algorithm.worker, "run_round", run_timed_round):
        while (elapsed := read_counters() - initial_counters).wall_seconds < seconds:
            step_count += algorithm.train()["env_runners"]["num_env_steps_sampled"]
    # An actor runs its calls in order, so this waits until the remote worker is idle.
    algorithm.env_runner_group.foreach_env_runner(lambda _: None)
    return TrainingSample(
        counters=elapsed,
        step_count=step_count,
        remote_round_count=int(algorithm.merged_round_counts[1:].sum() - initial_round_count),
        coordination_seconds=elapsed.driver_cpu_seconds - sum(round_seconds),
    )


def measure_pretraining(simulator, seconds, repeat_count):
    """Alternate between one worker and two, and print the medians."""
    with start_local_ray(2):
        rllib_agents.register_env(simulator)
        algorithms = [build_dqn(worker_count) for worker_count in (1, 2)]
        pairs = [[sample_training(algorithm, seconds) for algorithm in algorithms] for _ in range(repeat_count)]
        fragment_steps = algorithms[0].config.num_envs_per_env_runner * algorithms[0].config.rollout_fragment_length
        weight_bytes = algorithms[0].worker.learner.get_weight_vector().nbytes
        for algorithm in algorithms:
            algorithm.stop()

    single_rate = statistics.median(one.steps_per_second for one, _ in pairs)
    speedup = statistics.median(two.steps_per_second / one.steps_per_second for one, two in pairs)
    # On one machine, a request passes through shared memory. Between nodes it would be sent, so it is added.
    report_bytes = weight_bytes + statistics.median(
        two.counters.loopback_bytes / two.remote_round_count for _, two in pairs
    )
    report_seconds = statistics.median(
        (two.coordination_seconds - one.coordination_seconds * get_driver_step_ratio(one, two, fragment_steps))
        / two.remote_round_count
        for one, two in pairs
    )
    print_header("DQN", "Measured")
    print_row("Steps per wall second, one worker", format_number(single_rate))
    print_row("Steps per wall second, two workers over one", format_number(speedup))
    print_row("Bytes per env step of a remote worker", format_number(report_bytes / fragment_steps))
    print_row("kB per round of a remote worker", format_number(report_bytes / 1000))
    print_row("The driver's CPU ms per round of a remote worker", format_number(1000 * report_seconds))
    print_projection(fragment_steps / (single_rate * speedup / 2), fragment_steps, report_bytes, report_seconds)


def get_driver_step_ratio(one_worker, two_workers, fragment_steps):
    """Return the driver's own steps with two workers, over those with one."""
    return (two_workers.step_count - two_workers.remote_round_count * fragment_steps) / one_worker.step_count


def print_projection(fragment_seconds, fragment_steps, report_bytes, report_seconds):
    """An iteration of the driver is its own round, then one merge and one transfer for each remote worker.

    A remote worker has a second request queued, so the model is pessimistic in letting it run one round per iteration.
    """
    print_header("Nodes", "Workers", "Fragments per round", "DQN steps per second", "Efficiency", "Driver's MB/s")
    for node_count in PROJECTED_NODE_COUNTS:
        worker_count = node_count * CPUS_PER_NODE
        fragment_count = count_round_fragments(worker_count)
        round_seconds = fragment_count * fragment_seconds
        seconds_per_report = max(report_seconds, 0) + report_bytes / LINK_BYTES_PER_SECOND
        iteration_seconds = round_seconds + (worker_count - 1) * seconds_per_report
        print_row(
            node_count,
            format_number(worker_count),
            fragment_count,
            format_number(worker_count * fragment_count * fragment_steps / iteration_seconds),
            f"{round_seconds / iteration_seconds:.0%}",
            format_number((worker_count - 1) * report_bytes / iteration_seconds / 1e6),
        )


def print_search_comparison(log, trial_count):
    one_worker = measure_search(log, 1, trial_count)
    two_workers = measure_search(log, 2, trial_count)
    print_header("Search", "1 worker", "2 workers", "Ratio")
    for name, value in one_worker.items():
        print_row(name, format_number(value), format_number(two_workers[name]), f"{two_workers[name] / value:.2f}")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--search", action="store_true", help="measure the search instead of pretraining")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=6.0, help="duration of each DQN measurement")
    parser.add_argument("--repeats", type=int, default=3, help="DQN measurements for each number of workers")
    parser.add_argument("--users", type=int, default=3000, help="users in the log, with 100 events each")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    log = WORLDS["shop"](seed=0).log(arguments.users)
    if arguments.search:
        print_search_comparison(log, arguments.trials)
    else:
        measure_pretraining(recsimu.fit(log, passes=0.2, device="cpu"), arguments.seconds, arguments.repeats)


if __name__ == "__main__":
    main()
