"""Measure the latency of one request: plain, with rules and propensities, and with varied k and `allowed`.

    python benchmarks/latency.py [--items 2000 50000] [--clock cpu]

The rules allow 80% of the catalog, forbid a repeat within 20 events, and cap each genre at 2 in a list and at 5 in 20
events. The exploration rate is 5%. A varied request also draws k from 1, 5, 10, 20 and 50, and `allowed` from: none,
two recurring sets of half the catalog, and new sets of 100 and of 1,000 items.
"""

import time
from functools import partial

import numpy as np
import pyarrow as pa
from console import create_parser, print_header, print_row

import recsimu
from recsimu.policies.registry import get_policy_class
from recsimu.worlds.catalog import WORLDS

USER_COUNT = 500
EXPLORATION_RATE = 0.05
LIST_LENGTHS = (1, 5, 10, 20, 50)
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def fit_simulator(item_count):
    """Return a briefly trained simulator, since latency does not depend on the weights, and its rules."""
    world = WORLDS["shop"](items=item_count)
    item_table = pa.table({"item_id": world.item_ids, "genre": world.topics})
    simulator = recsimu.fit(world.log(USER_COUNT), items=recsimu.read_items(item_table), members=2, passes=2)
    rules = recsimu.Rules(
        allowed=np.random.default_rng(0).permutation(simulator.item_ids)[: item_count * 4 // 5],
        repeat_after=20,
        caps=[recsimu.Cap("genre", 2), recsimu.Cap("genre", 5, window=20)],
        categories=recsimu.read_categories(item_table, "genre"),
    )
    return simulator, rules


def draw_varied_arguments(item_ids, count):
    rng = np.random.default_rng(1)

    def draw_ids(size):
        return [item_ids[index] for index in rng.choice(len(item_ids), size, replace=False)]

    recurring_sets = [None, draw_ids(len(item_ids) // 2), draw_ids(len(item_ids) // 2)]
    for _ in range(count):
        options = [*recurring_sets, draw_ids(100), draw_ids(1000)]
        yield {"k": int(rng.choice(LIST_LENGTHS)), "allowed": options[rng.integers(len(options))]}


def measure_policy(simulator, rules, kind, request_count, clock):
    """Return the milliseconds of each request, by case. The cases are interleaved."""
    users = np.arange(request_count) % USER_COUNT
    initial_states = simulator.initial_states
    histories = initial_states.decode_histories(
        simulator.fitted.vocabulary, users, initial_states.histories.lengths[users]
    )
    plain_policy = get_policy_class(kind)(simulator.fitted)
    serve = partial(plain_policy.with_rules(rules).recommend_with_scores, exploration_rate=EXPLORATION_RATE)
    durations = {}
    for history, varied in zip(histories, draw_varied_arguments(simulator.item_ids, request_count), strict=True):
        cases = {
            "plain 1": partial(plain_policy.recommend, k=1),
            "rules 1": partial(serve, k=1),
            "plain 10": partial(plain_policy.recommend, k=10),
            "rules 10": partial(serve, k=10),
            "varied": partial(serve, **varied),
        }
        for name, send_request in cases.items():
            start_time = clock()
            send_request([history])
            durations.setdefault(name, []).append(1000 * (clock() - start_time))
    return durations


def print_durations(item_count, kind, durations):
    medians = {name: np.median(values) for name, values in durations.items()}
    cells = []
    for k in (1, 10):
        plain, with_rules = medians[f"plain {k}"], medians[f"rules {k}"]
        cells += [f"{plain:.1f}", f"{with_rules:.1f} ({with_rules / plain:.2f}×)"]
    tail = np.percentile(durations["varied"], 99)
    cells += [f"{medians['varied']:.1f}", f"{tail:.1f} ({tail / medians['varied']:.1f}×)"]
    print_row(f"{item_count:,}", kind, *cells)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[2000, 50_000])
    parser.add_argument("--policies", nargs="+", default=["greedy", "dqn"])
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    arguments = parser.parse_args()
    columns = ["k=1, ms", "with rules", "k=10", "with rules", "varied: median", "99th percentile"]
    print_header("Items", "Policy", *columns)
    for item_count in arguments.items:
        simulator, rules = fit_simulator(item_count)
        for kind in arguments.policies:
            durations = measure_policy(simulator, rules, kind, arguments.requests, CLOCKS[arguments.clock])
            print_durations(item_count, kind, durations)


if __name__ == "__main__":
    main()
