"""The interface of a synthetic environment, with the stepping loop and the logging that all worlds share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.log import SESSION_CENSORED, FeedbackLabels, Log, lengths_to_offsets
from recsimu.errors import InputError

UserStates = dict[str, np.ndarray]
"""The hidden state of a batch of users: named arrays with one row per user."""

ItemSelector = Callable[[UserStates, np.ndarray], np.ndarray]
"""Maps the active users' states, and their row indices among all users, to the `(users, k)` items to show."""

CLICK_LABELS = FeedbackLabels(("skip", "click"), (0.0, 1.0))
PURCHASE_LABELS = FeedbackLabels(("skip", "click", "purchase"), (0.0, 1.0, 2.0))

# Independent random streams of a world's seed. The users of an episode therefore differ from those of the log.
ITEM_STREAM = 0
LOG_STREAM = 1
INITIAL_STATE_STREAM = 2
EPISODE_STREAM = 3
REFERENCE_POLICY_STREAM = 4


@dataclass(frozen=True)
class WorldStep:
    """One step of the active users."""

    rows: np.ndarray
    """`(users,)` their row indices among all users."""
    items: np.ndarray
    """`(users, k)` item indices."""
    feedback: np.ndarray
    """`(users, k)` label indices."""
    session_ended: np.ndarray
    """`(users,)` whether the session ended with this step."""
    context: dict[str, np.ndarray]
    """`(users,)` values by column name."""
    outcomes: dict[str, np.ndarray]
    """`(users, k)` values by column name."""


