"""Parsing of feedback columns (names, booleans, codes, ratings, amounts, flags) into ordered classes with rewards."""

import math
import shlex
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import NULL_MARKERS, NUMERIC_NULL_MARKERS, fill_nulls, map_codes
from recsimu.data.feedback_names import (
    BOOLEAN_VALUES,
    FEEDBACK_LEVELS,
    IMPRESSION_NAMES,
    SKIP,
    VIEW,
    find_class_name,
    get_feedback_kind,
    match_label,
    normalize_column_name,
    normalize_label,
)
from recsimu.data.log import FeedbackLabels, Log
from recsimu.data.numeric import parse_floats
from recsimu.data.schema import FeedbackFormat, LogSchema, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest import limits
from recsimu.ingest.column_inference import AMOUNT_NAMES, RATING_NAMES, get_flag_level, infer_flag_levels
from recsimu.ingest.rows import RowBuffer

POSITIVE_RATING_FRACTION = 0.75
"""By default, ratings are positive from this fraction of their scale."""

_STANDARD_RATING_MAXIMUMS = (5, 10, 100)
# "none" is a null among numbers and booleans, but a skip among names.
_NULL_LABELS = frozenset(marker.lower() for marker in NULL_MARKERS + NUMERIC_NULL_MARKERS) - {"none"}
_NO_IMPRESSIONS_MESSAGE = (
    "these are items that users chose, not items that they were shown, and a simulator also requires the impressions "
    "that got no response"
)


@dataclass(frozen=True, eq=False)
class ParsedFeedback:
    codes: np.ndarray
    """(rows,) int8 indices into `classes`, and -1 where the row has no feedback."""
    classes: FeedbackLabels
    form: FeedbackFormat
    mapping: dict[str, str] = field(default_factory=dict)
    """The class name of each feedback value or flag column."""
    positive_from: float | None = None
    is_impression: np.ndarray | None = None
    """(rows,) the rows that are impressions if the log is a funnel. None if the values do not indicate any."""
    is_self_selected: bool = False
    """Whether users chose the items, as with ratings, as opposed to being shown them."""


@dataclass(frozen=True, eq=False)
class _FeedbackColumn:
    """A dictionary-encoded feedback column."""

    name: str
    codes: np.ndarray
    """(rows,) indices of the distinct values, and -1 for null."""
    labels: list[str]
    """The normalised text of the distinct values. Truncated if there are so many that they can only be amounts."""
    numbers: np.ndarray
    """(distinct values,) float64, NaN where the value is not a number."""

    @property
    def non_null_labels(self) -> set[str]:
        return set(self.labels) - _NULL_LABELS

    @property
    def non_numeric_labels(self) -> list[str]:
        pairs = zip(self.labels, self.numbers, strict=False)
        return [label for label, number in pairs if label not in _NULL_LABELS and np.isnan(number)]

    @property
    def is_rating(self) -> bool:
        return normalize_column_name(self.name) in RATING_NAMES


def read_feedback(
    rows: RowBuffer,
    column_names: tuple[str, ...],
    options: ReadOptions,
    reference_schema: LogSchema | None,
    classes: FeedbackLabels | None,
) -> ParsedFeedback:
    """Set the arrays `feedback` and `is_impression`, and drop the rows without feedback.

    With `classes`, the feedback is converted to those classes.
    """
    if classes is not None:
        # `classes` determines the rewards and the negative class.
        options = options.model_copy(update={"reward": [], "negative": None})
    if reference_schema and reference_schema.funnel and options.funnel is None:
        options = options.model_copy(update={"funnel": True})
    table = pa.table({name: rows.get_cells(name) for name in column_names})
    if table.num_columns > 1:
        feedback = _convert_to_classes(_parse_flags(table, options), classes)
    else:
        name = table.column_names[0]
        feedback = _parse_column(_encode_feedback_column(table[name], name), options, reference_schema, classes)
    rows["feedback"] = feedback.codes
    if feedback.is_impression is not None:
        rows["is_impression"] = feedback.is_impression
    rows.drop_invalid_rows(
        feedback.codes < 0, "no feedback", "If a blank means no response, replace it with skip or 0."
    )
    return feedback


