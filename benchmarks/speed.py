"""Measure recsimu's speed on one thread, each path against a baseline that is timed in the same process."""

import os

from timing import SINGLE_THREAD_ENVIRONMENT

os.environ.update(SINGLE_THREAD_ENVIRONMENT)

import logging
import math
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.csv
import workloads
from baseline_gru import ReferenceEnv, ReferenceGAN
from console import RECSIMU_COMMAND, create_parser, format_number, print_header, print_row
from scoring import compute_auc, get_positive_mask, get_test_mask
from sklearn.metrics import roc_auc_score
from timing import measure_duration, measure_interleaved_rates, measure_rate, time_call
from training_workload import create_training_workload

import recsimu
from recsimu.data.splits import select_training_events
from recsimu.policies.export import export
from recsimu.policies.registry import get_policy_class, get_policy_names
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.paper_shape import paper_shaped
from recsimu.worlds.table import table_of

LOG_GENERATORS = {
    "small": lambda: WORLDS["shop"](seed=0, items=1000).log(1000),
    "medium": lambda: WORLDS["shop"](seed=0, items=7000).log(3000),
    "large": lambda: paper_shaped(0.1)[1],
    "full": lambda: paper_shaped()[1],
}
SCORED_EVENT_COUNT = 10_000
REFERENCE_PHASES = ["generator", *["discriminator"] * 2, *["adversarial"] * 7]
"""The reference GAN's schedule, which matches recsimu's. Its AUC is evaluated after each entry."""
AUC_TOLERANCE = 0.002
"""The reference's time is that of its first evaluation within this of its best, so late noise does not inflate it."""
LATENCY_USER_COUNT = 1000
TRAINING_NOTES = """
An example is one logged event in a step of the adversarial phase, including the construction of its batch. The
generator runs in every step of the plain GRU and of --paper, and in `game_share` (0.3) of the default's steps.
An example counts once for the whole ensemble, whereas `fit --json` counts it once for each member.
The time to an AUC is that of one whole `fit`, including the item embeddings: the shortest fit that reaches the AUC,
in a series that doubles the number of passes.
"""


@dataclass(frozen=True)
class Comparison:
    """One row of the table."""

    path: str
    value: float
    baseline: str
    baseline_value: float
    unit: str
    target_speedup: float | None

    @property
    def speedup(self):
        is_rate = self.unit.endswith("/s")
        return self.value / self.baseline_value if is_rate else self.baseline_value / self.value

    def format_cells(self):
        target = ""
        if self.target_speedup is not None:
            target = f"{self.target_speedup:g}: {'met' if self.speedup >= self.target_speedup else 'MISSED'}"
        return (
            self.path,
            f"{format_number(self.value)} {self.unit}",
            self.baseline,
            f"{format_number(self.baseline_value)} {self.unit}",
            f"{self.speedup:.1f}",
            target,
        )


@dataclass(frozen=True)
class BenchmarkContext:
    log: recsimu.Log
    seconds: float
    """The duration of each measurement."""
    auc_seconds: float
    """The reference GAN's training time in `measure_time_to_auc`."""

    @cached_property
    def simulator(self):
        return workloads.fit_briefly(self.log)

    @cached_property
    def test_mask(self):
        return get_test_mask(self.log)

    def create_reference_gan(self):
        return ReferenceGAN(self.log, training_mask=~self.test_mask)

    def create_policies(self):
        """Return a policy of each kind. The agents are untrained, which does not affect their speed."""
        return {kind: get_policy_class(kind)(self.simulator.fitted) for kind in get_policy_names()}


class ConstantTimePolicy:
    """A custom policy with negligible cost, so that only the conversion of histories for it is timed."""

    def __init__(self, item_ids):
        self.item_ids = item_ids

    def recommend(self, histories, k=1):
        return [[self.item_ids[len(history) % len(self.item_ids)]] for history in histories]


def create_sardine_workload():
    """SARDINE is a hand-written simulator with 1,000 items."""
    env = gymnasium.make("sardine:sardine/SingleItem-BoredInf-v0", disable_env_checker=True)
    return workloads.create_single_env_workload(env)


def measure_batched_env(context):
    rate, baseline_rate = measure_interleaved_rates(
        [workloads.create_batched_env_workload(context.simulator), create_sardine_workload()], context.seconds
    )
    path = f"batched env, {workloads.BATCHED_USER_COUNT} users"
    yield Comparison(path, rate, "SARDINE", baseline_rate, unit="steps/s", target_speedup=100)


def measure_single_env(context):
    envs = [workloads.create_single_env(context.simulator), ReferenceEnv(context.create_reference_gan())]
    rate, baseline_rate = measure_interleaved_rates(
        [workloads.create_single_env_workload(env) for env in envs], context.seconds
    )
    yield Comparison("single env", rate, "plain GRU", baseline_rate, unit="steps/s", target_speedup=3)


