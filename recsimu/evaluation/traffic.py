"""How many users a log has in a given number of days, and how much their reward varies. An A/B plan rests on both."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recsimu.simulation.simulator import Simulator

MILLISECONDS_PER_DAY = 86_400_000
WINDOW_DAYS = (1, 2, 3, 4, 5, 7, 10, 14, 21, 28, 42, 56, 84)
MAX_USERS = 100_000
"""The simulator's users are in a pseudorandom order, so the first ones are a sample."""


@dataclass(frozen=True)
class TrafficWindow:
    """The mean over the log's consecutive periods of `days` days. The field names are stored keys."""

    days: int | None
    """None for a log without dates."""
    users: float
    units_per_user: float
    """A unit is a session if the log has sessions, and otherwise a step."""
    variance: float
    """That of the reward per unit of a random sample of users, times the size of the sample."""


class LoggedUnits(NamedTuple):
    """The log's sessions or else its steps, user by user. Each array is `(units,)`."""

    users: np.ndarray
    first_events: np.ndarray
    rewards: np.ndarray


def list_logged_units(simulator: Simulator) -> LoggedUnits:
    initial_states = simulator.initial_states
    logged_rewards = simulator.logged_rewards
    first_events = initial_states.start_candidates.events
    rewards = np.add.reduceat(logged_rewards.step_rewards, np.searchsorted(initial_states.step_events, first_events))
    return LoggedUnits(np.searchsorted(initial_states.offsets, first_events, side="right") - 1, first_events, rewards)


def sum_last_units(units: LoggedUnits, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(users,)` total reward and number of each user's last units, of at most `max_count`."""
    counts = np.bincount(units.users)
    ends = counts.cumsum()
    counts = np.minimum(counts, max_count)
    cumulative_rewards = np.append(0, units.rewards.cumsum())
    return cumulative_rewards[ends] - cumulative_rewards[ends - counts], counts


def compute_user_variance(totals: np.ndarray, counts: np.ndarray) -> float:
    """Return `TrafficWindow.variance` by the delta method, from each user's total reward and number of units."""
    residuals = totals - counts * totals.sum() / counts.sum()
    return float(np.square(residuals).mean() / counts.mean() ** 2)


def measure_traffic(simulator: Simulator, event_times: np.ndarray) -> list[TrafficWindow]:
    """Return windows of increasing length. `event_times` has the `Log.time` of each of the simulator's events."""
    units = list_logged_units(simulator)
    user_count = len(simulator.initial_states.histories)
    schema = simulator.fitted.reading
    sampled_fraction = min(MAX_USERS / user_count, 1) * ((schema and schema.options.sample_users) or 1)
    users, first_events, rewards = (values[units.users < MAX_USERS] for values in units)
    days = (event_times[first_events] - event_times.min()) // MILLISECONDS_PER_DAY
    day_count = int(days.max()) + 1

    windows = []
    for window_days in sorted({min(length, day_count) for length in WINDOW_DAYS}):
        period_count = day_count // window_days
        # The periods end with the log, so an incomplete one is the oldest.
        periods = (day_count - 1 - days) // window_days
        is_complete = periods < period_count
        keys = (users * period_count + periods)[is_complete]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        counts = np.diff(starts, append=len(keys))
        windows.append(
            TrafficWindow(
                days=window_days,
                users=len(starts) / period_count / sampled_fraction,
                units_per_user=float(counts.mean()),
                variance=compute_user_variance(np.add.reduceat(rewards[is_complete], starts), counts),
            )
        )
    return windows
