"""Compare the speed of this checkout with that of another one, such as the last release.

    python benchmarks/against_release.py --baseline DIR [--parts batched single recommend evaluate]
    python benchmarks/against_release.py --baseline DIR --parts run --log FILE

Every measurement runs in a subprocess whose PYTHONPATH is one of the two checkouts, and uses only documented
interfaces. The checkouts alternate, and the median over the rounds is reported. A speedup above 1 means that this
checkout is faster.

    batched    the batched env, over whole episodes
    single     the single env
    recommend  one request for ten items, to `greedy` and to `dqn`
    evaluate   `recsimu.evaluate` of the same two policies
    run        a default `recsimu run` on --log. Unrecognized flags are passed to it

For the first four parts, each checkout fits its own simulator on the same synthetic log, and runs on one thread.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import workloads
from console import RECSIMU_COMMAND, create_parser, format_number, print_header, print_row
from timing import SINGLE_THREAD_ENVIRONMENT, measure_duration, measure_rate, time_call

import recsimu
from recsimu.worlds.catalog import WORLDS

CHECKOUT = Path(__file__).resolve().parents[1]
LIBRARY_PARTS = ("batched", "single", "recommend", "evaluate")
POLICY_PARTS = {"recommend", "evaluate"}
POLICY_KINDS = ("greedy", "dqn")
RESULT_FILE = "result.json"


def generate_log(arguments):
    return WORLDS["shop"](seed=0, items=arguments.items).log(arguments.logged_users)


def prepare_artifacts(arguments):
    """In a worker: save a simulator and, if a selected part needs them, the policies to the working directory."""
    from recsimu.policies.baselines import Greedy

    simulator = workloads.fit_briefly(generate_log(arguments))
    simulator.save("simulator")
    if POLICY_PARTS.isdisjoint(arguments.parts):
        return
    import rllib_agents
    from recsimu.runtime import ray_session

    Greedy(simulator.fitted).save("greedy")
    with ray_session():
        rllib_agents.register_env(simulator, name="recsimu")
        algorithm = rllib_agents.DQNConfig().environment("recsimu").debugging(seed=0).build_algo()
        algorithm.as_policy().save("dqn")
        algorithm.stop()


def measure_library_parts(arguments):
    """In a worker: yield the label, unit and value of each selected measurement."""
    simulator = recsimu.load_simulator("simulator")
    seconds = arguments.seconds
    if "batched" in arguments.parts:
        workload = workloads.create_batched_env_workload(simulator, arguments.env_users)
        yield f"batched env, {arguments.env_users:,} users", "steps/s", measure_rate(workload, seconds)
    if "single" in arguments.parts:
        workload = workloads.create_single_env_workload(workloads.create_single_env(simulator))
        yield "single env", "steps/s", measure_rate(workload, seconds)
    if "recommend" in arguments.parts:
        log = generate_log(arguments)
        for kind in POLICY_KINDS:
            workload = workloads.create_request_workload(recsimu.load_policy(kind), log)
            yield f"one `recommend`, {kind}", "ms", 1000 * measure_duration(workload, seconds)
    if "evaluate" in arguments.parts:
        for kind in POLICY_KINDS:
            workload = workloads.create_evaluation_workload(simulator, recsimu.load_policy(kind), arguments.episodes)
            yield f"`evaluate`, {kind}", "steps/s", measure_rate(workload, seconds)


def run_worker(arguments):
    expected_package = Path(os.environ["PYTHONPATH"], "recsimu")
    if not expected_package.samefile(Path(recsimu.__file__).parent):
        sys.exit(f"recsimu was imported from {recsimu.__file__}, not from {expected_package}.")
    if arguments.worker == "prepare":
        prepare_artifacts(arguments)
    else:
        Path(RESULT_FILE).write_text(json.dumps(list(measure_library_parts(arguments))))


def run_in_checkout(checkout, command, directory, environment=None):
    """Run `command` in `directory` with `checkout` on PYTHONPATH. Its output is printed only if it fails."""
    environment = os.environ | (environment or {}) | {"PYTHONPATH": str(checkout)}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode} in {checkout}:\n{process.stdout}{process.stderr}")


def iterate_alternately(checkouts, round_count):
    """Yield (name, checkout) pairs. The order reverses in every round, which cancels a linear drift in speed."""
    pairs = list(checkouts.items())
    for _ in range(round_count):
        yield from pairs
        pairs.reverse()


def compare_library_parts(checkouts, arguments, directory):
    """Return the samples of each measurement by (label, unit), then by checkout name."""
    command = [sys.executable, Path(__file__).resolve(), "--parts", *arguments.parts]
    for option in ("seconds", "items", "logged_users", "env_users", "episodes"):
        command += [f"--{option.replace('_', '-')}", str(getattr(arguments, option))]

    for name, checkout in checkouts.items():
        (directory / name).mkdir()
        run_in_checkout(checkout, [*command, "--worker", "prepare"], directory / name, SINGLE_THREAD_ENVIRONMENT)
    samples = defaultdict(lambda: defaultdict(list))
    for name, checkout in iterate_alternately(checkouts, arguments.rounds):
        run_in_checkout(checkout, [*command, "--worker", "measure"], directory / name, SINGLE_THREAD_ENVIRONMENT)
        for label, unit, value in json.loads((directory / name / RESULT_FILE).read_text()):
            samples[label, unit][name].append(value)
    return samples


def compare_runs(checkouts, arguments, run_flags, directory):
    """Return the durations of `recsimu run`, in the format of `compare_library_parts`."""
    durations = defaultdict(list)
    for index, (name, checkout) in enumerate(iterate_alternately(checkouts, arguments.run_rounds)):
        command = [*RECSIMU_COMMAND, "run", arguments.log.resolve(), "--out", f"run_{index}", *run_flags]
        _, seconds = time_call(run_in_checkout, checkout, command, directory)
        durations[name].append(seconds)
    return {("`recsimu run`", "s"): durations}


def print_comparison(samples):
    for (label, unit), values in samples.items():
        ratios = [current / baseline for current, baseline in zip(values["current"], values["baseline"], strict=True)]
        baseline = statistics.median(values["baseline"])
        current = statistics.median(values["current"])
        exponent = 1 if unit.endswith("/s") else -1
        round_speedups = [ratio**exponent for ratio in ratios]
        print_row(
            label,
            f"{format_number(baseline)} {unit}",
            f"{format_number(current)} {unit}",
            f"{(current / baseline) ** exponent:.2f}",
            f"{min(round_speedups):.2f} to {max(round_speedups):.2f}",
        )


def main():
    parser = create_parser(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="the root of the other checkout; required")
    parser.add_argument("--parts", nargs="+", choices=[*LIBRARY_PARTS, "run"], help="default: all; `run` needs --log")
    parser.add_argument("--log", type=Path, metavar="FILE", help="the log for the `run` part")
    parser.add_argument("--rounds", type=int, default=5, help="subprocesses per checkout for the first four parts")
    parser.add_argument("--run-rounds", type=int, default=1, help="runs per checkout for the `run` part")
    parser.add_argument("--seconds", type=float, default=1.5, help="minimum duration of each measurement")
    parser.add_argument("--items", type=int, default=1000, help="catalog size of the synthetic log")
    parser.add_argument("--logged-users", type=int, default=1000, help="users in the synthetic log")
    parser.add_argument("--env-users", type=int, default=workloads.BATCHED_USER_COUNT, help="users in the batched env")
    parser.add_argument("--episodes", type=int, default=workloads.EPISODE_COUNT, help="episodes per evaluation")
    parser.add_argument("--worker", choices=["prepare", "measure"], help=argparse.SUPPRESS)
    arguments, run_flags = parser.parse_known_args()
    if arguments.worker:
        run_worker(arguments)
        return

    if arguments.parts is None:
        arguments.parts = [*LIBRARY_PARTS, "run"] if arguments.log else LIBRARY_PARTS
    if arguments.baseline is None or not (arguments.baseline / "recsimu" / "__init__.py").is_file():
        parser.error(f"--baseline must be the root of a recsimu checkout, not {arguments.baseline}")
    if "run" in arguments.parts and not (arguments.log and arguments.log.exists()):
        parser.error(f"the `run` part needs --log to be an existing path, not {arguments.log}")
    if run_flags and "run" not in arguments.parts:
        parser.error(f"unrecognized arguments: {' '.join(run_flags)}")
    if min(arguments.rounds, arguments.run_rounds) < 1:
        parser.error(f"--rounds and --run-rounds must be at least 1, not {arguments.rounds} and {arguments.run_rounds}")

    checkouts = {"baseline": arguments.baseline.resolve(), "current": CHECKOUT}
    print_header("Path", "Baseline", "This checkout", "Speedup", "Range over rounds")
    with tempfile.TemporaryDirectory() as directory:
        if set(arguments.parts) & set(LIBRARY_PARTS):
            print_comparison(compare_library_parts(checkouts, arguments, Path(directory)))
        if "run" in arguments.parts:
            print_comparison(compare_runs(checkouts, arguments, run_flags, Path(directory)))


if __name__ == "__main__":
    main()