def check_class_coverage(log: Log, positive_from: float | None) -> None:
    """Raise InputError unless `log` has both positive and non-positive events, as training requires."""
    counts = np.bincount(log.feedback, minlength=len(log.classes))
    first_positive_code = log.classes.negative + 1
    present_names = ", ".join(name for name, count in zip(log.classes.names, counts, strict=True) if count)
    threshold_hint = None if positive_from is None else f"Change the threshold {positive_from:g} with --positive-from."
    if not counts[first_positive_code:].any():
        hint = threshold_hint or "Check that --feedback names the right column."
        raise InputError(f"The log has no positive feedback, only {present_names}, so it cannot be fitted. {hint}")
    if not counts[:first_positive_code].any():
        hint = threshold_hint or "Add the impressions to the log."
        raise InputError(f"The log has only positive feedback ({present_names}): {_NO_IMPRESSIONS_MESSAGE}. {hint}")


# Inference of a single column's format


def _encode_feedback_column(cells: pa.ChunkedArray, name: str) -> _FeedbackColumn:
    codes, distinct_values = _encode_dictionary(cells, name)
    label_values = distinct_values[: 100 * limits.MAX_CLASSES].cast(pa.string())
    return _FeedbackColumn(
        name=name,
        codes=codes,
        labels=[normalize_label(value) for value in label_values.to_pylist()],
        numbers=parse_floats(distinct_values, name),
    )


