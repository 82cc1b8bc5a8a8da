"""A log of the world `video`, whose reward is the watch time, and a simulator fitted to it."""

from functools import cache

import recsimu
from recsimu.worlds.video import VideoWorld

WORLD = VideoWorld(seed=0, items=100)


@cache
def get_video_log():
    return WORLD.log(500, steps=80).with_reward({"watch_seconds": 1})


@cache
def get_video_simulator():
    return recsimu.fit(get_video_log(), members=2)