def measure_training(context):
    reference = context.create_reference_gan()
    for path, overrides, target_speedup in [
        ("adversarial training, 1 member", {"members": 1}, 50),
        ("the same with game_share = 1", {"members": 1, "game_share": 1.0}, None),
        (f"adversarial training, {recsimu.Settings().members} members", {}, None),
        ("--paper training", {"paper": True}, 2),
    ]:
        rate, baseline_rate = measure_interleaved_rates(
            [create_training_workload(context.log, **overrides), reference.step], context.seconds
        )
        yield Comparison(path, rate, "plain GRU", baseline_rate, unit="examples/s", target_speedup=target_speedup)


def measure_time_to_auc(context):
    log = context.log
    scored_fraction = SCORED_EVENT_COUNT / context.test_mask.sum()
    scored_mask = context.test_mask & (np.random.default_rng(0).random(log.events) < scored_fraction)
    target_auc, baseline_seconds = measure_reference_best_auc(context, scored_mask)

    def fit_simulator(members, example_count):
        passes = example_count / log.events
        return recsimu.fit(select_training_events(log), members=members, passes=passes, device="cpu")

    for members, target_speedup in [(1, 20), (recsimu.Settings().members, None)]:
        for doubling_count in count():
            simulator, seconds = time_call(fit_simulator, members, example_count=10_000 * 2**doubling_count)
            auc = compute_auc(simulator, log, scored_mask)
            if auc >= target_auc or seconds > context.auc_seconds / 2:
                break
        yield Comparison(
            path=f"time to AUC {target_auc:.3f}, {members} member(s): {auc:.3f}",
            value=seconds if auc >= target_auc else math.inf,
            baseline=f"plain GRU's best in {context.auc_seconds:g} s",
            baseline_value=baseline_seconds,
            unit="s",
            target_speedup=target_speedup,
        )