def _encode_dictionary(cells: pa.ChunkedArray, name: str) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index into the distinct values (-1 for null), and those values."""
    if pa.types.is_nested(cells.type):
        raise InputError(f"The column {name!r} holds lists or records. Write one row per event.")
    if cells.type in (pa.float16(), pa.float32()):
        # Widening through text keeps a stored 0.7 from falling just below --positive-from 0.7.
        cells = cells.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    encoded = pc.dictionary_encode(cells).combine_chunks()
    return fill_nulls(encoded.indices, -1), encoded.dictionary


def _parse_column(
    column: _FeedbackColumn, options: ReadOptions, reference_schema: LogSchema | None, classes: FeedbackLabels | None
) -> ParsedFeedback:
    """Parse `column` in the first format that applies: thresholded, known classes, boolean, rating, names or codes."""
    labels = column.non_null_labels
    is_reference_column = reference_schema is not None and (
        normalize_column_name(column.name) == normalize_column_name(reference_schema.roles.feedback[0])
    )
    threshold = options.positive_from
    if threshold is None and reference_schema and (column.is_rating or is_reference_column):
        threshold = reference_schema.positive_from
    is_numeric = _is_numeric(column, is_measurement=column.is_rating or threshold is not None)

    if is_numeric and threshold is not None:
        return _convert_to_classes(_parse_amounts(column, threshold, options), classes)
    if options.positive_from is not None and classes is None:
        examples = ", ".join(column.non_numeric_labels[:5])
        raise InputError(f"--positive-from requires numbers, but the column {column.name!r} holds {examples}.")

    if reference_schema and reference_schema.form == "binary" and not is_reference_column:
        # A different flag column may have the opposite polarity, as `skipped` has against `clicked`.
        reference_schema = None
    unknown_labels = []
    if classes:
        mapping = _map_to_classes(labels, reference_schema, classes)
        unknown_labels = sorted(labels - mapping.keys())
        if not unknown_labels:
            form = reference_schema.form if reference_schema else "names"
            return _apply_mapping(column, classes, mapping, form, options)

    # A reward for one of the values makes the column categorical.
    rewarded_labels = {normalize_label(assignment.rpartition("=")[0]) for assignment in _list_rewards(options)}
    if not labels & rewarded_labels:
        if labels - {"none"} <= BOOLEAN_VALUES.keys() and labels != {"none"}:
            return _convert_to_classes(_parse_booleans(column, options), classes)
        if is_numeric and column.is_rating:
            if classes and np.nanmax(column.numbers) not in _STANDARD_RATING_MAXIMUMS:
                raise InputError(
                    f"The scale of {column.name!r} cannot be inferred from these rows. "
                    "Give the lowest positive rating with --positive-from."
                )
            return _convert_to_classes(_parse_amounts(column, _infer_rating_threshold(column), options), classes)
        if is_numeric:
            _reject_amounts(column)
    if classes:
        raise _build_unknown_class_error(unknown_labels, classes)

    is_truncated = len(column.labels) < len(column.numbers)
    limits.check_class_count(len(column.numbers) if is_truncated else len(labels))
    classes, mapping = _build_named_classes(sorted(labels - {"none"} if is_numeric else labels), options, column.name)
    return _apply_mapping(column, classes, mapping, "codes" if is_numeric else "names", options)


def _is_numeric(column: _FeedbackColumn, *, is_measurement: bool) -> bool:
    """Return whether `column` is numeric. Text is a missing value among measurements, but a class among codes."""
    non_numeric_labels = column.non_numeric_labels
    label_count = len(column.non_null_labels)
    if is_measurement:
        return len(non_numeric_labels) < label_count / 2
    return len(non_numeric_labels) < label_count and set(non_numeric_labels) <= {"none"}


def _reject_amounts(column: _FeedbackColumn) -> None:
    """Raise InputError if a numeric column holds amounts, which require a threshold, as opposed to codes."""
    has_many_values = len(column.non_null_labels) > limits.MAX_CLASSES
    has_fractions = (np.nan_to_num(column.numbers) % 1).any()
    if has_many_values or has_fractions or normalize_column_name(column.name) in AMOUNT_NAMES:
        minimum, median, maximum = np.nanquantile(map_codes(column.codes, column.numbers, np.nan), [0, 0.5, 1])
        raise InputError(
            f"The column {column.name!r} holds amounts from {minimum:g} to {maximum:g}. "
            f"Give the lowest positive amount, such as --positive-from {median:g}"
        )


# One parser per format


def _apply_mapping(
    column: _FeedbackColumn,
    classes: FeedbackLabels,
    mapping: dict[str, str],
    form: FeedbackFormat,
    options: ReadOptions,
) -> ParsedFeedback:
    """Parse a categorical column, given the class name of each label."""
    class_codes = np.array(
        [classes.names.index(mapping[label]) if label in mapping else -1 for label in column.labels], np.int8
    )
    negative_kind = get_feedback_kind(classes.names[classes.negative])
    negative_is_skip = negative_kind is not None and negative_kind.level == SKIP
    is_negative_label = class_codes == classes.negative
    has_impression_name = np.array([normalize_column_name(label) in IMPRESSION_NAMES for label in column.labels], bool)
    is_impression_label = is_negative_label & has_impression_name
    if not is_impression_label.any() and (options.negative or options.funnel or not negative_is_skip):
        is_impression_label = is_negative_label
    has_impressions = is_impression_label.any() and form != "binary"
    has_skip_class = negative_is_skip or match_label("skip", classes.names) is not None
    return ParsedFeedback(
        codes=map_codes(column.codes, class_codes),
        classes=classes,
        form=form,
        mapping=mapping,
        is_impression=map_codes(column.codes, is_impression_label, False) if has_impressions else None,
        is_self_selected=negative_kind is not None and not has_skip_class,
    )


def _parse_booleans(column: _FeedbackColumn, options: ReadOptions) -> ParsedFeedback:
    """Parse a boolean column into `skip` and `click`, with the polarity that its name implies."""
    name = column.name
    levels = infer_flag_levels(name)
    labels = sorted(BOOLEAN_VALUES.keys() & column.labels)
    reward_example = "--reward " + ",".join(f"{label}=N" for label in labels)
    marks_impressions = get_flag_level(name) is not None and any(
        impression_name in normalize_column_name(name) for impression_name in IMPRESSION_NAMES
    )
    if marks_impressions or _is_dislike_flag(name):
        raise InputError(
            f"The flag {name!r} is not positive feedback. List it with a positive flag: --feedback {name},CLICKED. "
            f"To use it alone, give each value a reward N, with 0 for the negative: {reward_example}"
        )
    if SKIP in levels and len(levels) > 1:
        raise InputError(
            f"The name of the flag {name!r} suggests both a skip and positive feedback. "
            f"Give each value a reward N, with 0 for the negative: {reward_example}"
        )
    positive_value = SKIP not in levels
    mapping = {label: "click" if BOOLEAN_VALUES[label] == positive_value else "skip" for label in labels}
    return _apply_mapping(column, _build_ordered_classes(["click"], options), mapping, "binary", options)


def _is_dislike_flag(name: str) -> bool:
    return any(level < SKIP for level in infer_flag_levels(name))


def _parse_amounts(column: _FeedbackColumn, threshold: float, options: ReadOptions) -> ParsedFeedback:
    """Parse ratings or amounts into `skip` below `threshold` and `like` from it."""
    class_codes = np.where(np.isnan(column.numbers), -1, column.numbers >= threshold).astype(np.int8)
    return ParsedFeedback(
        codes=map_codes(column.codes, class_codes),
        classes=_build_ordered_classes(["like"], options),
        form="rating" if column.is_rating else "amount",
        positive_from=threshold,
        is_self_selected=column.is_rating,
    )


def _infer_rating_threshold(column: _FeedbackColumn) -> float:
    ratings = np.unique(column.numbers[np.isfinite(column.numbers)])
    scale_start = min(ratings.min(), 1)
    scale_end = math.ceil(ratings.max())
    scale_width = scale_end - scale_start
    if scale_end > 10 and len(ratings) > 3 and np.diff(ratings).max() > 0.6 * scale_width:
        raise InputError(
            f"The scale of {column.name!r} is ambiguous: it runs from {ratings.min():g} to {ratings.max():g} with a "
            "wide gap. Give the lowest positive rating with --positive-from, and exclude outliers with --where."
        )
    threshold = float(scale_start + POSITIVE_RATING_FRACTION * scale_width)
    # Rounding up to the scale's increment splits the ratings identically and is more readable: 4, not 3.875.
    for increment in (1, 0.5):
        if not (ratings % increment).any():
            return math.ceil(threshold / increment) * increment
    return threshold


def _parse_flags(table: pa.Table, options: ReadOptions) -> ParsedFeedback:
    """Parse flag columns, weakest first. A row's class is its strongest set flag, or `skip` if none is set."""
    mapping = {
        name: "skip" if infer_flag_levels(name) == {SKIP} else normalize_label(name) for name in table.column_names
    }
    classes = _build_ordered_classes([name for name in mapping.values() if name != "skip"], options)
    codes = np.full(len(table), -1, np.int8)
    has_value = np.zeros(len(table), bool)
    for column_name, class_name in mapping.items():
        states = _parse_flag_states(table[column_name], column_name)
        has_value |= states >= 0
        if class_name != "skip":
            is_set = states == 1
            codes[is_set] = np.maximum(codes[is_set], classes.names.index(class_name))
    codes[has_value & (codes < 0)] = classes.negative
    return ParsedFeedback(codes=codes, classes=classes, form="flags", mapping=mapping)


