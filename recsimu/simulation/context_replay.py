"""The context of simulated steps, replayed from each user's log. A policy's items do not change it."""

import numpy as np

from recsimu.simulation.initial_states import InitialStateSampler


class ContextReplay:
    """An episode's steps get the contexts of the logged steps from its start point on.

    After the last logged step they cycle: through the user's whole history or, with sessions, through the session.
    """

    def __init__(self, initial_states: InitialStateSampler, size: int) -> None:
        self.initial_states = initial_states
        self.first_steps = np.zeros(size, np.int64)
        """(users,) the start of each cycle, as an index into `initial_states.step_events`."""
        self.cycle_lengths = np.ones(size, np.int64)
        self.phases = np.zeros(size, np.int64)
        """(users,) the index of the episode's first step within its cycle."""

    def reset_slots(self, slots: slice | np.ndarray, users: np.ndarray, logged_counts: np.ndarray) -> None:
        """Start episodes at the batch indices `slots`, after the first `logged_counts` events of logged `users`."""
        initial_states = self.initial_states
        start_events = initial_states.offsets[users] + logged_counts
        bounds = initial_states.offsets
        if len(initial_states.session_ended):
            bounds = np.append(initial_states.start_candidates.events, bounds[-1])
        # An episode after a whole history belongs to its last cycle.
        cycles = np.searchsorted(bounds, np.minimum(start_events, initial_states.offsets[users + 1] - 1), "right") - 1
        first_steps, start_steps, stop_steps = np.searchsorted(
            initial_states.step_events, [bounds[cycles], start_events, bounds[cycles + 1]]
        )
        self.first_steps[slots] = first_steps
        self.cycle_lengths[slots] = np.maximum(stop_steps - first_steps, 1)
        self.phases[slots] = start_steps - first_steps

    def get_tokens(self, step_counts: np.ndarray) -> np.ndarray:
        """Return the (users, columns) context after (users,) `step_counts` steps of each episode."""
        assert self.initial_states.context is not None
        return self.initial_states.context[self.initial_states.step_events[self.find_logged_steps(step_counts)]]

    def find_logged_steps(self, step_counts: np.ndarray) -> np.ndarray:
        """Return the indices into `initial_states.step_events` that are replayed after `step_counts` steps."""
        return self.first_steps + (self.phases + step_counts) % self.cycle_lengths
