"""Ground-truth policy values, from Monte Carlo rollouts in a world."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recsimu.errors import InputError
from recsimu.policies.base import BuiltInPolicy
from recsimu.worlds.world import EPISODE_STREAM, INITIAL_STATE_STREAM, ItemSelector, UserStates, World, WorldStep

History = list[tuple[str, str]]

MIN_LOGGED_STEPS = 20
MAX_LOGGED_STEPS = 100

PRIVILEGED_POLICIES: dict[str, Callable[[World, UserStates, np.random.Generator], np.ndarray]] = {
    "production": lambda world, users, rng: world.select_logging_items(users, rng),
    "oracle": lambda world, users, _: world.select_oracle_items(users),
    "myopic": lambda world, users, _: world.select_oracle_items(users, myopic=True),
}
"""Policies that read the hidden user state."""


@dataclass(frozen=True)
class GroundTruthValue:
    reward_per_step: float
    """The total reward divided by the total number of steps. A slate is one step."""
    standard_error: float
    """The standard error of `reward_per_step`."""
    reward_per_session: float
    """The mean return of an episode, which is truncated at the horizon."""
    session_length: float
    """The mean number of steps in an episode."""
    outcomes_per_step: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Histories:
    """For each user, the events and, in a world with context, the context of each."""

    events: list[History]
    contexts: list[list[dict[str, Any]]]


@dataclass(frozen=True)
class TrueEpisodes:
    """Each array is `(episodes,)`, and each episode has its own user."""

    returns: np.ndarray
    lengths: np.ndarray
    outcome_totals: dict[str, np.ndarray]


def true_values(
    world: World,
    policies: Mapping[str, Any],
    episodes: int = 500,
    horizon: int = 50,
    seed: int = 0,
    insiders: Sequence[str] = ("production", "oracle"),
) -> dict[str, GroundTruthValue]:
    """Return the value of each of `policies`, then of each privileged policy that `insiders` names.

    All policies start from the same users and histories, and from the same random stream. In a world with context,
    a policy gets `context` and `history_context` if its `recommend` names them.
    """
    episodes_by_policy = simulate_episodes(world, policies, episodes, horizon, seed, insiders=insiders)
    return {name: _compute_ground_truth(true_episodes) for name, true_episodes in episodes_by_policy.items()}


def simulate_episodes(
    world: World, policies: Mapping[str, Any], episodes: int, horizon: int, seed: int = 0, *, insiders: Sequence[str]
) -> dict[str, TrueEpisodes]:
    """Return the episodes that `true_values` averages."""
    if episodes < 1 or horizon < 1:
        raise InputError(f"episodes and horizon must be at least 1, not {episodes} and {horizon}.")
    if duplicate_names := sorted(set(policies) & set(insiders)):
        raise InputError(f"The policy name {duplicate_names[0]!r} is also in insiders: give your policy another name.")
    initial_users, initial_histories = _simulate_logged_users(world, episodes, seed)
    step_counts = np.full(episodes, horizon)
    episodes_by_policy = {}
    for name in [*policies, *insiders]:
        rng = world.create_rng(EPISODE_STREAM, seed)
        histories = _Histories(list(map(list, initial_histories.events)), list(map(list, initial_histories.contexts)))
        if name in policies:
            select_items = _create_policy_selector(world, name, policies[name], histories)
        else:
            select_items = _create_privileged_selector(world, name, rng)
        steps = world.run_steps(copy.deepcopy(initial_users), select_items, step_counts, rng, stop_at_session_end=True)
        episodes_by_policy[name] = _sum_steps(world, _append_to_histories(world, steps, histories), episodes)
    return episodes_by_policy


def _simulate_logged_users(world: World, user_count: int, seed: int) -> tuple[UserStates, _Histories]:
    """Run the logging policy on new users. In a world with sessions, each history ends at the end of a session."""
    rng = world.create_rng(INITIAL_STATE_STREAM, seed)
    users = world.sample_users(user_count, rng)
    select_items = _create_privileged_selector(world, "production", rng)
    histories = _Histories([[] for _ in range(user_count)], [[] for _ in range(user_count)])
    step_counts = rng.integers(MIN_LOGGED_STEPS, MAX_LOGGED_STEPS, user_count, endpoint=True)
    session_ended = np.zeros(user_count, bool)
    while step_counts.any():
        for step in _append_to_histories(world, world.run_steps(users, select_items, step_counts, rng), histories):
            session_ended[step.rows] = step.session_ended
        if not world.has_sessions:
            break
        step_counts = np.where(session_ended, 0, 1)
    return users, histories


def _append_to_histories(world: World, steps: Iterable[WorldStep], histories: _Histories) -> Iterator[WorldStep]:
    """Yield each step after appending its events to `histories`."""
    label_names = np.array(world.classes.names, object)
    for step in steps:
        slates = world.item_names[step.items].tolist()
        slate_labels = label_names[step.feedback].tolist()
        for row, slate, labels in zip(step.rows.tolist(), slates, slate_labels, strict=True):
            histories.events[row].extend(zip(slate, labels, strict=True))
        for row, context in zip(step.rows.tolist(), _list_contexts(step.context), strict=False):
            histories.contexts[row].extend([context] * world.k)
        yield step


def _list_contexts(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return a mapping for each user, or an empty list if there are no `columns`."""
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _create_privileged_selector(world: World, name: str, rng: np.random.Generator) -> ItemSelector:
    select_items = PRIVILEGED_POLICIES[name]
    return lambda users, _: select_items(world, users, rng)