def _parse_flag_states(cells: pa.ChunkedArray, name: str) -> np.ndarray:
    """Return 1 where the flag is set, 0 where it is not, and -1 for null. A small positive count is a set flag."""
    codes, distinct_values = _encode_dictionary(cells, name)
    numbers = parse_floats(distinct_values, name)
    may_be_count = len(distinct_values) <= limits.MAX_CLASSES
    states = np.full(len(distinct_values), -1, np.int8)
    for index, (text, number) in enumerate(zip(distinct_values.cast(pa.string()), numbers, strict=True)):
        label = normalize_label(text.as_py())
        if label in BOOLEAN_VALUES:
            states[index] = BOOLEAN_VALUES[label]
        elif may_be_count and number >= 0 and number % 1 == 0:
            states[index] = number > 0
        elif label not in _NULL_LABELS and label != "none":
            raise InputError(f"--feedback lists {name!r} as a flag, but it holds {label!r}, not 0 or 1.")
    return map_codes(codes, states)


# Conversion to the classes of a fitted simulator


def _map_to_classes(labels: set[str], reference_schema: LogSchema | None, classes: FeedbackLabels) -> dict[str, str]:
    """Return the class name of each label that has one."""
    if reference_schema and reference_schema.positive_from is not None:
        # `_parse_column` applies the threshold itself, and only to the column that it was set for.
        reference_schema = None
    return {label: name for label in sorted(labels) if (name := find_class_name(label, classes, reference_schema))}