class World(ABC):
    """A synthetic recommender environment. It stores no user state, so equal calls return equal logs."""

    seed: int
    topics: np.ndarray
    """`(items,)` topic indices: content features that any policy may read."""
    vectors: np.ndarray
    """`(items, dim)` content vectors that any policy may read."""
    classes: FeedbackLabels = CLICK_LABELS
    k: int = 1
    """The slate size."""
    has_sessions: bool = False
    marks_exploration: bool = False
    """Whether the log has `is_random`."""
    reference_candidate_count: int = 1000
    """The reference policies score only this many of the most frequently logged items, which bounds their cost."""

    @abstractmethod
    def sample_users(self, count: int, rng: np.random.Generator) -> UserStates:
        """Return the initial states of `count` new users."""

    @abstractmethod
    def serve_items(
        self, users: UserStates, items: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Update `users` in place. Return the `(users, k)` feedback and the `(users,)` mask of ended sessions."""

    @abstractmethod
    def select_logging_items(self, users: UserStates, rng: np.random.Generator) -> np.ndarray:
        """Sample `(users, k)` items from the logging policy."""

    @abstractmethod
    def select_oracle_items(self, users: UserStates, myopic: bool = False) -> np.ndarray:
        """Return `(users, k)` items from a heuristic that reads the hidden state. It is not optimal.

        With `myopic`, it maximizes the immediate reward and ignores the effect on later steps.
        """

    def compute_propensity(self, users: UserStates, items: np.ndarray) -> np.ndarray | None:
        """Return the `(users, k)` probabilities that the logging policy selects `items`, or None if unknown."""
        return None

    def get_exploration_marks(self, users: UserStates) -> np.ndarray | bool:
        """Return the `(users, k)` mask of the next logging items that are sampled uniformly from the catalog."""
        return False

    def get_context(self, users: UserStates) -> dict[str, np.ndarray]:
        """Return new arrays with the `(users,)` values of each context column at the next step."""
        return {}

    def sample_outcomes(
        self,
        users: UserStates,
        context: dict[str, np.ndarray],
        items: np.ndarray,
        feedback: np.ndarray,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Return the `(users, k)` values of each outcome of a step in `context`. It is called after `serve_items`."""
        return {}

    @cached_property
    def item_ids(self) -> pa.Array:
        return generate_ids("i", len(self.topics))

    @cached_property
    def item_names(self) -> np.ndarray:
        """`item_ids` as Python strings, the type that policies receive and return."""
        return self.item_ids.to_numpy(zero_copy_only=False)

    @cached_property
    def item_index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.item_names)}

    def create_rng(self, stream: int, seed: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, seed])

    def run_steps(
        self,
        users: UserStates,
        select_items: ItemSelector,
        step_counts: np.ndarray,
        rng: np.random.Generator,
        stop_at_session_end: bool = False,
    ) -> Iterator[WorldStep]:
        """Step each user `step_counts` times, updating `users` in place."""
        remaining_steps = step_counts.copy()
        while len(rows := np.flatnonzero(remaining_steps)):
            all_active = len(rows) == len(step_counts)
            active_users = users if all_active else {key: state[rows] for key, state in users.items()}
            items = select_items(active_users, rows)
            context = self.get_context(active_users)
            feedback, session_ended = self.serve_items(active_users, items, rng)
            outcomes = self.sample_outcomes(active_users, context, items, feedback, rng)
            if not all_active:
                for key, state in active_users.items():
                    users[key][rows] = state
            remaining_steps[rows] -= 1
            if stop_at_session_end:
                remaining_steps[rows[session_ended]] = 0
            yield WorldStep(rows, items, feedback, session_ended, context, outcomes)

    def log(self, users: int, steps: int = 100) -> Log:
        """Return the log of `users` new users after `steps` steps each under the logging policy."""
        if users < 1 or steps < 1:
            raise InputError(f"users and steps must be at least 1, not {users} and {steps}.")
        return self.record_logging_policy(users, steps, self.create_rng(LOG_STREAM))

    def record_logging_policy(self, users: int, steps: int, rng: np.random.Generator) -> Log:
        return self.record_log(
            users=self.sample_users(users, rng),
            select_items=lambda active_users, _: self.select_logging_items(active_users, rng),
            step_counts=np.full(users, steps),
            rng=rng,
        )

    def record_log(
        self, users: UserStates, select_items: ItemSelector, step_counts: np.ndarray, rng: np.random.Generator
    ) -> Log:
        """Step the users and return their events.

        The propensities and marks are valid only if `select_items` has the distribution of `select_logging_items`.
        """
        step_offsets = lengths_to_offsets(step_counts)
        shape = (step_offsets[-1], self.k)
        item = np.empty(shape, np.int32)
        feedback = np.empty(shape, np.int8)
        session_ended = np.zeros(shape, np.int8)
        propensity = np.full(shape, np.nan, np.float32)
        is_random = np.zeros(shape, bool)
        context: dict[str, np.ndarray] = defaultdict(lambda: np.empty(shape, object))
        outcomes: dict[str, np.ndarray] = defaultdict(lambda: np.empty(shape, np.float32))
        next_step = step_offsets[:-1].copy()
        last_position = self.k - 1

        def select_and_record_sampling(active_users: UserStates, rows: np.ndarray) -> np.ndarray:
            items = select_items(active_users, rows)
            if (probability := self.compute_propensity(active_users, items)) is not None:
                propensity[next_step[rows]] = probability
            is_random[next_step[rows]] = self.get_exploration_marks(active_users)
            return items

        for step in self.run_steps(users, select_and_record_sampling, step_counts, rng):
            indices = next_step[step.rows]
            item[indices] = step.items
            feedback[indices] = step.feedback
            session_ended[indices, last_position] = step.session_ended
            for name, values in step.context.items():
                context[name][indices] = values[:, None]
            for name, values in step.outcomes.items():
                outcomes[name][indices] = values
            next_step[step.rows] += 1
        # A real log does not show whether a user's last event ended a session.
        session_ended[step_offsets[1:] - 1, last_position] = SESSION_CENSORED
        return Log(
            offsets=step_offsets * self.k,
            item=item.ravel(),
            feedback=feedback.ravel(),
            user_ids=generate_ids("u", len(step_counts)),
            item_ids=self.item_ids,
            classes=self.classes,
            slot=np.tile(np.arange(self.k, dtype=np.int16), len(item)) if self.k > 1 else None,
            session_ended=session_ended.ravel() if self.has_sessions else None,
            propensity=None if np.isnan(propensity[0, 0]) else propensity.ravel(),
            is_random=is_random.ravel() if self.marks_exploration else None,
            context={name: pa.array(values.ravel()) for name, values in context.items()},
            outcomes={name: values.ravel() for name, values in outcomes.items()},
        )


def select_top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the column indices of each row's `count` highest scores, in descending order of score."""
    if count == 1:
        return scores.argmax(1)[:, None]
    top_columns = np.argpartition(-scores, count - 1, axis=1)[:, :count]
    top_scores = np.take_along_axis(scores, top_columns, axis=1)
    return np.take_along_axis(top_columns, np.argsort(-top_scores, axis=1), axis=1)


def generate_ids(prefix: str, count: int) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(np.arange(count)).cast(pa.string()), "")