def _create_policy_selector(world: World, name: str, policy: Any, histories: _Histories) -> ItemSelector:
    parameters = inspect.signature(policy.recommend).parameters
    refuses_context = isinstance(policy, BuiltInPolicy) and policy.fitted.vocabulary.context is None

    def select_items(users: UserStates, rows: np.ndarray) -> np.ndarray:
        keywords = {}
        if (context := _list_contexts(world.get_context(users))) and not refuses_context:
            keywords = {"context": context, "history_context": [histories.contexts[row] for row in rows]}
            keywords = {keyword: value for keyword, value in keywords.items() if keyword in parameters}
        slates = policy.recommend([histories.events[row] for row in rows], k=world.k, **keywords)
        if len(slates) != len(rows) or not all(len(slate) == len(set(slate)) == world.k for slate in slates):
            raise InputError(f"Policy {name!r} must return a list of {world.k} distinct item ids for each history.")
        try:
            return np.array([[world.item_index_by_name[item] for item in slate] for slate in slates])
        except KeyError as error:
            raise InputError(f"Policy {name!r} recommended {error}, which is not in the world's item_ids.") from None

    return select_items


def _sum_steps(world: World, steps: Iterable[WorldStep], episode_count: int) -> TrueEpisodes:
    rewards = np.array(world.classes.rewards)
    returns = np.zeros(episode_count)
    episode_lengths = np.zeros(episode_count)
    outcome_totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(episode_count))
    for step in steps:
        for name, values in step.outcomes.items():
            outcome_totals[name][step.rows] += values.sum(1)
        returns[step.rows] += rewards[step.feedback].sum(1)
        episode_lengths[step.rows] += 1
    return TrueEpisodes(returns, episode_lengths, dict(outcome_totals))


def _compute_ground_truth(episodes: TrueEpisodes) -> GroundTruthValue:
    returns = episodes.returns
    episode_lengths = episodes.lengths
    reward_per_step = returns.sum() / episode_lengths.sum()
    # The delta method for a ratio, because episodes differ in length in a world with sessions.
    residuals = returns - reward_per_step * episode_lengths
    return GroundTruthValue(
        reward_per_step=float(reward_per_step),
        standard_error=float(residuals.std() / episode_lengths.mean() / len(returns) ** 0.5),
        reward_per_session=float(returns.mean()),
        session_length=float(episode_lengths.mean()),
        outcomes_per_step={
            name: float(totals.sum() / episode_lengths.sum()) for name, totals in episodes.outcome_totals.items()
        },
    )
