"""The history encoder: it maps a history to a vector whose size depends on neither N nor the history's length.

A batch of observations is `(size, users)`, so that every operation runs along long contiguous rows.
"""

import math
import warnings
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from recsimu.data.log import FeedbackLabels
from recsimu.data.log_statistics import LogStatistics
from recsimu.data.vocabulary import Histories
from recsimu.errors import InputError
from recsimu.features.block import FeatureBlock, NextEvent
from recsimu.features.builtin_blocks import DecayedSumsBlock, ProfileBlock
from recsimu.features.config import DEFAULT_ENCODER_CONFIG, EncoderConfig
from recsimu.features.embedding_layout import PROFILE_COLUMNS, SHORT_TERM_COLUMNS, STATISTICS_COLUMNS
from recsimu.features.fatigue import FATIGUE_SUM_COUNT
from recsimu.features.history_batch import HistoryBatch, PrefixBatch, SideInputs, SingleHistory, compute_feedback_codes
from recsimu.features.lockout import LOCKOUT_FEATURE_COUNT, LockoutEncoder
from recsimu.features.registry import CONTEXT_BLOCK, USER_FEATURES_BLOCK, resolve_block_classes
from recsimu.features.side_blocks import MAX_ABS_VALUE, UserFeaturesBlock
from recsimu.features.state_batch import StateBatch
from recsimu.features.transpose import copy_transposed
from recsimu.registry import RegistrySnapshot


def as_readonly_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Wrap `array`, without a copy on the CPU. It may be in read-only shared memory, so never write to the result."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.as_tensor(array, device=device)