def measure_reference_best_auc(context, scored_mask):
    """Return the reference GAN's best AUC and the seconds to reach it, including its SVD and excluding evaluation."""
    labels = get_positive_mask(context.log)[scored_mask]
    event_chunks = np.array_split(np.flatnonzero(scored_mask), len(labels) // 500 + 1)
    reference, elapsed_seconds = time_call(context.create_reference_gan)
    evaluations = []
    for phase in REFERENCE_PHASES:
        start_time = time.perf_counter()
        while time.perf_counter() - start_time < context.auc_seconds / len(REFERENCE_PHASES):
            reference.step(phase)
        elapsed_seconds += time.perf_counter() - start_time
        probabilities = []
        for events in event_chunks:
            state, action, _ = reference.build_examples(events)
            probabilities.append(reference.predict_proba(state, action))
        evaluations.append((roc_auc_score(labels, np.concatenate(probabilities)), elapsed_seconds))
    best_auc = max(auc for auc, _ in evaluations)
    return best_auc, next(seconds for auc, seconds in evaluations if auc >= best_auc - AUC_TOLERANCE)


def measure_dqn(context):
    from baseline_rllib import build_stock_dqn_config

    import rllib_agents

    rllib_agents.register_env(context.simulator)
    config = rllib_agents.DQNConfig().environment("recsimu")
    with workloads.open_rllib_workload(config) as workload:
        rate = measure_rate(workload, context.seconds)
    # The two are not interleaved, because one iteration of stock DQN takes minutes on a large catalog.
    with workloads.open_rllib_workload(build_stock_dqn_config(config)) as workload:
        baseline_rate = measure_rate(workload, context.seconds)
    yield Comparison("DQN pretraining", rate, "stock RLlib DQN", baseline_rate, unit="steps/s", target_speedup=10)


def measure_ddpg(context):
    from baseline_td3 import create_td3_workload

    import rllib_agents

    rllib_agents.register_env(context.simulator)
    config = rllib_agents.DDPGConfig().environment("recsimu")
    with workloads.open_rllib_workload(config) as workload:
        rate, baseline_rate = measure_interleaved_rates(
            [workload, create_td3_workload(context.simulator, config)], context.seconds
        )
    yield Comparison("DDPG pretraining", rate, "SB3 TD3", baseline_rate, unit="steps/s", target_speedup=5)


def measure_evaluate(context):
    sardine_workload = create_sardine_workload()
    for kind, policy in context.create_policies().items():
        rate, baseline_rate = measure_interleaved_rates(
            [workloads.create_evaluation_workload(context.simulator, policy), sardine_workload], context.seconds / 2
        )
        yield Comparison(f"evaluate {kind}", rate, "SARDINE", baseline_rate, unit="steps/s", target_speedup=10)


def measure_recommend(context):
    budget_milliseconds = 2.0 if len(context.simulator.item_ids) <= 10_000 else 10.0
    for kind, policy in context.create_policies().items():
        seconds = measure_duration(workloads.create_request_workload(policy, context.log), context.seconds / 4)
        yield Comparison(
            path=f"one recommend, {kind}, k=10",
            value=1000 * seconds,
            baseline="latency budget",
            baseline_value=budget_milliseconds,
            unit="ms",
            target_speedup=1,
        )


def measure_startup(context):
    def time_command(*command):
        return measure_duration(partial(subprocess.run, command, check=True, capture_output=True))

    baseline_seconds = time_command(sys.executable, "-c", "import torch")
    with tempfile.TemporaryDirectory() as directory:
        log_file = Path(directory, "events.csv")
        pyarrow.csv.write_csv(table_of(WORLDS["shop"](seed=0).log(100)), log_file)
        for path, command_arguments in [
            ("recsimu --help", ["--help"]),
            ("recsimu inspect, 10,000 events", ["inspect", log_file]),
        ]:
            seconds = time_command(*RECSIMU_COMMAND, *command_arguments)
            yield Comparison(path, seconds, "import torch", baseline_seconds, unit="s", target_speedup=1)


def measure_latencies(context):
    """Yield the label and the seconds of each operation that has no baseline."""
    simulator = context.simulator
    log = context.log.select_users(np.arange(min(context.log.users, LATENCY_USER_COUNT)))
    histories = workloads.extract_histories(log, log.users)
    policy = context.create_policies()["dqn"]
    custom_policy = ConstantTimePolicy(simulator.item_ids[:500])
    with tempfile.TemporaryDirectory() as directory:
        operations = {
            f"predict {log.events:,} events": partial(simulator.predict, log),
            f"sample {LATENCY_USER_COUNT * workloads.HORIZON:,} events": partial(
                recsimu.sample, simulator, users=LATENCY_USER_COUNT, steps=workloads.HORIZON
            ),
            f"recommend ten items each to {log.users:,} users": partial(policy.recommend, histories, k=10),
            f"evaluate a custom policy, {workloads.EPISODE_COUNT} episodes": workloads.create_evaluation_workload(
                simulator, custom_policy
            ),
            "export": partial(export, policy, Path(directory, "served")),
            "save a simulator": partial(simulator.save, Path(directory, "simulator")),
            "load a simulator": partial(recsimu.load_simulator, Path(directory, "simulator")),
        }
        for label, operation in operations.items():
            yield label, measure_duration(operation)


def measure_env_variants(seconds):
    """Yield the label and the seconds per million steps of the batched env, with slates and with sessions."""
    for description, world_name in [("with slates of four", "slates"), ("with leaving", "leaving")]:
        simulator = recsimu.fit(WORLDS[world_name](seed=0).log(LATENCY_USER_COUNT), passes=1.0, device="cpu")
        rate = measure_rate(workloads.create_batched_env_workload(simulator), seconds)
        yield f"a million steps of the batched env, {description}", 1e6 / rate


COMPARISONS = {
    "batched": measure_batched_env,
    "single": measure_single_env,
    "training": measure_training,
    "auc": measure_time_to_auc,
    "dqn": measure_dqn,
    "ddpg": measure_ddpg,
    "evaluate": measure_evaluate,
    "recommend": measure_recommend,
    "startup": measure_startup,
}
ROW_NAMES = [*COMPARISONS, "waits"]


def print_tables(context, row_names, is_first_log):
    """Measurements that are independent of the log are made only with the first one."""
    print_header("Path", "recsimu", "Baseline", "Baseline's figure", "Speedup", "Target")
    for name in row_names:
        if name in COMPARISONS and (is_first_log or name != "startup"):
            for comparison in COMPARISONS[name](context):
                print_row(*comparison.format_cells())
    if "waits" in row_names:
        print_header("Path", "Seconds")
        for label, seconds in measure_latencies(context):
            print_row(label, f"{seconds:.2f}")
        if is_first_log:
            for label, seconds in measure_env_variants(context.seconds):
                print_row(label, f"{seconds:.2f}")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROW_NAMES, default=ROW_NAMES)
    parser.add_argument("--inputs", nargs="+", choices=LOG_GENERATORS, default=["small", "large"], help="built-in logs")
    parser.add_argument("--log", help="a log file to use instead of the built-in logs")
    parser.add_argument("--seconds", type=float, default=2.0, help="duration of each measurement")
    parser.add_argument("--auc-seconds", type=float, default=150.0, help="the plain GRU's training time in row `auc`")
    arguments = parser.parse_args()
    pa.set_cpu_count(1)
    # RLlib's warnings would be interleaved with the table rows.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    if arguments.log:
        loaders = {arguments.log: partial(recsimu.read_log, arguments.log)}
    else:
        loaders = {name: LOG_GENERATORS[name] for name in arguments.inputs}
    for index, (name, load_log) in enumerate(loaders.items()):
        try:
            log = load_log()
        except recsimu.InputError as error:
            parser.error(str(error))
        print(f"\n{name}: {log.events:,} events, {log.users:,} users, {len(log.item_ids):,} items")
        context = BenchmarkContext(log, seconds=arguments.seconds, auc_seconds=arguments.auc_seconds)
        print_tables(context, arguments.rows, is_first_log=index == 0)
    if {"training", "auc"} & set(arguments.rows):
        print(TRAINING_NOTES)


if __name__ == "__main__":
    main()
