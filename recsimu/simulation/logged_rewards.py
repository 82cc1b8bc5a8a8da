"""The logged reward, in the units of simulated episodes: steps of one slate size, and whole sessions."""

from dataclasses import dataclass

import numpy as np

from recsimu.data.log import SESSION_CENSORED, SESSION_ENDED, concatenate_ranges, lengths_to_offsets
from recsimu.data.slate_sizes import compute_size_factors
from recsimu.simulation.initial_states import InitialStateSampler

MAX_SESSION_WEIGHT = 20
"""A user's weight is the number of sessions that an episode could start with, up to this limit."""
FALLBACK_WEIGHT = 1e-6
PRIOR_WEIGHT = 10.0
"""The weight of a stratum's mean, in steps or sessions. It changes the estimate's variance, not its expectation."""


@dataclass(frozen=True)
class LoggedValues:
    """The logged reward for each episode of a rollout: per session if the log has sessions, and otherwise per step."""

    rewards: np.ndarray
    step_counts: np.ndarray
    """(episodes,) the steps that earned `rewards`: a session's length, or 1."""
    weights: np.ndarray
    prior_error: float
    """The standard error that the strata's means and the rescaling of slates add to the weighted mean of `rewards`."""
    observed_rewards: np.ndarray
    """`rewards` before the shrinkage, which would bias the mean of a subset of the users."""


@dataclass(frozen=True)
class _Observations:
    means: np.ndarray
    """(2, episodes) the mean reward and step count of a step or session."""
    counts: np.ndarray
    """(episodes,) the number of steps or sessions in each mean."""
    weights: np.ndarray

    def select_users(self, users: np.ndarray) -> _Observations:
        return _Observations(self.means[:, users], self.counts[users], self.weights[users])

    @property
    def prior_fractions(self) -> np.ndarray:
        return PRIOR_WEIGHT / (self.counts + PRIOR_WEIGHT)


