"""Cached logs and simulators of small worlds with selection bias."""

from dataclasses import replace
from functools import cache

import recsimu
from recsimu.worlds.catalog import WORLDS

WORLD_NAMES = ["private", "private_explored"]
"""The correction rests on an assumption in the first, and on marked random events in the second."""


@cache
def get_world(world_name):
    return WORLDS[world_name](seed=0, items=500)


@cache
def get_private_log(world_name):
    return get_world(world_name).log(600, steps=100)


@cache
def get_private_simulator(world_name):
    return recsimu.fit(get_private_log(world_name), members=2, passes=3)


def remove_correction(simulator):
    return replace(simulator, fitted=replace(simulator.fitted, selection=None))
