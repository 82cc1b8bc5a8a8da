"""What a simulator shares with every policy made from it: item ids, the history encoder and the networks.

It holds no user history. docs/format.md lists the stored keys.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsimu.data.context import ContextColumn, ContextVocabulary
from recsimu.data.item_calendar import ItemCalendar
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import FeedbackLabels
from recsimu.data.log_statistics import LogStatistics
from recsimu.data.metrics import MetricStatistics, MetricWeights, Weights
from recsimu.data.outcomes import OutcomeVocabulary
from recsimu.data.rules import Rules
from recsimu.data.schema import LogSchema, ReadOptions
from recsimu.data.user_embedding import UserFeatureEmbedding
from recsimu.data.vocabulary import PADDING_INDEX, Vocabulary
from recsimu.errors import InputError
from recsimu.features.cold_start import ColdStartRegressor, build_token_matrix
from recsimu.features.config import EncoderConfig
from recsimu.features.embedding_layout import UNIT_EMBEDDING
from recsimu.features.observer import Observer, as_readonly_tensor
from recsimu.ingest.item_features import read_categories, read_items
from recsimu.models.base import NegativeSampler
from recsimu.models.candidate_index import CandidateIndex
from recsimu.models.encoded_rules import EncodedRules
from recsimu.models.error_model import ErrorModel
from recsimu.models.gan import RecSimu, resolve_device
from recsimu.models.generator import SoftmaxGenerator
from recsimu.models.outcome_model import OutcomeConfig, OutcomeModel
from recsimu.models.registry import MODELS
from recsimu.models.selection import ExposureEstimator, SelectionModel
from recsimu.models.slate_choice import SlateChoiceModel
from recsimu.models.weights import export_weights, load_weights
from recsimu.registry import RegistrySnapshot
from recsimu.settings import Settings

type PackedBundle = tuple[dict[str, Any], pa.Array, dict[str, np.ndarray]]
"""JSON metadata, item ids and named arrays."""

ITEM_EMBEDDINGS_KEY = "items.embeddings"
ITEM_COUNTS_KEY = "items.counts"
ITEM_REWARD_TOTALS_KEY = "items.reward_totals"
COLD_START_WEIGHTS_KEY = "cold_start.weights"
CONTEXT_TABLE_KEY = "context.table"
USER_FEATURE_WEIGHTS_KEY = "user_features.weights"
MODEL_PREFIX = "model"
OUTCOME_MODEL_PREFIX = "outcome_model"

# Each table maps a field to its stored key. When a field is renamed, only the left side changes.
FEEDBACK_LABEL_KEYS = {"names": "names", "rewards": "rewards", "negative": "negative"}
LOG_STATISTICS_KEYS = {
    "class_frequencies": "class_frequencies",
    "fatigue_clip_limits": "fatigue_clip_limits",
    "history_length_p99": "history_length_p99",
    "slate_size": "slate_size",
    "has_sessions": "has_sessions",
    "has_repeats": "has_repeats",
    "repeat_budget": "repeat_budget",
    "max_recent_impressions": "max_recent_impressions",
}


@dataclass(frozen=True, eq=False)
class ModelBundle:
    vocabulary: Vocabulary
    observer: Observer
    model: RecSimu
    log_statistics: LogStatistics
    settings: Settings
    counts: np.ndarray
    """`(items,)` numbers of training events."""
    item_reward_totals: np.ndarray
    """`(items,)` sums of their rewards."""
    reading: LogSchema | None
    """How the log was parsed, if it was read from a table."""
    titles: list[str] | None = None
    """One for each id of the vocabulary, if the item features had titles."""
    cold_start_regressor: ColdStartRegressor | None = None
    """None unless the fit had item features."""
    selection: SelectionModel | None = None
    """None for the paper's model and for format 1, which do not correct selection bias."""
    error_model: ErrorModel = field(default_factory=ErrorModel)
    outcome_model: OutcomeModel | None = None
    """None unless the fit had outcomes."""
    rules: Rules = field(default_factory=Rules)
    """A simulator enforces them, and the policies that are built on this bundle obey them."""
    slate_choice: SlateChoiceModel | None = None
    """None if the items of a slate are independent, and its size does not matter."""
    calendar: ItemCalendar | None = None
    """None unless the log's times show that an item left the catalog."""

    @property
    def reward_weights(self) -> MetricWeights:
        return self.vocabulary.reward_weights

    @cached_property
    def is_in_stock(self) -> np.ndarray | None:
        """`(items,)` the default of a request's `allowed`. None if no item left, or if the rules list the stock."""
        if self.calendar is None or self.rules.allowed is not None:
            return None
        return ~self.calendar.is_departed & self.is_known_item.cpu().numpy()

    @cached_property
    def rewards(self) -> Tensor:
        """`(classes,)` the weights of the feedback classes in the reward."""
        device = self.observer.item_embeddings.device
        return torch.tensor(self.vocabulary.classes.rewards, dtype=torch.float32, device=device)

    @cached_property
    def outcome_rewards(self) -> Tensor:
        """`(outcomes,)` their weights in the reward."""
        return self.rewards.new_tensor(list(self.reward_weights.outcome_weights.values()))

    @cached_property
    def metric_statistics(self) -> MetricStatistics:
        frequencies = np.array(self.log_statistics.class_frequencies)
        if (outcomes := self.vocabulary.outcomes) is None:
            empty = np.zeros((len(frequencies), 0))
            return MetricStatistics(frequencies, outcome_means=empty, outcome_products=empty[:0], outcome_limits=empty)
        return MetricStatistics(frequencies, *map(np.array, (outcomes.class_means, outcomes.products, outcomes.limits)))

    @cached_property
    def reward_std(self) -> float:
        """The standard deviation of one logged event's reward."""
        return self.metric_statistics.compute_std(self.reward_weights)

    def compute_calibration_error(self, weights: MetricWeights) -> float:
        """Return `ErrorModel.calibration_error` for any reward. The errors of its metrics are taken to add up."""
        if weights == self.reward_weights or not self.error_model.metric_errors:
            return self.error_model.calibration_error
        error = float(np.abs(weights.values) @ self.error_model.metric_errors)
        return error / (self.metric_statistics.compute_std(weights) or 1.0)

    def with_reward(self, weights: Weights) -> ModelBundle:
        """Return a bundle with the same networks, whose policies predict, retrieve by and maximize another reward."""
        weights = self.reward_weights.with_weights(weights)
        if weights == self.reward_weights:
            return self
        error_model = self.error_model.model_copy(update={"calibration_error": self.compute_calibration_error(weights)})
        return replace(self, vocabulary=self.vocabulary.with_reward(weights), error_model=error_model)

    @cached_property
    def item_counts(self) -> Tensor:
        return self.observer.to_index_tensor(self.counts)

    @cached_property
    def is_known_item(self) -> Tensor:
        """`(items,)` False only at PADDING_INDEX."""
        return torch.arange(len(self.vocabulary), device=self.rewards.device) != PADDING_INDEX

    @cached_property
    def item_reward_ranks(self) -> Tensor:
        """`(items,)` floats from 1 upwards that are ordered, and tied, as `item_reward_totals` are."""
        _, ranks = self.rewards.new_tensor(self.item_reward_totals).unique(return_inverse=True)
        return ranks.float() + 1

    @cached_property
    def encoded_rules(self) -> EncodedRules:
        return EncodedRules(self.rules, self.vocabulary, self.rewards.device)

    @cached_property
    def negative_sampler(self) -> NegativeSampler:
        return NegativeSampler(self.observer, self.item_counts)

    @cached_property
    def exposure_estimator(self) -> ExposureEstimator:
        generator = self.model.generator
        assert self.selection is not None and isinstance(generator, SoftmaxGenerator)
        history_length = self.selection.evidence.mean_history_length
        return ExposureEstimator(generator, self.observer, self.negative_sampler, history_length)

    @property
    def active_selection(self) -> SelectionModel | None:
        """The selection model, if it changes any prediction."""
        return None if self.selection is None or self.selection.is_identity else self.selection

    @cached_property
    def index(self) -> CandidateIndex:
        """In a catalog that exceeds the index, the items that `rules` allow come first."""
        priorities = self.counts
        if (is_forbidden := self.encoded_rules.is_forbidden) is not None:
            priorities = np.where(is_forbidden.cpu().numpy(), -1, priorities)
        return CandidateIndex(self.observer.item_embeddings, priorities)

    @cached_property
    def unit_embedding_keys(self) -> Tensor:
        """The keys of `index` in the space of `Box` actions."""
        return self.index.build_keys(self.observer.lookup_embeddings(self.index.items)[UNIT_EMBEDDING])

    def has_same_encoding(self, other: ModelBundle) -> bool:
        """Return whether both bundles have the same item indices, metrics, observations and repeat rule."""
        return self is other or (
            self.reward_weights.names == other.reward_weights.names
            and self.vocabulary.classes.negative == other.vocabulary.classes.negative
            and self.settings.n == other.settings.n
            and self.observer.config == other.observer.config
            and self.log_statistics == other.log_statistics
            and self.vocabulary.ids.equals(other.vocabulary.ids)
            and torch.equal(self.observer.item_embeddings.cpu(), other.observer.item_embeddings.cpu())
            and self._has_same_side_inputs(other)
        )

    def _has_same_side_inputs(self, other: ModelBundle) -> bool:
        metadata, arrays = self._pack_side_inputs()
        other_metadata, other_arrays = other._pack_side_inputs()
        return metadata == other_metadata and all(np.array_equal(arrays[key], other_arrays[key]) for key in arrays)

    def _pack_side_inputs(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the metadata and the arrays that encode the context and the user features."""
        metadata: dict[str, Any] = {"context": None, "user_feature_names": None}
        arrays = {}
        if self.vocabulary.context is not None and self.observer.context_table is not None:
            metadata["context"] = [column.model_dump(mode="json") for column in self.vocabulary.context.columns]
            arrays[CONTEXT_TABLE_KEY] = self.observer.context_table.cpu().numpy()
        if self.vocabulary.user_embedding is not None:
            metadata["user_feature_names"] = self.vocabulary.user_embedding.names
            arrays[USER_FEATURE_WEIGHTS_KEY] = self.vocabulary.user_embedding.weights
        return metadata, arrays

    def compute_expected_reward[Array: (Tensor, np.ndarray)](
        self, probabilities: Array, outcome_means: Array | None = None
    ) -> Array:
        """Map `(members, classes, ...)` probabilities to `(members, ...)` expected rewards.

        A reward with outcomes also needs `OutcomePrediction.means`, `(members, classes, outcomes, ...)`.
        """

        def weigh_metrics(weights: Tensor, metrics: Array) -> Array:
            row = weights if isinstance(metrics, Tensor) else weights.cpu().numpy()
            member_count, metric_count, *other_dims = metrics.shape
            return (row @ metrics.reshape(member_count, metric_count, -1)).reshape(member_count, *other_dims)

        rewards = weigh_metrics(self.rewards, probabilities)
        if not self.reward_weights.uses_outcomes:
            return rewards
        assert outcome_means is not None
        return rewards + weigh_metrics(self.outcome_rewards, (probabilities[:, :, None] * outcome_means).sum(1))

    def with_rules(self, rules: Rules) -> ModelBundle:
        """Return a copy with these `rules`, which shares the networks."""
        if rules == self.rules:
            return self
        bundle = replace(self, rules=rules)
        bundle.encoded_rules  # noqa: B018  (raises an InputError if the rules do not match the catalog)
        return bundle

    def with_items(self, source: Any, encoding: str | None = None) -> ModelBundle:
        """Return a copy that also has the new items of the feature table `source`. Known items are unchanged."""
        regressor = self.cold_start_regressor
        if regressor is None:
            raise InputError(
                "New items are embedded from their features, and this fit had none. Fit again with --items."
            )
        item_column = self.reading.roles.item if self.reading else None
        options = self.reading.options if self.reading else ReadOptions()
        read_options: dict[str, Any] = {
            "item": item_column,
            "encoding": encoding,
            "delimiter": options.delimiter,
            "columns": options.item_columns,
        }
        items = read_items(source, names=regressor.names, **read_options)
        vocabulary = self.vocabulary.with_ids(items.ids)
        new_ids = vocabulary.ids[len(self.vocabulary.ids) :]
        tokens = build_token_matrix(items, vocabulary)[len(self.vocabulary) :]
        if len(new_ids) and not tokens.nnz:
            examples = ", ".join(regressor.names[:3])
            raise InputError(f"The new items have none of the features that the fit knew, such as {examples}.")

        metadata, _, arrays = self.to_artifact()
        arrays[ITEM_EMBEDDINGS_KEY] = np.vstack([arrays[ITEM_EMBEDDINGS_KEY], regressor.predict_embeddings(tokens)])
        for key in (ITEM_COUNTS_KEY, ITEM_REWARD_TOTALS_KEY):
            arrays[key] = np.pad(arrays[key], (0, len(new_ids)))
        if self.calendar is not None:
            arrays |= self.calendar.with_new_items(len(new_ids)).to_arrays()
        bundle = ModelBundle.from_artifact(metadata, vocabulary.ids, arrays, str(self.rewards.device))
        if self.rules.caps:
            categories = read_categories(source, *self.rules.categories, **read_options)
            bundle = bundle.with_rules(self.rules.with_categories(categories, new_ids.to_pylist()))
        if not self.titles:
            return bundle
        return replace(bundle, titles=self.titles + (lookup_titles(items, new_ids) or [""] * len(new_ids)))

    def to_artifact(self) -> PackedBundle:
        """Return the bundle in the current artifact format."""
        regressor = self.cold_start_regressor
        metadata = {
            "model": {"name": self.settings.model_name, "config": self.model.config.model_dump(mode="json")},
            "encoder": self.observer.config.model_dump(mode="json"),
            "settings": self.settings.model_dump(mode="json", by_alias=True, exclude={"device"}),
            "classes": _dump_fields(self.vocabulary.classes, FEEDBACK_LABEL_KEYS),
            "log_statistics": _dump_fields(self.log_statistics, LOG_STATISTICS_KEYS),
            "reading": None if self.reading is None else self.reading.model_dump(mode="json", by_alias=True),
            "titles": self.titles,
            "item_feature_names": None if regressor is None else regressor.names,
            "error_model": self.error_model.model_dump(mode="json"),
            "selection": None if self.selection is None else self.selection.evidence.model_dump(mode="json"),
            "outcomes": self.vocabulary.outcomes and self.vocabulary.outcomes.model_dump(mode="json"),
            "outcome_model": None if self.outcome_model is None else self.outcome_model.config.model_dump(mode="json"),
        }
        arrays = {
            ITEM_EMBEDDINGS_KEY: self.observer.item_embeddings.cpu().numpy(),
            ITEM_COUNTS_KEY: self.counts,
            ITEM_REWARD_TOTALS_KEY: self.item_reward_totals,
            **export_weights(self.model, MODEL_PREFIX),
        }
        if self.rules:
            metadata["rules"] = self.rules.to_metadata()
        if regressor is not None:
            arrays[COLD_START_WEIGHTS_KEY] = regressor.weights
        if self.selection is not None:
            arrays |= self.selection.to_arrays()
        if self.outcome_model is not None:
            arrays |= export_weights(self.outcome_model, OUTCOME_MODEL_PREFIX)
        if self.slate_choice is not None:
            arrays |= self.slate_choice.to_arrays()
        if self.calendar is not None:
            arrays |= self.calendar.to_arrays()
        side_metadata, side_arrays = self._pack_side_inputs()
        return metadata | side_metadata, self.vocabulary.ids, arrays | side_arrays

    @classmethod
    def from_artifact(
        cls, metadata: dict[str, Any], ids: pa.Array, arrays: dict[str, np.ndarray], device: str = "cpu"
    ) -> ModelBundle:
        """Rebuild a frozen bundle on `device` from the output of `to_artifact`. It reads no default hyperparameter."""
        settings = Settings(**metadata["settings"], device=device)
        classes = _load_fields(FeedbackLabels, metadata["classes"], FEEDBACK_LABEL_KEYS)
        log_statistics = _load_fields(LogStatistics, metadata["log_statistics"], LOG_STATISTICS_KEYS)
        reading = None if metadata["reading"] is None else LogSchema.model_validate(metadata["reading"])

        table = as_readonly_tensor(arrays[ITEM_EMBEDDINGS_KEY], resolve_device(device))
        encoder_config = EncoderConfig.model_validate(metadata["encoder"])
        context = context_table = user_embedding = None
        if metadata["context"] is not None:
            context = ContextVocabulary(tuple(map(ContextColumn.model_validate, metadata["context"])))
            context_table = table.new_tensor(arrays[CONTEXT_TABLE_KEY])
        if metadata["user_feature_names"] is not None:
            user_embedding = UserFeatureEmbedding(metadata["user_feature_names"], arrays[USER_FEATURE_WEIGHTS_KEY])
        user_feature_dim = 0 if user_embedding is None else user_embedding.weights.shape[1]
        observer = Observer(table, classes, settings.n, log_statistics, encoder_config, context_table, user_feature_dim)
        config_class = MODELS.get_entry(metadata["model"]["name"]).config_class
        model = RecSimu(observer, log_statistics, settings, config_class.model_validate(metadata["model"]["config"]))
        load_weights(model, arrays, MODEL_PREFIX).eval()
        model.discriminator.precompute_item_embeddings(table)
        model.generator.precompute_item_embeddings(table)

        regressor = None
        if COLD_START_WEIGHTS_KEY in arrays:
            regressor = ColdStartRegressor(metadata["item_feature_names"], arrays[COLD_START_WEIGHTS_KEY])
        selection = None
        if metadata["selection"] is not None:
            selection = SelectionModel.from_artifact(metadata["selection"], arrays, table.device)
        outcomes = outcome_model = None
        if metadata["outcomes"] is not None:
            outcomes = OutcomeVocabulary.model_validate(metadata["outcomes"])
            outcome_config = OutcomeConfig.model_validate(metadata["outcome_model"])
            outcome_model = OutcomeModel(observer, outcomes, model.discriminator.members, outcome_config, settings.seed)
            load_weights(outcome_model, arrays, OUTCOME_MODEL_PREFIX)
        return cls(
            vocabulary=Vocabulary(ids, classes, reading, context, user_embedding, outcomes),
            outcome_model=outcome_model,
            observer=observer,
            model=model,
            log_statistics=log_statistics,
            settings=settings,
            counts=arrays[ITEM_COUNTS_KEY],
            item_reward_totals=arrays[ITEM_REWARD_TOTALS_KEY],
            reading=reading,
            titles=metadata["titles"],
            cold_start_regressor=regressor,
            selection=selection,
            slate_choice=SlateChoiceModel.from_arrays(arrays, table.device),
            calendar=ItemCalendar.from_arrays(arrays),
            error_model=ErrorModel.model_validate(metadata["error_model"]),
            rules=Rules.from_metadata(metadata["rules"]) if "rules" in metadata else Rules(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as plain arrays, with the registries that a worker needs. The copy is on the CPU."""
        return _restore_bundle, (RegistrySnapshot(), self.to_artifact())


def lookup_titles(items: ItemFeatures, ids: pa.Array) -> list[str] | None:
    """Return the title of each of `ids`, empty for an id that `items` lacks, or None if `items` has no titles."""
    if items.titles is None:
        return None
    return items.titles.take(pc.index_in(ids, items.ids)).fill_null("").to_pylist()


def _restore_bundle(_registries: RegistrySnapshot, packed: PackedBundle) -> ModelBundle:
    return ModelBundle.from_artifact(*packed)


def _dump_fields(record: object, storage_keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(record, name) for name, key in storage_keys.items()}


def _load_fields[Record](
    record_class: Callable[..., Record], stored: Mapping[str, Any], storage_keys: Mapping[str, str]
) -> Record:
    values = {name: stored[key] for name, key in storage_keys.items()}
    return record_class(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})
