"""Sampling a synthetic log: the generator selects the items, and the discriminator produces the feedback."""

import numpy as np
import pyarrow as pa
import torch

from recsimu.data.rules import Rules
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.errors import InputError
from recsimu.evaluation.action_selection import create_action_selector, step_with_sizes
from recsimu.policies.baselines import BehaviorCloningPolicy
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.context_replay import ContextReplay
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.simulator import Simulator, as_simulator
from recsimu.storage.artifacts import PathLike

USER_CHUNK_SIZE = 4096
MAX_STEP_EVENTS = 65_536
"""With large slates a chunk has fewer users, so that a step has at most this many items."""
MAX_EVENTS = 200_000_000


@limit_threads()
@torch.inference_mode()
def sample(simulator: Simulator | PathLike, users: int = 1000, steps: int = 50, seed: int = 0) -> pa.Table:
    """Return a synthetic log of `users` users with `steps` steps each. It contains no real user id or logged event.

    Its columns are user_id, step, item_id and feedback, plus slate and position if the simulator has slates. If the
    simulator models session ends, each user has one session of at most `steps` steps. With context,
    it also has those columns: each user replays the context of a logged user, and a binned number is its lower edge.
    Slate sizes are replayed in the same way. Each outcome has a column too.
    """
    # The sample imitates the log, which no rules restricted.
    simulator = as_simulator(simulator).with_rules(Rules())
    logged_sizes = simulator.initial_states.step_sizes
    event_count = users * steps * logged_sizes.mean()
    if min(users, steps) < 1 or event_count > MAX_EVENTS:
        raise InputError(
            f"A sample needs at least 1 user and 1 step, and at most {MAX_EVENTS:,} events in all, "
            f"but users is {users:,} and steps is {steps:,}."
        )
    rng = np.random.default_rng(seed)
    tables = []
    chunk_size = min(USER_CHUNK_SIZE, MAX_STEP_EVENTS // int(logged_sizes.max()))
    for first_user in range(0, users, chunk_size):
        episode_batch = EpisodeBatch(simulator, min(chunk_size, users - first_user), "train", steps, forced=False)
        episode_batch.reset(rng)
        context = _get_replayed_context(episode_batch, steps)
        items, feedback, outcomes = _simulate_sessions(episode_batch, steps, policy_seed=seed + first_user)
        tables.append(_build_event_table(simulator, items, feedback, outcomes, context, first_user))
    return pa.concat_tables(tables)


def _get_replayed_context(episode_batch: EpisodeBatch, step_count: int) -> np.ndarray | None:
    """Return the `(steps, users, columns)` tokens that the episodes will have, or None without context."""
    replay = episode_batch.context_replay
    return None if replay is None else replay.get_tokens(np.arange(step_count)[:, None])


def _get_replayed_sizes(episode_batch: EpisodeBatch, step_count: int) -> np.ndarray:
    """Return the `(steps, users)` sizes of the logged slates whose context the episodes replay."""
    replay = ContextReplay(episode_batch.initial_states, episode_batch.size)
    replay.reset_slots(slice(None), episode_batch.user, episode_batch.logged)
    return episode_batch.initial_states.step_sizes[replay.find_logged_steps(np.arange(step_count)[:, None])]


def _simulate_sessions(
    episode_batch: EpisodeBatch, step_count: int, policy_seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(users, steps, slate)` items and feedback, and the outcomes with a further axis.

    Beyond a slate or a session, the items are `PADDING_INDEX`.
    """
    select_items = create_action_selector(episode_batch, BehaviorCloningPolicy(episode_batch.fitted), policy_seed)
    is_active = np.ones(episode_batch.size, dtype=bool)
    sizes = _get_replayed_sizes(episode_batch, step_count)
    all_items = np.full((episode_batch.size, step_count, sizes.max()), PADDING_INDEX, np.int32)
    all_feedback = np.zeros(all_items.shape, np.int8)
    all_outcomes = np.zeros((*all_items.shape, len(episode_batch.fitted.vocabulary.outcome_names)), np.float32)
    for step in range(step_count):
        result = step_with_sizes(episode_batch, select_items, sizes[step])
        items = result.items
        all_items[:, step, : len(items)] = np.where(is_active, items, PADDING_INDEX).T
        all_feedback[:, step, : len(items)] = result.feedback.T
        if result.outcomes is not None:
            all_outcomes[:, step, : len(items)] = result.outcomes.T
        if result.session_ended is not None:
            is_active &= ~result.session_ended
    return all_items, all_feedback, all_outcomes


def _build_event_table(
    simulator: Simulator,
    items: np.ndarray,
    feedback: np.ndarray,
    outcomes: np.ndarray,
    context: np.ndarray | None,
    first_user: int,
) -> pa.Table:
    vocabulary = simulator.fitted.vocabulary
    has_event = items != PADDING_INDEX
    user_indices, steps, positions = np.nonzero(has_event)
    columns = {
        "user_id": user_indices + first_user,
        "step": steps,
        # `vocabulary.ids` has no entry for the padding index.
        "item_id": vocabulary.ids.take(items[has_event] - 1),
        "feedback": pa.array(vocabulary.classes.names).take(feedback[has_event]),
    }
    if simulator.initial_states.step_sizes.max() > 1:
        columns |= {"slate": steps, "position": positions}
    if vocabulary.context is not None and context is not None:
        for name, values in vocabulary.context.decode_columns(context[steps, user_indices]).items():
            columns[f"context_{name}" if name in columns else name] = values
    if vocabulary.outcomes is not None:
        for index, (name, is_flag) in enumerate(
            zip(vocabulary.outcomes.names, vocabulary.outcomes.is_flag, strict=True)
        ):
            column = outcomes[..., index][has_event].astype(np.int8 if is_flag else np.float32)
            columns[f"outcome_{name}" if name in columns else name] = column
    return pa.table(columns)
