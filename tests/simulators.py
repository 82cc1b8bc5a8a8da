"""Small cached logs and simulators of every kind, and the policies, histories and run directories built from them."""

from functools import cache

import numpy as np
import pyarrow.csv
import torch

import recsimu
from recsimu.policies.registry import get_policy_class, get_policy_names
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.table import table_of

ITEM_COUNT = 100
UNKNOWN_ITEM = "never seen"


@cache
def get_log(shape):
    """`shape` is "repeats", "no repeats", "leaving", "slates" or "paper"."""
    world = WORLDS[shape if shape in WORLDS else "shop"](seed=0, items=ITEM_COUNT)
    log = world.log(150, steps=15 if shape == "slates" else 50)
    if shape == "no repeats":
        _, first_occurrences = np.unique(log.get_event_users() * ITEM_COUNT + log.item, return_index=True)
        return recsimu.read_log(table_of(log).take(np.sort(first_occurrences)))
    return log


@cache
def get_simulator(shape):
    """Return a simulator fitted on `get_log(shape)`."""
    if shape == "paper":
        return recsimu.fit(get_log(shape), paper=True, n=5, passes=0.3)
    return recsimu.fit(get_log(shape), members=2, passes=2)


def create_policy(kind, simulator):
    """Return a built-in policy. An agent has seeded random weights, so that it differs from `greedy`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        policy = get_policy_class(kind)(simulator.fitted)
        if hasattr(policy, "network"):
            for module in policy.network.modules():
                if isinstance(module, torch.nn.Linear):
                    module.reset_parameters()
    return policy


def build_histories(simulator):
    """Return random histories of several lengths, then an empty one and two with an unknown item."""
    rng = np.random.default_rng(0)
    item_ids = simulator.item_ids
    labels = simulator.fitted.vocabulary.classes.names
    histories = [
        [(item_ids[rng.integers(40)], labels[rng.integers(len(labels))]) for _ in range(length)]
        for length in (1, 7, 30, 64, 200)
    ]
    return [*histories, [], [(UNKNOWN_ITEM, labels[-1])], [*histories[1], (UNKNOWN_ITEM, labels[0])]]


def write_run(directory, log, simulator):
    """Write the events.csv and run/ that the docs and the examples read. Return the run directory."""
    run_directory = directory / "run"
    pyarrow.csv.write_csv(table_of(log), directory / "events.csv")
    simulator.save(run_directory / "simulator")
    for kind in get_policy_names():
        create_policy(kind, simulator).save(run_directory / "policies" / kind)
    return run_directory
