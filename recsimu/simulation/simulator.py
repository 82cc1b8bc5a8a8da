"""A fitted user simulator: prediction on logs, statistics of the training log, and serialization."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsimu.data.log import Log, concatenate_ranges
from recsimu.data.metrics import MetricWeights, Weights
from recsimu.data.rules import Rules
from recsimu.features.exposure import ExposureModel
from recsimu.features.observer import Observer
from recsimu.features.outcome_history import OutcomeHistory
from recsimu.features.state_batch import StateBatch
from recsimu.models.bundle import ModelBundle
from recsimu.models.outcome_model import compute_expected_metrics
from recsimu.models.selection import compute_user_logits, correct_probabilities
from recsimu.models.slate_choice import compute_positive_logits, replace_positive_probability
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.eligibility import apply_rules
from recsimu.simulation.initial_states import InitialStateSampler, UserSplit
from recsimu.simulation.logged_rewards import LoggedRewards
from recsimu.simulation.seen_items import SeenItemIndex, count_pair_impressions
from recsimu.simulation.unknown_items import warn_of_unknown_items
from recsimu.storage import artifacts
from recsimu.training.batches import split_into_chunks

EVENT_CHUNK_SIZE = 8192
EXPOSURE_USERS_KEY = "exposure.users"
EXPOSURE_ITEMS_KEY = "exposure.items"


@dataclass(frozen=True, eq=False)
class Simulator:
    """An ensemble of discriminators, a generator, and the logged histories that episodes start from."""

    fitted: ModelBundle
    initial_states: InitialStateSampler
    examples: int
    """The number of training examples processed, summed over the ensemble members."""
    exposure: ExposureModel

    @property
    def observer(self) -> Observer:
        return self.fitted.observer

    @property
    def item_ids(self) -> list[str]:
        """The catalog, in the order of the environment's `Discrete` actions."""
        return self.fitted.vocabulary.ids.to_pylist()

    def get_member_slice(self, user_split: UserSplit) -> slice:
        """Agents train on the first half of the ensemble and are evaluated on the second. A lone member does both."""
        member_count = self.fitted.model.discriminator.members
        if user_split == "test":
            return slice(member_count // 2, member_count)
        return slice(0, max(member_count // 2, 1))

    @cached_property
    def profiles(self) -> Tensor:
        """(users, profile) the long-term profile over each user's whole logged history."""
        histories = self.initial_states.histories
        chunks = split_into_chunks(histories, np.arange(len(histories)))
        return torch.cat([self.observer.compute_profiles(histories.select_users(users)) for users in chunks])

    @cached_property
    def outcome_user_embeddings(self) -> Tensor:
        """(users, members, dim) the outcome model's embedding of each user's whole logged history."""
        model = self.fitted.outcome_model
        assert model is not None
        histories = self.initial_states.histories
        embeddings = []
        for users in split_into_chunks(histories, np.arange(len(histories))):
            history = OutcomeHistory(histories.select_users(users), self.fitted.vocabulary, model.config.history)
            profiles = self.profiles[self.observer.to_index_tensor(users)].T
            embeddings.append(model.embed_users(profiles, history.summarize_all_events(np.arange(len(users)))))
        return torch.cat(embeddings, 2).permute(2, 0, 1).contiguous()

    @property
    def logged_rewards(self) -> LoggedRewards:
        return self.get_logged_rewards(self.fitted.reward_weights)

    @cached_property
    def _logged_rewards_by_weights(self) -> dict[MetricWeights, LoggedRewards]:
        return {}

    def get_logged_rewards(self, weights: MetricWeights) -> LoggedRewards:
        if weights not in self._logged_rewards_by_weights:
            self._logged_rewards_by_weights[weights] = LoggedRewards(
                self.initial_states,
                event_rewards=self.fitted.vocabulary.compute_event_rewards(self.initial_states.histories, weights),
                slate_size=self.fitted.log_statistics.slate_size,
                has_sessions=self.fitted.log_statistics.has_sessions,
                negative_class=None if self.fitted.slate_choice is None else self.fitted.vocabulary.classes.negative,
            )
        return self._logged_rewards_by_weights[weights]

    @cached_property
    def seen_items(self) -> SeenItemIndex:
        return SeenItemIndex(self.initial_states.histories, len(self.fitted.vocabulary))

    @cached_property
    def repeat_event_counts(self) -> np.ndarray:
        """(window_length + 1,) at index i, the logged events that followed at least i impressions of their item."""
        length = self.observer.window_length + 1
        impression_counts = count_pair_impressions(self.initial_states.histories, len(self.fitted.vocabulary))
        pair_histogram = np.bincount(impression_counts, minlength=length + 1)[1:]
        # The first suffix sum counts the events with exactly i earlier impressions, and the second with at least i.
        return pair_histogram[::-1].cumsum().cumsum()[::-1][:length].astype(np.float32)

    def predict_proba(self, log: Log, events: np.ndarray | None = None, items: np.ndarray | None = None) -> np.ndarray:
        """Return (events, classes) feedback probabilities, each from the user's earlier events only.

        `events` is a mask of the events to predict. `items`, (samples, log.events) rows of the vocabulary, replace
        the logged item, and the result is then the mean over the samples. Events that `log` marks as random are
        predicted as forced, and the others as chosen by the logging policy. Competing items are predicted within their
        whole logged slate, whatever `events` selects of it.
        """
        return self._predict_events(log, events, items, with_outcomes=False)

    def predict_metrics(
        self, log: Log, events: np.ndarray | None = None, items: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (events, metrics): the result of `predict_proba`, then the expected value of each outcome."""
        return self._predict_events(log, events, items, with_outcomes=True)

    @limit_threads()
    def _predict_events(
        self, log: Log, events: np.ndarray | None, items: np.ndarray | None, *, with_outcomes: bool
    ) -> np.ndarray:
        vocabulary = self.fitted.vocabulary
        outcome_model = self.fitted.outcome_model if with_outcomes else None
        histories = vocabulary.encode_log(log)
        slate_positions = np.zeros(log.events, np.int16) if log.slot is None else log.slot
        column_count = len(vocabulary.reward_weights.names if with_outcomes else vocabulary.classes)
        predictions = [np.zeros((0, column_count), np.float32)]
        for users in split_into_chunks(histories, np.arange(log.users)):
            chunk = histories.select_users(users)
            event_users = chunk.get_event_users()
            log_rows = concatenate_ranges(log.offsets[users], histories.lengths[users])
            requested = np.arange(len(log_rows)) if events is None else np.flatnonzero(events[log_rows])
            for block, is_requested in self._split_into_blocks(requested, slate_positions[log_rows]):
                positions = slate_positions[log_rows[block]]
                # All events of a slate are predicted from the state before its first.
                state_batch = self.observer.observe(chunk, event_users[block], block - positions)
                block_items = chunk.item[None, block] if items is None else items[:, log_rows[block]]
                is_forced = None if log.is_random is None else log.is_random[log_rows[block]]
                outcome_user_embedding = None
                if outcome_model is not None:
                    lengths = block - positions - chunk.offsets[event_users[block]]
                    history = OutcomeHistory(chunk, vocabulary, outcome_model.config.history)
                    features = history.summarize_earlier_events(event_users[block], lengths)
                    outcome_user_embedding = outcome_model.embed_users(state_batch.profile, features)
                predictions.append(
                    self._predict_block(state_batch, block_items, positions, is_forced, outcome_user_embedding)[
                        is_requested
                    ]
                )
        return np.concatenate(predictions)

    def _split_into_blocks(self, requested: np.ndarray, slots: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of events to predict together, with the mask of the `requested` ones among them."""
        if self.fitted.slate_choice is None:
            events = unit_starts = requested
        else:
            event_starts = np.arange(len(slots)) - slots
            events = np.flatnonzero(np.isin(event_starts, event_starts[requested]))
            unit_starts = event_starts[events]
        bounds = np.unique(np.searchsorted(unit_starts, unit_starts[::EVENT_CHUNK_SIZE]))
        for block in np.split(events, bounds)[1:]:
            yield block, np.isin(block, requested)

    def _predict_block(
        self,
        state_batch: StateBatch,
        items: np.ndarray,
        positions: np.ndarray,
        is_forced: np.ndarray | None,
        outcome_user_embedding: Tensor | None,
    ) -> np.ndarray:
        """Return (events, classes or metrics), averaged over members and over `items`, (samples, events)."""
        discriminator = self.fitted.model.discriminator
        slate_size = self.fitted.log_statistics.slate_size
        slot = self.observer.to_index_tensor(np.minimum(positions, slate_size - 1))[None] if slate_size > 1 else None
        encoded = discriminator.encode(discriminator.build_context(state_batch))
        candidates = state_batch.compute_candidate_features(self.observer.to_index_tensor(items))
        probabilities = discriminator.predict_proba(encoded, candidates, slot)
        selection = self.fitted.active_selection
        features = outcome_means = None
        if selection is not None and is_forced is not None:
            features = self.fitted.exposure_estimator.describe_logged_candidates(state_batch, candidates)
            features *= features.new_tensor(is_forced)
            probabilities = correct_probabilities(
                probabilities, features, selection.serving.coefficients, selection.evidence.max_shifts
            )
        if self.fitted.slate_choice is not None:
            negative = self.fitted.vocabulary.classes.negative
            logits = compute_positive_logits(probabilities, negative)
            user_logits = compute_user_logits(self.observer, state_batch.profile)
            marginals = self.fitted.slate_choice.predict_ragged(logits, user_logits, positions)
            probabilities = replace_positive_probability(probabilities, marginals, negative)
        if self.fitted.outcome_model is not None and outcome_user_embedding is not None:
            outcome_means = self.fitted.outcome_model.predict_outcomes(
                outcome_user_embedding, state_batch.context, candidates.embeddings, pair_features=features
            ).means
        return compute_expected_metrics(probabilities, outcome_means).mean((0, 2)).T.cpu().numpy()

    def predict(self, log: Log) -> pa.Table:
        """Return one row per event, with the columns user, position, item, feedback, p_<class>, expected_<outcome>."""
        vocabulary = self.fitted.vocabulary
        hint = f"They are predicted as new items. The simulator's ids are like {vocabulary.ids[0].as_py()!r}."
        warn_of_unknown_items(vocabulary.encode_events(log).item, "log", hint)
        columns = {
            "user": log.user_ids.take(log.get_event_users()),
            "position": log.get_event_positions(),
            "item": log.item_ids.take(log.item),
            "feedback": pa.array(log.classes.names).take(log.feedback),
        }
        names = [f"p_{name}" for name in vocabulary.classes.names]
        names += [f"expected_{name}" for name in vocabulary.outcome_names]
        return pa.table(columns | dict(zip(names, self.predict_metrics(log).T, strict=True)))

    def with_reward(self, weights: Weights) -> Simulator:
        """Return a copy, without refitting, whose reward is the weighted sum of the metrics that `weights` names."""
        fitted = self.fitted.with_reward(weights)
        if fitted is self.fitted:
            return self
        histories = self.initial_states.histories
        event_rewards = fitted.vocabulary.compute_event_rewards(histories)
        item_reward_totals = np.bincount(histories.item, event_rewards, len(fitted.vocabulary))
        return replace(self, fitted=replace(fitted, item_reward_totals=item_reward_totals))

    def with_rules(self, rules: Rules | None = None, allowed: Iterable[str] | None = None) -> Simulator:
        """Return a simulator with `rules` in place of its own, narrowed to the `allowed` ids. None changes nothing."""
        fitted = apply_rules(self.fitted, rules, allowed)
        return self if fitted is self.fitted else replace(self, fitted=fitted)

    def with_items(self, source: Any, encoding: str | None = None) -> Simulator:
        """Return a copy whose catalog also has the new items of a feature table, without refitting."""
        fitted = self.fitted.with_items(source, encoding)
        exposure = self.exposure.with_new_items(len(fitted.vocabulary) - len(self.fitted.vocabulary))
        return replace(self, fitted=fitted, exposure=exposure)

    def save(self, directory: artifacts.PathLike) -> None:
        metadata, ids, arrays = self.fitted.to_artifact()
        metadata["examples"] = self.examples
        arrays |= self.initial_states.to_arrays()
        arrays |= {EXPOSURE_USERS_KEY: self.exposure.users, EXPOSURE_ITEMS_KEY: self.exposure.items}
        artifacts.save_artifact(directory, "simulator", metadata, ids, arrays)


def load_simulator(directory: artifacts.PathLike, device: str = "cpu") -> Simulator:
    with artifacts.open_artifact(directory, "simulator") as (metadata, ids, arrays):
        return Simulator(
            fitted=ModelBundle.from_artifact(metadata, ids, arrays, device),
            initial_states=InitialStateSampler.from_arrays(arrays),
            examples=metadata["examples"],
            exposure=ExposureModel(arrays[EXPOSURE_USERS_KEY], arrays[EXPOSURE_ITEMS_KEY]),
        )


def as_simulator(simulator: Simulator | artifacts.PathLike, device: str = "cpu") -> Simulator:
    """Return `simulator` itself, or load it if it is a directory."""
    return simulator if isinstance(simulator, Simulator) else load_simulator(simulator, device)