class Observer(nn.Module):
    """A parameter-free history encoder. An observation is the concatenation of its feature blocks:

    recent_items           the last `window_length` items, newest first
    recent_feedback        their feedback codes
    positive_similarities  for the last few events, the similarity of consecutive positives
    decayed_sums           decayed sums of the embeddings of the last N events, and of their positives
    fatigue                slowly decayed sums of embeddings, weighted by similarity to the preceding items
    profile                means over the whole history
    user_features          if the fit had them: their embedding
    context                if the fit had it: the current context, and decayed sums of the past ones
    ...                    the blocks in `config.blocks`
    """

    item_embeddings: Tensor
    """`(items, columns)`"""
    short_term_embeddings: Tensor
    """`(items, SHORT_TERM_COLUMN_COUNT)` a contiguous copy of those columns."""
    context_table: Tensor | None
    """`(tokens, context_dim)`, if the fit had context."""
    repeat_weights: Tensor
    """`(repeat_decays, window_length)`"""
    similarity_clip_limits: Tensor
    """`(sums, 1, 1)` for the decayed sums and then the fatigue sums."""
    similarity_gains: Tensor
    """`(sums, 1, 1)`"""

    def __init__(
        self,
        table: Tensor,
        classes: FeedbackLabels,
        n: int,
        log_statistics: LogStatistics,
        config: EncoderConfig = DEFAULT_ENCODER_CONFIG,
        context_table: Tensor | None = None,
        user_feature_dim: int = 0,
    ) -> None:
        """`table` is `(items, columns)`. The argument `n` counts steps, whereas `self.n` counts events."""
        super().__init__()
        self.classes = classes
        self.log_statistics = log_statistics
        self.config = config
        self._n_steps = n
        self.n = min(n * log_statistics.slate_size, config.window_steps)
        self.window_length = config.get_window_length(log_statistics.slate_size)
        # A power of two, so that scaling an item index is exact.
        self.id_scale = 2.0 ** -len(table).bit_length()
        self.profile_column_count = table[:, PROFILE_COLUMNS].shape[1]
        self.register_buffer("item_embeddings", table, persistent=False)
        self.register_buffer("short_term_embeddings", table[:, SHORT_TERM_COLUMNS].contiguous(), persistent=False)
        self.register_buffer("context_table", context_table, persistent=False)
        self.context_dim = 0 if context_table is None else context_table.shape[1]
        self.user_feature_dim = user_feature_dim

        self.blocks: dict[str, FeatureBlock] = {}
        self.block_slices: dict[str, slice] = {}
        """The rows of each block in an observation."""
        self.size = 0
        block_classes = resolve_block_classes(
            config.blocks, has_user_features=user_feature_dim > 0, has_context=context_table is not None
        )
        for name, block_class in block_classes.items():
            block = block_class(self)
            self.blocks[name] = block
            self.block_slices[name] = slice(self.size, self.size + block.size)
            self.size += block.size
        self.block_modules = nn.ModuleList(self.blocks.values())

        self.items = self.block_slices["recent_items"]
        self.feedback = self.block_slices["recent_feedback"]
        self.decayed_sums = slice(self.block_slices["decayed_sums"].start, self.block_slices["fatigue"].stop)
        """The decayed sums and the fatigue sums, which have the same columns."""
        profile = self.block_slices["profile"]
        self.profile = slice(profile.start, profile.stop + user_feature_dim)
        """The inputs of a user embedding: the profile block and the user features."""
        self.user_features = slice(profile.stop, self.profile.stop)
        self.context = slice(self.profile.stop, self.profile.stop + self.context_dim)
        """The current context, with which its block starts. Like `user_features`, it may be empty."""
        self.side_inputs = slice(self.user_features.start, self.context.stop)
        self.lockout_encoder = None if config.lockout is None else LockoutEncoder(config.lockout)
        self._register_candidate_constants()
        self.to(table.device)

    def _register_candidate_constants(self) -> None:
        step_lags = torch.arange(self.window_length) / self.log_statistics.slate_size
        # A similarity to a decayed sum is at most 1 already, and needs no gain.
        ones = [1.0] * cast(DecayedSumsBlock, self.blocks["decayed_sums"]).sum_count
        fatigue_limits = self.log_statistics.fatigue_clip_limits[:FATIGUE_SUM_COUNT]
        constants = {
            "repeat_weights": torch.tensor(self.config.repeat_decays)[:, None] ** step_lags,
            "similarity_clip_limits": torch.tensor([*ones, *fatigue_limits])[:, None, None],
            "similarity_gains": torch.tensor([*ones, *self.config.fatigue_gains])[:, None, None],
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the table as a NumPy array, which Ray shares between processes. The copy is on the CPU."""
        snapshot = RegistrySnapshot() if self.config.blocks else None
        table = self.item_embeddings.cpu().numpy()
        context_table = None if self.context_table is None else self.context_table.cpu().numpy()
        arguments = self.classes, self._n_steps, self.log_statistics, self.config, context_table, self.user_feature_dim
        return _restore_observer, (snapshot, table, *arguments)

    @property
    def profile_block(self) -> ProfileBlock:
        return cast(ProfileBlock, self.blocks["profile"])

    @property
    def has_side_inputs(self) -> bool:
        return CONTEXT_BLOCK in self.blocks or USER_FEATURES_BLOCK in self.blocks

    @property
    def short_term_dim(self) -> int:
        """The number of rows in `StateBatch.short_term_features`."""
        return sum(block.short_term_dim for block in self.blocks.values())

    @property
    def item_dependent_indices(self) -> list[int]:
        """The short-term features that depend on which items were shown, rather than on feedback alone."""
        indices: list[int] = []
        offset = 0
        for block in self.blocks.values():
            indices += [offset + index for index in block.item_dependent_indices]
            offset += block.short_term_dim
        return indices

    @property
    def cross_feature_dim(self) -> int:
        """The number of rows in `CandidateFeatures.cross_features`."""
        repeat_feature_count = 2 * len(self.config.repeat_decays) + 1
        statistic_count = self.item_embeddings[:, STATISTICS_COLUMNS].shape[1]
        lockout_feature_count = 0 if self.lockout_encoder is None else LOCKOUT_FEATURE_COUNT
        return len(self.similarity_gains) + repeat_feature_count + statistic_count + lockout_feature_count

    @property
    def observation_bound(self) -> int:
        """A bound on the magnitude of every value in an observation."""
        max_abs_embedding = max(abs(extreme.item()) for extreme in self.item_embeddings.aminmax())
        # The built-in blocks hold feedback codes, or embeddings with a total weight of at most 2.
        built_in_bound = 2 * max_abs_embedding + len(self.classes)
        extra_bounds = [block.max_abs_value for block in self.blocks.values()]
        return math.ceil(max([built_in_bound, *extra_bounds]))

    def lookup_embeddings(self, items: Tensor) -> Tensor:
        """Return the rows of the item table as `(columns, *items.shape)`."""
        rows = self.item_embeddings.index_select(0, items.flatten())
        return copy_transposed(rows).view(-1, *items.shape)

    def embed_context(self, tokens: Tensor) -> Tensor:
        """From `(contexts, columns)` tokens to `(contexts, context_dim)`."""
        assert self.context_table is not None
        return embedding(tokens, self.context_table).sum(1).clamp(-MAX_ABS_VALUE, MAX_ABS_VALUE)

    def set_context_(self, state: Tensor, tokens: np.ndarray) -> None:
        """Replace the current context in `state`, `(size, users)`, with `tokens`, `(users, columns)`."""
        state[self.context] = self.embed_context(self.to_index_tensor(tokens)).T

    def to_index_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array.astype(np.int64), device=self.item_embeddings.device)

    def observe(
        self,
        histories: Histories,
        users: np.ndarray | None = None,
        ends: np.ndarray | None = None,
        sums: Tensor | None = None,
    ) -> StateBatch:
        """Encode whole histories, or prefixes of them.

        Args:
            histories: The histories, from `Vocabulary.encode`.
            users: The history of each observation. By default, every history once.
            ends: For each of `users`, the index into the flat events at which its prefix ends, exclusive.
            sums: The result of `compute_profile_sums` for the same prefixes, if the caller has it.
        """
        users = np.arange(len(histories)) if users is None else users
        ends = histories.offsets[users + 1] if ends is None else ends
        prefixes = self._select_prefixes(histories, histories.offsets[users], ends)
        if self.has_side_inputs:
            prefixes.side = self._select_side_inputs(histories, users, ends)
        return self._encode(prefixes, sums)

    def observe_histories(self, histories: Histories) -> StateBatch:
        """Encode every history at its end, as `observe` does, with a fast path for a single one."""
        if len(histories) != 1:
            return self.observe(histories)
        items = self.to_index_tensor(histories.item)
        feedback = self.to_index_tensor(histories.feedback)
        if not self.has_side_inputs:
            return self.observe_single(items, feedback)
        context = None if histories.context is None else self.to_index_tensor(histories.context)
        side = self._select_side_inputs(histories, np.arange(1), histories.offsets[1:])
        return self.observe_single(items, feedback, context, side)

    def observe_single(
        self, items: Tensor, feedback: Tensor, context: Tensor | None = None, side: SideInputs | None = None
    ) -> StateBatch:
        """Encode one history, as two `(events,)` tensors. It is faster than `observe`, and can be traced.

        `context` is `(events, columns)` tokens. It and `side` are unknown by default.
        """
        history = SingleHistory(
            items, feedback, context, window_length=self.window_length, negative_class=self.classes.negative
        )
        if self.has_side_inputs:
            history.side = side or self.create_unknown_inputs(user_count=1)
        return self._encode(history)

    def create_unknown_inputs(self, user_count: int) -> SideInputs:
        return SideInputs(
            next_context=self.item_embeddings.new_zeros((user_count, 1), dtype=torch.int64),
            user_features=self.item_embeddings.new_zeros((user_count, self.user_feature_dim)),
        )

    def compute_profiles(self, histories: Histories) -> Tensor:
        """Return `(users, profile_dim)`: the rows `profile` of each whole history's observation."""
        ends = histories.offsets[1:]
        means = self.compute_profile_means(self.compute_profile_sums(histories, histories.offsets[:-1], ends))
        if not self.user_feature_dim:
            return means
        vectors = self._select_side_inputs(histories, np.arange(len(histories)), ends).user_features
        return torch.cat(
            [means, cast(UserFeaturesBlock, self.blocks[USER_FEATURES_BLOCK]).clip_vectors(vectors.T).T], 1
        )

    def compute_profile_sums(self, histories: Histories, starts: np.ndarray, ends: np.ndarray) -> Tensor:
        """Return `(*ends.shape, profile_size - 1)` sums over the flat events `starts[i]:ends[..., i]`."""
        return self.profile_block.compute_sums(self, self._select_prefixes(histories, starts, ends))

    def compute_profile_means(self, sums: Tensor) -> Tensor:
        """From `(users, profile_size - 1)` sums to `(users, profile_size)`. The last column is the prior's weight."""
        return self.profile_block.compute_means(sums)

    def update_state_(self, state: Tensor, items: Tensor, feedback: Tensor, embeddings: Tensor | None = None) -> None:
        """Advance `state`, `(size, users)`, in place by one event for each user. The cost does not depend on N.

        `items` and `feedback` are `(users,)`. `embeddings` is `lookup_embeddings(items)`, if the caller has it.
        """
        event = self._create_event(state, items, feedback, embeddings)
        # In reverse, so that a block reads the blocks before it as they were before the event.
        for name, block in reversed(self.blocks.items()):
            values = state[self.block_slices[name]]
            updated_values = block.update_values(self, values, event)
            if torch.jit.is_tracing():
                # The tracer records an assignment to a slice, but not `copy_` on an earlier view.
                state[self.block_slices[name]] = updated_values
            elif updated_values is not values:
                # This returns at once if `updated_values` is a view of the same memory.
                values.copy_(updated_values)

    def compute_next_state(self, state: Tensor, items: Tensor, feedback: Tensor, embeddings: Tensor) -> Tensor:
        """The out-of-place form of `update_state_`, whose trace would have slow scatter operations."""
        event = self._create_event(state, items, feedback, embeddings)
        block_values = [
            block.update_values(self, event.previous.get_block_values(name).clone(), event)
            for name, block in self.blocks.items()
        ]
        return torch.cat(block_values)

    def _create_event(self, state: Tensor, items: Tensor, feedback: Tensor, embeddings: Tensor | None) -> NextEvent:
        return NextEvent(
            items=items,
            feedback=feedback,
            codes=compute_feedback_codes(feedback.float(), self.classes.negative),
            embeddings=self.lookup_embeddings(items) if embeddings is None else embeddings,
            previous=StateBatch(self, state),
        )

    def _select_prefixes(self, histories: Histories, starts: np.ndarray, ends: np.ndarray) -> PrefixBatch:
        return PrefixBatch(
            histories,
            starts,
            ends,
            device=self.item_embeddings.device,
            window_length=self.window_length,
            negative_class=self.classes.negative,
        )

    def _select_side_inputs(self, histories: Histories, users: np.ndarray, ends: np.ndarray) -> SideInputs:
        side = self.create_unknown_inputs(len(users))
        if (tokens := histories.get_next_context(users, ends)) is not None:
            side = side._replace(next_context=self.to_index_tensor(tokens))
        if histories.user_features is not None:
            side = side._replace(user_features=self.item_embeddings.new_tensor(histories.user_features[users]))
        return side

    def _encode(self, histories: HistoryBatch, profile_sums: Tensor | None = None) -> StateBatch:
        block_values = []
        for name, block in self.blocks.items():
            if block is self.profile_block and profile_sums is not None:
                values = self.compute_profile_means(profile_sums).T
            else:
                values = block.encode_histories(self, histories)
            if values.dim() != 2 or len(values) != block.size or values.dtype != torch.float32:
                raise InputError(
                    f"encode_histories of the feature block {name!r} must return float32 with the shape "
                    f"({block.size}, users), but returned {values.dtype} with the shape {tuple(values.shape)}."
                )
            block_values.append(values)
        return StateBatch(self, torch.cat(block_values))


def _restore_observer(
    snapshot: RegistrySnapshot | None,
    table: np.ndarray,
    classes: FeedbackLabels,
    n: int,
    log_statistics: LogStatistics,
    config: EncoderConfig,
    context_table: np.ndarray | None = None,
    user_feature_dim: int = 0,
) -> Observer:
    """Unpickling `snapshot` has registered the blocks that `config` names."""
    item_table = as_readonly_tensor(table, torch.device("cpu"))
    context_tensor = None if context_table is None else torch.tensor(context_table)
    return Observer(item_table, classes, n, log_statistics, config, context_tensor, user_feature_dim)