def _convert_to_classes(feedback: ParsedFeedback, classes: FeedbackLabels | None) -> ParsedFeedback:
    """Convert `feedback` to `classes`, if they are given."""
    if classes is None:
        return feedback
    target_names = [match_label(name, classes.names) for name in feedback.classes.names]
    target_names[feedback.classes.negative] = classes.names[classes.negative]
    present_codes = np.flatnonzero(np.bincount(feedback.codes[feedback.codes >= 0]))
    if unknown_names := [feedback.classes.names[code] for code in present_codes if target_names[code] is None]:
        raise _build_unknown_class_error(unknown_names, classes)
    target_codes = np.array([classes.names.index(name) if name else -1 for name in target_names], np.int8)
    return ParsedFeedback(
        codes=map_codes(feedback.codes, target_codes),
        classes=classes,
        form=feedback.form,
        mapping=feedback.mapping,
        positive_from=feedback.positive_from,
    )


def _build_unknown_class_error(labels: list[str], classes: FeedbackLabels) -> InputError:
    return InputError(
        f"The log has feedback that the simulator did not learn: {', '.join(labels[:10])}. "
        f"Its classes are {', '.join(classes.names)}. Exclude the other rows with --where COLUMN!=VALUE."
    )


# Class order and rewards


def _build_ordered_classes(names: list[str], options: ReadOptions) -> FeedbackLabels:
    """Build the classes `skip` and `names`, which rank above it in the given order. Dislikes rank below it."""
    dislike_names = [name for name in names if _is_dislike_flag(name)]
    positive_names = [name for name in names if name not in dislike_names]
    ordered_names = [*dislike_names, "skip", *positive_names]
    limits.check_class_count(len(ordered_names))
    if options.negative and normalize_label(options.negative) not in ("skip", "0"):
        raise InputError(
            f"--negative {options.negative} requires feedback given as names or codes. "
            f"Here the classes are {', '.join(ordered_names)}."
        )
    explicit_rewards = parse_class_rewards(options, ordered_names)
    negative_code = len(dislike_names)
    rewards = tuple(
        explicit_rewards.get(name, -1.0 if code < negative_code else float(code - negative_code))
        for code, name in enumerate(ordered_names)
    )
    return FeedbackLabels(tuple(ordered_names), rewards, negative_code)


def _build_named_classes(
    labels: list[str], options: ReadOptions, column_name: str
) -> tuple[FeedbackLabels, dict[str, str]]:
    """Build classes from FEEDBACK_LEVELS and --reward. Also return the class name of each label."""
    mapping = {label: _find_canonical_name(label, labels) for label in labels}
    names = sorted(set(mapping.values()))
    limits.check_class_count(len(names))
    explicit_rewards = parse_class_rewards(options, names)
    negative_name = _find_negative_name(names, explicit_rewards, options)
    kinds = {name: kind for name in names if (kind := get_feedback_kind(name))}
    standard_names = sorted(kinds, key=lambda name: FEEDBACK_LEVELS.index(kinds[name]))
    custom_names = [name for name in names if name not in kinds and name != negative_name]
    if unrewarded_names := [name for name in custom_names if name not in explicit_rewards]:
        raise _build_missing_reward_error(unrewarded_names, column_name, lacks_negative=negative_name is None)
    if negative_name is None:
        weakest_name = standard_names[0] if standard_names else min(names, key=explicit_rewards.__getitem__)
        raise _build_missing_negative_error(standard_names + custom_names, weakest_name)

    # The positive levels that occur in the log get the rewards 1, 2, and so on.
    negative_level = kinds[negative_name].level if negative_name in kinds else SKIP
    levels = {name: kinds[name].level for name in standard_names if name != negative_name}
    positive_levels = sorted({level for level in levels.values() if level >= max(negative_level, VIEW)})
    rewards = {negative_name: 0.0}
    lower_names = []
    higher_names = []
    for name, level in levels.items():
        if level in positive_levels:
            higher_names.append(name)
            rewards[name] = positive_levels.index(level) + 1.0
        else:
            lower_names.append(name)
            rewards[name] = min(float(level), 0.0)
    rewards |= explicit_rewards

    # A custom name has no level, so its reward determines its rank.
    for name in sorted(custom_names, key=lambda name: (rewards[name], name)):
        group = higher_names if rewards[name] > rewards[negative_name] else lower_names
        index = next((index for index, other in enumerate(group) if rewards[other] > rewards[name]), len(group))
        group.insert(index, name)
    ordered_names = (*lower_names, negative_name, *higher_names)
    return FeedbackLabels(ordered_names, tuple(rewards[name] for name in ordered_names), len(lower_names)), mapping