class LoggedRewards:
    """Estimates the logging policy's value on the users and start points of simulated episodes."""

    def __init__(
        self,
        initial_states: InitialStateSampler,
        event_rewards: np.ndarray,
        slate_size: int,
        has_sessions: bool,
        negative_class: int | None = None,
    ) -> None:
        """Pass `negative_class` if a slate's size affects its items. Rewards then scale like the positives above it."""
        self.initial_states = initial_states
        self.step_offsets = np.searchsorted(initial_states.step_events, initial_states.offsets)
        event_rewards = impute_random_rewards(event_rewards, initial_states)
        step_events = initial_states.step_events
        self._relative_size_error = 0.0
        self.events_per_step = float(slate_size)
        """The number of average logged events that earn as much as a simulated step."""
        if negative_class is not None and initial_states.has_varying_sizes:
            positive_counts = np.add.reduceat(initial_states.feedback > negative_class, step_events, dtype=np.int64)
            factors, self._relative_size_error = compute_size_factors(
                positive_counts, initial_states.step_sizes, slate_size
            )
            self.events_per_step = float(np.mean(factors * initial_states.step_sizes))
            self.step_rewards = factors * np.add.reduceat(event_rewards, step_events)
        else:
            self.step_rewards = standardize_slate_rewards(event_rewards, step_events, slate_size)
        self._has_sessions = has_sessions
        unit_counts = initial_states.start_candidates.counts if has_sessions else np.diff(self.step_offsets)
        self._strata = np.log2(unit_counts).astype(np.int64)
        self._priors: dict[int, tuple[_Observations, np.ndarray, float]] = {}

    def count_steps(self, users: np.ndarray, prefix_lengths: np.ndarray, horizon: int) -> np.ndarray:
        """Return how many of an episode's `horizon` steps the log has after each user's first `prefix_lengths`."""
        return np.minimum(self.step_offsets[users + 1] - self._find_steps(users, prefix_lengths), horizon)

    def estimate_values(self, users: np.ndarray, prefix_lengths: np.ndarray, horizon: int) -> LoggedValues:
        """Return the logged reward of `users` after their first `prefix_lengths` events.

        A few hundred short histories are a noisy sample, so each is shrunk towards the mean of all users with about
        as many steps or sessions. Those means are weighted so that the shrinkage has an expectation of zero.
        """
        if horizon not in self._priors:
            self._priors[horizon] = self._fit_prior(horizon)
        all_users, stratum_means, prior_error = self._priors[horizon]
        if self._has_sessions:
            observed = all_users.select_users(users)
        else:
            observed = self._observe_steps(users, prefix_lengths, horizon)
        prior_means = stratum_means[:, self._strata[users]]
        rewards, step_counts = observed.means + observed.prior_fractions * (prior_means - observed.means)
        prior_error = float(np.hypot(prior_error, self._relative_size_error * rewards.mean()))
        return LoggedValues(rewards, step_counts, observed.weights, prior_error, observed.means[0])

    def _fit_prior(self, horizon: int) -> tuple[_Observations, np.ndarray, float]:
        """Return an observation of every user, the (2, strata) means, and the standard error that those add."""
        if self._has_sessions:
            observed = self._observe_sessions(horizon)
        else:
            users = np.arange(len(self._strata))
            prefix_lengths = self.initial_states.sample_start_points(users, np.random.default_rng(0))
            observed = self._observe_steps(users, prefix_lengths, horizon)
        weights = observed.weights * observed.prior_fractions
        stratum_weights = np.bincount(self._strata, weights)
        sums = np.stack([np.bincount(self._strata, weights * values) for values in observed.means])
        stratum_means = sums / np.maximum(stratum_weights, 1e-12)
        residuals = weights * (observed.means[0] - stratum_means[0, self._strata])
        return observed, stratum_means, float(np.linalg.norm(residuals) / observed.weights.sum())

    def _observe_steps(self, users: np.ndarray, prefix_lengths: np.ndarray, horizon: int) -> _Observations:
        counts = self.count_steps(users, prefix_lengths, horizon)
        rewards = self._sum_rewards(self._find_steps(users, prefix_lengths), counts) / counts
        return _Observations(np.stack([rewards, np.ones_like(rewards)]), counts, np.ones_like(rewards))

    def _observe_sessions(self, horizon: int) -> _Observations:
        """Return every user's mean over the sessions that an episode can start with, truncated at `horizon`.

        Users are weighted by session count, because in a log of fixed length the plain mean of per-user means
        overestimates session length. A censored session is completed with the Kaplan-Meier estimate of its remainder.
        """
        start_events, first_starts, start_counts, is_fallback = self.initial_states.start_candidates
        starts = np.searchsorted(self.initial_states.step_events, start_events)
        lengths = np.diff(starts, append=len(self.initial_states.step_events))
        labels = self.initial_states.session_ended
        last_labels = labels[np.append(start_events[1:], len(labels)) - 1]
        last_labels = np.where(lengths > horizon, SESSION_CENSORED, last_labels)
        lengths = np.minimum(lengths, horizon)

        step_numbers = concatenate_ranges(np.zeros_like(starts), lengths)
        at_risk = np.bincount(step_numbers, minlength=horizon)
        reward_sums = np.bincount(step_numbers, self.step_rewards[concatenate_ranges(starts, lengths)], horizon)
        mean_rewards = _divide_or_pool(reward_sums, at_risk)
        end_counts = np.bincount(lengths - 1, last_labels == SESSION_ENDED, horizon)
        censored_counts = np.bincount(lengths - 1, last_labels == SESSION_CENSORED, horizon)
        hazards = _divide_or_pool(end_counts, at_risk - censored_counts)
        # Column t holds the expected reward and step count of the rest of a session that reaches step t.
        remainders = np.zeros((2, horizon + 1))
        for step in reversed(range(horizon)):
            remainders[:, step] = [mean_rewards[step], 1] + (1 - hazards[step]) * remainders[:, step + 1]
        continuation_probabilities = np.select(
            [last_labels == SESSION_ENDED, last_labels == SESSION_CENSORED], [0, 1 - hazards[lengths - 1]], 1
        )
        totals = np.stack([self._sum_rewards(starts, lengths), lengths])
        totals += continuation_probabilities * remainders[:, lengths]

        start_totals = totals[:, concatenate_ranges(first_starts, start_counts)]
        sums = np.add.reduceat(start_totals, lengths_to_offsets(start_counts)[:-1], axis=1)
        # A fallback session was selected for being long, so it counts only if there are no others.
        weights = np.where(is_fallback, FALLBACK_WEIGHT, np.minimum(start_counts, MAX_SESSION_WEIGHT))
        return _Observations(sums / start_counts, start_counts, weights)

    def _find_steps(self, users: np.ndarray, prefix_lengths: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.initial_states.step_events, self.initial_states.offsets[users] + prefix_lengths)

    def _sum_rewards(self, first_steps: np.ndarray, step_counts: np.ndarray) -> np.ndarray:
        range_indices = np.repeat(np.arange(len(first_steps)), step_counts)
        return np.bincount(
            range_indices, self.step_rewards[concatenate_ranges(first_steps, step_counts)], len(first_steps)
        )


def impute_random_rewards(event_rewards: np.ndarray, initial_states: InitialStateSampler) -> np.ndarray:
    """Give each random event the mean reward of its user's other events, as the logging policy did not choose it."""
    random_events = initial_states.random_events
    if len(random_events) in (0, len(event_rewards)):
        # A wholly random log has no other logging policy to compare with.
        return event_rewards
    is_chosen = np.ones(len(event_rewards), bool)
    is_chosen[random_events] = False
    starts = initial_states.offsets[:-1]
    user_means = _divide_or_pool(
        np.add.reduceat(event_rewards * is_chosen, starts), np.add.reduceat(is_chosen, starts, dtype=np.int64)
    )
    return np.where(is_chosen, event_rewards, np.repeat(user_means, initial_states.histories.lengths))


def standardize_slate_rewards(event_rewards: np.ndarray, step_starts: np.ndarray, slate_size: int) -> np.ndarray:
    """Return the (steps,) reward that each logged slate would have earned with `slate_size` items.

    Later positions are dropped. A missing position earns its mean in the log, plus the slate's mean residual.
    """
    sizes = np.minimum(np.diff(step_starts, append=len(event_rewards)), slate_size)
    rewards = event_rewards[concatenate_ranges(step_starts, sizes)]
    positions = concatenate_ranges(np.zeros_like(sizes), sizes)
    position_means = np.bincount(positions, rewards) / np.bincount(positions)
    residual_sums = np.add.reduceat(rewards - position_means[positions], lengths_to_offsets(sizes)[:-1])
    return position_means.sum() + residual_sums * slate_size / sizes


def _divide_or_pool(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `sums / counts`, with the overall ratio where a count is 0."""
    return np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum() / max(counts.sum(), 1))
