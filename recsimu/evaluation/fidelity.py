"""Multi-step fidelity: feedback from a closed-loop simulation, compared with the same users' held-out feedback."""

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field

from recsimu.data.log import FeedbackLabels, Log, concatenate_ranges
from recsimu.data.rules import Rules
from recsimu.evaluation.action_selection import create_action_selector, step_with_sizes
from recsimu.policies.baselines import BehaviorCloningPolicy
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.simulator import Simulator

MAX_STEPS = 50
MAX_EPISODES = 2048
MAX_STEP_EVENTS = 32_768
"""With large slates there are fewer episodes, so that a step has at most this many items."""
MAX_EPISODES_PER_USER = 8
"""With few users, each is simulated several times, so that the real feedback dominates the sampling error."""
MIN_USERS = 20
"""No statistic uses fewer users: it would be noisy, and could reveal an individual's feedback."""
MAX_STREAK_LENGTH = 5
RATE_BIN_COUNT = 5
NO_EVENT = -1
"""Pads a feedback array where a user has no event."""


class BehaviorStatistics(BaseModel):
    """Statistics of real or of simulated feedback. The aliases are the keys in state.json."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    positive_rate: float
    class_frequencies: list[float] = Field(validation_alias="shares", serialization_alias="shares")
    """(classes,) from the lowest class to the highest."""
    by_step: list[list[float]]
    """(steps, classes) the class frequencies at each step."""
    streaks: list[float]
    """The fractions of the runs of consecutive positives with length 1, 2, ...; the last includes all longer runs."""
    after_positive: float | None
    """The positive rate directly after a positive."""
    user_rate_std: float = Field(validation_alias="spread", serialization_alias="spread")
    """The standard deviation of the users' positive rates."""
    user_rates: list[float]
    """The fraction of users in each of `RATE_BIN_COUNT` equal-width bins of the positive rate."""


class Fidelity(BaseModel):
    """`real` and `simulated` are None if fewer than `MIN_USERS` users have held-out events."""

    users: int
    classes: list[str]
    negative: int
    """The index of the highest class that is not positive."""
    events: int = 0
    real: BehaviorStatistics | None = None
    simulated: BehaviorStatistics | None = None
    rate_error: float | None = None
    """The standard error of the difference between the two positive rates."""