def _find_canonical_name(label: str, labels: list[str]) -> str:
    """Return the class name of `label`: of its synonyms among `labels`, the first in FEEDBACK_LEVELS."""
    kind = get_feedback_kind(label)
    if kind is None:
        return label
    synonyms = [other for other in labels if get_feedback_kind(other) == kind]
    return min(synonyms, key=lambda synonym: (kind.names.index(normalize_column_name(synonym)), synonym))


def _find_negative_name(names: list[str], explicit_rewards: dict[str, float], options: ReadOptions) -> str | None:
    if not options.negative:
        return match_label("skip", names) or next((name for name in names if explicit_rewards.get(name) == 0), None)
    if negative_name := match_label(options.negative, names):
        return negative_name
    raise InputError(f"--negative {options.negative} is not among the log's feedback: {', '.join(names)}.")


def _list_rewards(options: ReadOptions) -> list[str]:
    """List the NAME=NUMBER assignments of --reward, which may be repeated or comma-separated."""
    return [assignment for entry in options.reward for assignment in entry.split(",")]


def parse_reward_assignments(options: ReadOptions) -> list[tuple[str, float]]:
    """Return the name and the number of each assignment of --reward."""
    assignments = []
    for assignment in _list_rewards(options):
        label, _, reward_text = assignment.rpartition("=")
        try:
            reward = float(reward_text)
        except ValueError:
            reward = math.nan
        if not label or not math.isfinite(reward):
            raise InputError(f"--reward takes NAME=NUMBER, such as purchase=5, not {assignment!r}.")
        assignments.append((label, reward))
    return assignments


def parse_class_rewards(options: ReadOptions, names: list[str]) -> dict[str, float]:
    """Return the rewards that --reward assigns, by class name."""
    rewards = {}
    for label, reward in parse_reward_assignments(options):
        name = match_label(label, names)
        if name is None:
            raise InputError(
                f"--reward names {label!r}, but the log's feedback is: {', '.join(names)}. "
                "Any other column must also be in --outcomes."
            )
        rewards[name] = reward
    return rewards


def _build_missing_reward_error(names: list[str], column_name: str, *, lacks_negative: bool) -> InputError:
    are_codes = all(name.lstrip("-").isdecimal() for name in names)
    description = "codes, which need not be in order of strength" if are_codes else "feedback of unknown strength"
    flags = " ".join(f"--reward {shlex.quote(f'{name}=N')}" for name in names)
    negative_hint = ", with 0 for the one that means an impression without a response" if lacks_negative else ""
    threshold_hint = " If they are ratings or amounts, pass --positive-from instead." if are_codes else ""
    return InputError(
        f"The column {column_name!r} holds {description}: {', '.join(names)}. "
        f"Give each a reward N{negative_hint}: {flags}.{threshold_hint}"
    )


def _build_missing_negative_error(names: list[str], weakest_name: str) -> InputError:
    if len(names) > 1:
        hint = f"To use {weakest_name} as the negative class, pass --negative {shlex.quote(weakest_name)}"
    else:
        hint = "Add the impressions to the log."
    return InputError(
        f"The log has no skip or impression class, only {', '.join(names)}: {_NO_IMPRESSIONS_MESSAGE}. {hint}"
    )
