"""The Gymnasium spaces of a simulator, and the conversion of actions to items."""

from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from recsimu.errors import InputError
from recsimu.features.embedding_layout import UNIT_EMBEDDING_DIM
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.simulation.slate_builder import Slates, build_slates, get_ranking_length

ActionType = Literal["item", "embedding"]


def build_observation_space(fitted: ModelBundle) -> spaces.Box:
    bound = fitted.observer.observation_bound
    return spaces.Box(-bound, bound, (fitted.observer.size,), np.float32)


def build_action_space(fitted: ModelBundle, action: ActionType) -> spaces.Space:
    if action == "embedding":
        return spaces.Box(-1.0, 1.0, (UNIT_EMBEDDING_DIM,), np.float32)
    if action != "item":
        raise InputError(f"action must be 'item' or 'embedding', not {action!r}.")
    item_count = len(fitted.vocabulary.ids)
    slate_size = fitted.log_statistics.slate_size
    return spaces.Discrete(item_count) if slate_size == 1 else spaces.MultiDiscrete([item_count] * slate_size)


def build_masked_observation_space(fitted: ModelBundle) -> spaces.Dict:
    """Return the space of RLlib's `ActionMaskingTorchRLModule`."""
    mask_size = len(fitted.vocabulary.ids) * fitted.log_statistics.slate_size
    return spaces.Dict(action_mask=spaces.Box(0, 1, (mask_size,)), observations=build_observation_space(fitted))


def flag_eligible_actions(fitted: ModelBundle, action_mask: ActionMask, user_count: int) -> np.ndarray:
    """Return (users, slate * items): for each slate position, whether each item action is eligible at the first."""
    is_eligible = action_mask.flag_available(user_count, fitted.is_known_item)
    if (caps := action_mask.caps) is not None:
        is_eligible = is_eligible & ~caps.flag_capped_catalog()
    return np.tile(is_eligible[:, 1:].cpu().numpy(), fitted.log_statistics.slate_size)


def decode_item_actions(fitted: ModelBundle, actions: np.ndarray, user_count: int) -> np.ndarray:
    """Return the (slate, users) vocabulary rows of `actions`, which index `Simulator.item_ids`."""
    item_count = len(fitted.vocabulary.ids)
    slate_size = fitted.log_statistics.slate_size
    if actions.dtype.kind not in "iu" or actions.size != user_count * slate_size:
        raise InputError(
            f"actions must hold {slate_size} integer(s) for each of {user_count} user(s), "
            f"not dtype {actions.dtype} and shape {actions.shape}."
        )
    is_invalid = (actions < 0) | (actions >= item_count)
    if np.count_nonzero(is_invalid):
        raise InputError(f"actions must be from 0 to {item_count - 1}, not {actions[is_invalid][0]}.")
    return actions.reshape(user_count, slate_size).T.astype(np.int64, order="C") + 1


def find_nearest_items(fitted: ModelBundle, actions: np.ndarray, user_count: int, action_mask: ActionMask) -> Tensor:
    """Return (users, slate) the unmasked items whose unit embeddings have the largest inner products with `actions`."""
    if actions.size != user_count * UNIT_EMBEDDING_DIM:
        raise InputError(
            f"actions must hold {UNIT_EMBEDDING_DIM} numbers for each of {user_count} user(s), "
            f"not shape {actions.shape}."
        )
    if not np.isfinite(actions).all():
        raise InputError(f"actions must be finite, not {actions[~np.isfinite(actions)][0]}.")
    index = fitted.index
    keys = fitted.unit_embedding_keys
    slate_size = fitted.log_statistics.slate_size

    def search_block(block_mask: ActionMask, queries: Tensor) -> Tensor:
        scores = index.score_items(queries, keys, block_mask)
        count = get_ranking_length(slate_size, block_mask)
        items = index.items[index.select_top_positions(scores, count)]
        ranking = Slates.from_scores(items, torch.zeros_like(items, dtype=scores.dtype))
        return build_slates(fitted, ranking, block_mask, slate_size).items

    queries = keys.new_tensor(actions.reshape(user_count, UNIT_EMBEDDING_DIM)).T
    return action_mask.search(search_block, queries, scores_per_user=len(index.items))