@limit_threads()
def fidelity(simulator: Simulator, log: Log, held_out_mask: np.ndarray, seed: int = 0) -> Fidelity:
    """Simulate each user from the end of their training events, for as many steps as they have held out.

    The two sides therefore have the same users, lengths and slate sizes. `simulator` must have been fitted on the
    events of `log` at which `held_out_mask` is False.
    """
    vocabulary = simulator.fitted.vocabulary
    classes = vocabulary.classes
    training_lengths = np.add.reduceat(~held_out_mask, log.offsets[:-1], dtype=np.int64)
    training_log = log.select_users(np.arange(log.users), training_lengths)
    simulator_users = simulator.initial_states.find_users(vocabulary.encode_events(training_log))

    has_training_events = training_lengths > 0
    eligible_users = np.flatnonzero(has_training_events & (training_lengths < log.lengths))
    max_slate_size = 1 if log.slot is None else int(log.slot.max()) + 1
    max_episodes = min(MAX_EPISODES, MAX_STEP_EVENTS // max_slate_size)
    users = np.random.default_rng(seed).permutation(eligible_users)[:max_episodes]
    result = Fidelity(users=len(users), classes=list(classes.names), negative=classes.negative)
    if len(users) < MIN_USERS:
        return result

    real_feedback = _get_held_out_feedback(simulator, log, users, training_lengths[users], max_slate_size)
    has_event = real_feedback != NO_EVENT
    episodes_per_user = min(max_episodes // len(users), MAX_EPISODES_PER_USER)
    # `training_log` omits the users without training events.
    training_log_users = (np.cumsum(has_training_events) - 1)[users]
    simulated_feedback = _simulate_feedback(
        simulator,
        users=np.tile(simulator_users[training_log_users], episodes_per_user),
        prefix_lengths=np.tile(training_lengths[users], episodes_per_user),
        has_event=np.tile(has_event, (episodes_per_user, 1, 1)),
        seed=seed,
        context=_get_held_out_context(simulator, log, np.tile(users, episodes_per_user), training_lengths),
    )

    users_per_step = has_event[:, :, 0].sum(0)
    reported_step_count = int(np.count_nonzero(users_per_step >= MIN_USERS))
    result.events = int(has_event.sum())
    result.rate_error = _compute_rate_error(real_feedback, simulated_feedback, classes)
    result.real = compute_behavior_statistics(real_feedback, classes, reported_step_count)
    result.simulated = compute_behavior_statistics(simulated_feedback, classes, reported_step_count)
    return result


def compute_behavior_statistics(feedback: np.ndarray, classes: FeedbackLabels, step_count: int) -> BehaviorStatistics:
    """Summarize `(users, steps, slate)` classes, padded with `NO_EVENT`. `by_step` covers `step_count` steps."""
    sequences = feedback.reshape(len(feedback), -1)
    has_event = sequences != NO_EVENT
    is_positive = sequences > classes.negative
    follows_positive = is_positive[:, :-1] & has_event[:, 1:]
    user_rates = is_positive.sum(1) / has_event.sum(1)
    rate_bins = np.minimum((user_rates * RATE_BIN_COUNT).astype(int), RATE_BIN_COUNT - 1)
    streak_lengths = np.minimum(_find_streak_lengths(is_positive), MAX_STREAK_LENGTH)
    return BehaviorStatistics(
        positive_rate=is_positive.sum() / has_event.sum(),
        class_frequencies=_compute_frequencies(sequences, len(classes)),
        by_step=[_compute_frequencies(feedback[:, step], len(classes)) for step in range(step_count)],
        streaks=_compute_frequencies(streak_lengths - 1, MAX_STREAK_LENGTH),
        after_positive=is_positive[:, 1:][follows_positive].mean() if follows_positive.any() else None,
        user_rate_std=user_rates.std(),
        user_rates=_compute_frequencies(rate_bins, RATE_BIN_COUNT),
    )


def _find_streak_lengths(is_positive: np.ndarray) -> np.ndarray:
    """Return the length of every run of True within the rows of a `(users, events)` array."""
    padded = np.pad(is_positive, ((0, 0), (1, 1)))
    starts, ends = np.flatnonzero(np.diff(padded.ravel())).reshape(-1, 2).T
    return ends - starts


def _compute_frequencies(values: np.ndarray, category_count: int) -> list[float]:
    counts = np.bincount(values[values != NO_EVENT], minlength=category_count)
    return (counts / max(counts.sum(), 1)).tolist()


def _compute_rate_error(real_feedback: np.ndarray, simulated_feedback: np.ndarray, classes: FeedbackLabels) -> float:
    """Return the user-clustered standard error of the simulated positive rate minus the real one."""
    event_counts = (real_feedback != NO_EVENT).sum((1, 2))
    real_counts = (real_feedback > classes.negative).sum((1, 2))
    simulated_counts = (simulated_feedback > classes.negative).sum((1, 2)).reshape(-1, len(real_feedback)).mean(0)
    differences = simulated_counts - real_counts
    user_residuals = differences - event_counts * differences.sum() / event_counts.sum()
    return float(np.linalg.norm(user_residuals) / event_counts.sum())


def _get_held_out_feedback(
    simulator: Simulator, log: Log, users: np.ndarray, training_lengths: np.ndarray, slate_size: int
) -> np.ndarray:
    """Return the `(users, steps, slate_size)` classes after each user's training events, padded with `NO_EVENT`."""
    lengths = np.minimum(log.lengths[users] - training_lengths, MAX_STEPS * slate_size)
    events = concatenate_ranges(log.offsets[users] + training_lengths, lengths)
    user_indices = np.repeat(np.arange(len(users)), lengths)
    positions = np.zeros(len(events), dtype=np.int16) if log.slot is None else log.slot[events]
    slate_numbers = np.cumsum(positions == 0)
    first_events = np.cumsum(lengths) - lengths
    steps = slate_numbers - slate_numbers[first_events][user_indices]
    in_range = steps < MAX_STEPS

    class_indices = simulator.fitted.vocabulary.encode_feedback(log.classes.names)
    feedback = np.full((len(users), steps[in_range].max() + 1, slate_size), NO_EVENT, dtype=np.int8)
    event_classes = class_indices[log.feedback[events[in_range]]]
    feedback[user_indices[in_range], steps[in_range], positions[in_range]] = event_classes
    return feedback


def _get_held_out_context(
    simulator: Simulator, log: Log, users: np.ndarray, training_lengths: np.ndarray
) -> np.ndarray | None:
    """Return the `(MAX_STEPS, users, columns)` held-out context. Past a user's last event, it is arbitrary."""
    context_vocabulary = simulator.fitted.vocabulary.context
    if context_vocabulary is None:
        return None
    step_events = np.arange(log.events) if log.slot is None else np.flatnonzero(log.slot == 0)
    first_steps = np.searchsorted(step_events, log.offsets[users] + training_lengths[users])
    events = step_events.take(first_steps + np.arange(MAX_STEPS)[:, None], mode="clip")
    return context_vocabulary.encode_log(log)[events]


@torch.inference_mode()
def _simulate_feedback(
    simulator: Simulator,
    users: np.ndarray,
    prefix_lengths: np.ndarray,
    has_event: np.ndarray,
    seed: int,
    context: np.ndarray | None,
) -> np.ndarray:
    """Return classes where the `(users, steps, slate)` mask `has_event` is True, and `NO_EVENT` elsewhere.

    Session ends are ignored, because a log continues across sessions.
    """
    step_count = has_event.shape[1]
    sizes = has_event.sum(2)
    # A user without further events is still stepped, and ignored.
    sizes = np.maximum(sizes, sizes[sizes > 0].min())
    simulator = simulator.with_rules(Rules())
    episode_batch = EpisodeBatch(simulator, len(users), "test", step_count, forced=False)
    episode_batch.reset(np.random.default_rng([seed, 1]), users, prefix_lengths)
    select_items = create_action_selector(episode_batch, BehaviorCloningPolicy(simulator.fitted), seed)
    feedback = np.zeros(has_event.shape, np.int8)
    for step in range(step_count):
        if context is not None:
            episode_batch.set_context(context[step])
        result = step_with_sizes(episode_batch, select_items, sizes[:, step])
        feedback[:, step, : len(result.feedback)] = result.feedback.T
    return np.where(has_event, feedback, NO_EVENT)
