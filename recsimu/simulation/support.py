"""How far an action lies outside the support of the log."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.state_batch import StateBatch
from recsimu.models.base import SampledItems
from recsimu.models.bundle import ModelBundle
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.simulator import Simulator

HALF_SUPPORT_EVENT_COUNT = 20.0
"""An action with this many similar events in the log scores 0.5."""
SAMPLE_COUNT = 128
"""The number of sampled items that estimate the generator's normalizer."""


class Support(NamedTuple):
    out_of_support_scores: np.ndarray
    """(slate, users) from 0, where the log has many similar events, to 1, where it has none."""
    impression_counts: np.ndarray
    """(slate, users) how often each item occurs in its user's history window."""


def compute_support(episode_batch: EpisodeBatch, items: np.ndarray, random: torch.Generator) -> Support:
    """Compare the (slate, users) `items` with the log. NO_ITEM counts as an unknown item.

    The number of similar events is the minimum of three counts: the item's expected impressions under the logging
    policy if all users were in this state, the item's logged events, and the logged events with at least as many
    earlier impressions of their item.
    """
    simulator = episode_batch.simulator
    fitted = episode_batch.fitted
    items = np.maximum(items, PADDING_INDEX)
    sampled_items = fitted.negative_sampler(SAMPLE_COUNT, random)
    outputs = episode_batch.executor.run_function(
        key=("support", episode_batch.size),
        function=partial(_describe_actions, fitted, random),
        state=episode_batch.state,
        items=items.astype(np.int64, copy=False),
        sampled_items=sampled_items.items,
        log_weight=sampled_items.log_weight,
    )
    expected_impressions = outputs["propensity"].cpu().numpy() * len(simulator.initial_states.item)
    item_event_count = fitted.counts[items].astype(np.float32)
    impression_counts = outputs["impression_count"].cpu().numpy()
    repeat_event_count = simulator.repeat_event_counts[impression_counts]
    similar_event_count = np.minimum.reduce([expected_impressions, item_event_count, repeat_event_count])
    return Support(HALF_SUPPORT_EVENT_COUNT / (HALF_SUPPORT_EVENT_COUNT + similar_event_count), impression_counts)


def compute_excess_repeat_fraction(simulator: Simulator, repeat_histogram: np.ndarray) -> float:
    """Return the fraction of a policy's actions that are repeats beyond those of the log.

    `repeat_histogram` has the weight of the actions by `Support.impression_counts`. The result is the largest excess
    of its tail over the log's: a one-sided Kolmogorov distance.
    """
    tail_fractions = repeat_histogram[::-1].cumsum()[::-1] / repeat_histogram.sum()
    logged_counts = simulator.repeat_event_counts
    return max(float((tail_fractions - logged_counts / logged_counts[0]).max()), 0.0)


def _describe_actions(
    fitted: ModelBundle,
    random: torch.Generator,
    *,
    state: Tensor,
    items: Tensor,
    sampled_items: Tensor,
    log_weight: Tensor,
) -> dict[str, Tensor]:
    """Return the generator's probability of `items`, and their impressions in the history window."""
    state_batch = StateBatch(fitted.observer, state)
    sample = SampledItems(sampled_items, log_weight, random)
    return {
        "propensity": fitted.model.generator.compute_log_probabilities(state_batch, items, sample).exp(),
        "impression_count": state_batch.match_history(items).sum(0).long(),
    }
