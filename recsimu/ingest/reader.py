"""`read_log`, which runs the steps that convert a source to a `Log`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from recsimu.data.encoded_column import EncodedColumn, encode_column
from recsimu.data.log import FeedbackLabels, Log
from recsimu.data.numeric import parse_floats
from recsimu.data.schema import ColumnMapping, LogSchema, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest import limits, ordering
from recsimu.ingest.column_inference import (
    SUFFIX_COLUMN,
    assign_context_and_outcomes,
    build_header_predicate,
    has_column,
    infer_column_mapping,
)
from recsimu.ingest.context import read_context, select_context
from recsimu.ingest.delimited import MIN_KNOWN_HEADER_NAMES
from recsimu.ingest.feedback import check_class_coverage, read_feedback
from recsimu.ingest.funnel import collapse_funnel
from recsimu.ingest.list_cells import infer_separator
from recsimu.ingest.list_rows import check_row_feedback, expand_list_rows, find_separator, identify_slates
from recsimu.ingest.outcomes import apply_outcome_rewards, extract_outcomes, read_outcomes, split_rewards
from recsimu.ingest.paths import fetch_source
from recsimu.ingest.random_flag import extract_random_mask, read_random_flag
from recsimu.ingest.rows import Condition, RowBuffer, apply_conditions, parse_condition, remove_malformed_rows
from recsimu.ingest.sessions import label_session_ends, parse_session_gap
from recsimu.ingest.sorting import find_run_starts
from recsimu.ingest.sources import Source, open_source
from recsimu.ingest.users import read_user_column, reject_placeholder_user, sample_users
from recsimu.ingest.value_parsers import TimeFormat

# The options that every source inherits from the reference log, and those that require the same columns.
_INHERITED_FORMAT_OPTIONS = ("encoding", "delimiter", "anonymous", "dates", "negative", "session_gap")
_INHERITED_COLUMN_OPTIONS = ("order", "where")

_ROW_ESTIMATE_TOLERANCE = 1.2
"""The row count of delimited text is an estimate, so it is rejected before reading only past this factor."""


def read_log(
    source: Any,
    options: ReadOptions | None = None,
    *,
    reference_schema: LogSchema | None = None,
    classes: FeedbackLabels | None = None,
    **overrides: Any,
) -> Log:
    """Read a log from a path, a glob pattern, an `s3://` URI, a list of them, an Arrow table, or a data frame.

    `overrides` are fields of `ReadOptions`. With `reference_schema`, the `reading` of an earlier log, the source is
    read in the same way and into the same classes. With `classes`, it is read into those. In both cases the checks
    that apply only to training data are skipped.
    """
    if reference_schema and classes is None:
        classes = FeedbackLabels(reference_schema.classes, reference_schema.rewards, reference_schema.negative)
    options = _override_options(options or ReadOptions(), overrides)
    with fetch_source(source) as fetched_source:
        opened = _open_log(fetched_source, options, reference_schema)
        column_mapping = assign_context_and_outcomes(
            opened.column_mapping,
            opened.source.column_names,
            {"context": options.context or "", "outcomes": options.outcomes or ""},
            reference_schema.roles if reference_schema else None,
        )
        return _convert_to_log(replace(opened, column_mapping=column_mapping), reference_schema, classes)


def _convert_to_log(opened: _OpenedLog, reference_schema: LogSchema | None, classes: FeedbackLabels | None) -> Log:
    is_training = classes is None
    options = opened.options
    matching_schema = reference_schema if opened.has_reference_columns else None
    gap_seconds = parse_session_gap(options.session_gap) if options.session_gap else None
    conditions = [parse_condition(text).resolve_column(opened.source.column_names) for text in options.where]

    # Parse the cells.
    column_mapping = opened.column_mapping
    rows = _read_rows(opened, conditions)
    column_mapping, list_format = expand_list_rows(rows, column_mapping, options, matching_schema)
    item_ids = _read_item_column(rows, column_mapping.item, check_lists=not (matching_schema or list_format))
    users = read_user_column(rows, column_mapping, options)
    column_mapping = ordering.read_slate_columns(rows, column_mapping, options)
    column_mapping = _read_propensities(rows, column_mapping, options)
    column_mapping = read_random_flag(rows, column_mapping, options, is_training=is_training)
    column_mapping, time_format = ordering.read_times(rows, column_mapping, options, matching_schema)
    class_options, outcome_rewards = split_rewards(options, column_mapping.outcomes)
    feedback = read_feedback(rows, column_mapping.feedback, class_options, reference_schema, classes)
    has_row_feedback = list_format is not None and list_format.feedback == "row"
    checks_row_feedback = has_row_feedback and not (matching_schema and matching_schema.funnel)
    if checks_row_feedback:
        check_row_feedback(rows, column_mapping, feedback.classes.negative, may_be_funnel=True)
    if list_format:
        identify_slates(rows, list_format, time_format, has_slate_column=bool(column_mapping.slate))
        column_mapping = column_mapping.model_copy(update={"slate": column_mapping.slate or column_mapping.item})
    read_outcomes(rows, column_mapping.outcomes)
    context_cells = read_context(rows, column_mapping.context)
    rows.release_cells()

    # Select the rows that are events.
    if is_training and "" not in options.anonymous:
        reject_placeholder_user(rows["user"], users.ids)
    if is_training and options.sample_users:
        sample_users(rows, users.ids, options.sample_users)
    limits.check_event_count(len(rows))
    funnel = False if list_format and not has_row_feedback else options.funnel
    if funnel is None and not is_training:
        funnel = matching_schema is not None and matching_schema.funnel
    attributed_count = collapse_funnel(rows, feedback, options, funnel=funnel, is_training=is_training)
    is_funnel = attributed_count is not None
    if checks_row_feedback and not is_funnel:
        check_row_feedback(rows, column_mapping, feedback.classes.negative, may_be_funnel=False)
    _drop_incomplete_rows(rows, options)

    # Order the events.
    duplicate_count = ordering.sort_events(
        rows,
        item_ids=item_ids,
        time_format=time_format,
        row_order=options.order,
        impression_code=feedback.classes.negative if is_funnel else None,
        context=context_cells,
        has_list_rows=list_format is not None,
    )
    slots = None
    if column_mapping.slate:
        slots = ordering.group_into_slates(rows, column_mapping.slate, options.order)
    else:
        ordering.break_ties(rows, options.order)
        if is_training:
            ordering.check_event_order(
                rows,
                item_ids=item_ids,
                time_column=column_mapping.time,
                time_format=time_format,
                row_order=options.order,
            )
    time_kind = _get_schema_time_kind(time_format)
    if is_training and gap_seconds and time_kind != "clock":
        raise InputError(
            f"--session-gap {options.session_gap} requires times of day, and this log has none. "
            "Name a finer column with --time."
        )
    session_ended = label_session_ends(
        rows, slots=slots, time_format=time_format, gap_seconds=gap_seconds, is_session_user=users.is_session
    )

    is_random = extract_random_mask(rows)
    outcome_values = extract_outcomes(rows, column_mapping.outcomes, is_training=is_training)

    used_columns = column_mapping.list_columns() + [condition.column for condition in conditions]
    schema = LogSchema(
        roles=column_mapping,
        unused=tuple(name for name in opened.source.column_names if name and name not in used_columns),
        options=_build_stored_options(options, conditions, column_mapping, time_format, is_training=is_training),
        clock=time_kind,
        form=feedback.form,
        mapping=feedback.mapping,
        positive_from=feedback.positive_from,
        list_format=list_format,
        funnel=is_funnel,
        classes=feedback.classes.names,
        rewards=feedback.classes.rewards,
        outcome_rewards=reference_schema.outcome_rewards if reference_schema else {},
        negative=feedback.classes.negative,
        chosen=reference_schema.chosen if reference_schema else feedback.is_self_selected,
        rows=rows.total_count,
        drops=tuple(rows.drops),
        duplicates=duplicate_count,
        credited=attributed_count or 0,
        filtered=rows.filtered_count,
        random_count=0 if is_random is None else int(is_random.sum()),
        notes=(*opened.source.list_notes(), *rows.notes),
    )
    log = replace(
        _build_log(rows, schema, user_ids=users.ids, item_ids=item_ids),
        slot=slots,
        slate_size=options.slate_size,
        session_ended=session_ended,
        is_random=is_random,
        time=time_format.convert_to_milliseconds(rows["time"]) if time_format else None,
        context=select_context(context_cells, rows["row"]),
        outcomes=outcome_values,
        outcome_rewards=schema.outcome_rewards,
    )
    if is_training:
        check_class_coverage(log, feedback.positive_from)
        log = apply_outcome_rewards(log, class_options, outcome_rewards)
    del rows
    pa.default_memory_pool().release_unused()
    return log


# Options


@dataclass(frozen=True)
class _OpenedLog:
    source: Source
    column_mapping: ColumnMapping
    options: ReadOptions
    """Includes the options inherited from the reference log."""
    has_reference_columns: bool


def _override_options(options: ReadOptions, overrides: dict[str, Any]) -> ReadOptions:
    try:
        return ReadOptions(**(options.model_dump() | overrides))
    except ValidationError as error:
        detail = error.errors()[0]
        flag = "--" + str(detail["loc"][0]).replace("_", "-")
        cause = "there is no such option" if detail["type"] == "extra_forbidden" else detail["msg"].lower()
        raise InputError(f"{flag}: {cause}.") from None


def _open_log(source: Any, options: ReadOptions, reference_schema: LogSchema | None) -> _OpenedLog:
    """Open `source`, infer its column mapping, and fill unset `options` from `reference_schema`."""
    reference_mapping = reference_schema.roles if reference_schema else None
    is_known_name = build_header_predicate(options, reference_mapping)

    def open_with_options(options: ReadOptions) -> Source:
        return open_source(
            source, is_known_name, options.encoding, options.columns or None, delimiter=options.delimiter
        )

    if reference_schema is None:
        opened_source = open_with_options(options)
        column_mapping = infer_column_mapping(
            opened_source.column_names, options, None, _build_list_predicate(opened_source, None)
        )
        return _OpenedLog(opened_source, column_mapping, options, has_reference_columns=False)

    options = _inherit_options(options, reference_schema, _INHERITED_FORMAT_OPTIONS)
    if options.random is None and reference_schema.options.random == "":
        options = options.model_copy(update={"random": ""})
    opened_source = open_with_options(options)
    has_header = sum(map(is_known_name, opened_source.column_names)) >= MIN_KNOWN_HEADER_NAMES
    if reference_schema.options.columns and not options.columns and not has_header:
        options = _inherit_options(options, reference_schema, ("columns",))
        opened_source = open_with_options(options)
    columns = opened_source.column_names
    column_mapping = infer_column_mapping(
        columns, options, reference_mapping, _build_list_predicate(opened_source, reference_schema)
    )
    has_reference_columns = _has_reference_columns(columns, column_mapping, reference_schema)
    if has_reference_columns:
        has_explicit_conditions = bool(options.where)
        options = _inherit_options(options, reference_schema, _INHERITED_COLUMN_OPTIONS)
        if not has_explicit_conditions:
            applicable = [text for text in options.where if has_column(columns, parse_condition(text).column)]
            options = options.model_copy(update={"where": applicable})
    return _OpenedLog(opened_source, column_mapping, options, has_reference_columns)


def _build_list_predicate(source: Source, reference_schema: LogSchema | None) -> Callable[[str], bool]:
    """Build the predicate for the columns that hold lists, judged by the first rows or by `reference_schema`."""
    get_samples = cache(source.sample_columns)

    def holds_lists(name: str) -> bool:
        return name in get_samples() and find_separator(get_samples()[name], name, reference_schema) is not None

    return holds_lists


def _inherit_options(options: ReadOptions, reference_schema: LogSchema, names: tuple[str, ...]) -> ReadOptions:
    inherited = {name: getattr(reference_schema.options, name) for name in names if not getattr(options, name)}
    return options.model_copy(update=inherited)


def _has_reference_columns(columns: list[str], column_mapping: ColumnMapping, reference_schema: LogSchema) -> bool:
    """Return whether a source has the item, time and feedback columns of the reference log, and no new order column."""
    reference_mapping = reference_schema.roles
    required_columns = (reference_mapping.item, reference_mapping.time, *reference_mapping.feedback)
    if not all(has_column(columns, name) for name in required_columns if name and name != SUFFIX_COLUMN):
        return False
    has_new_order_column = column_mapping.time or column_mapping.position != reference_mapping.position
    if reference_mapping.time is None and has_new_order_column:
        # The tables that recsimu writes number their events, even if the reference log had no such column.
        return has_column(list(reference_schema.unused), column_mapping.time or column_mapping.position or "")
    return True


def _build_stored_options(
    options: ReadOptions,
    conditions: list[Condition],
    column_mapping: ColumnMapping,
    time_format: TimeFormat | None,
    *,
    is_training: bool,
) -> ReadOptions:
    """Return the options to save in the schema. Conditions on users and sessions are omitted, as they hold ids."""
    id_columns = (column_mapping.user, column_mapping.session)
    where = [text for text, parsed in zip(options.where, conditions, strict=True) if parsed.column not in id_columns]
    inferred_date_order = time_format.date_order if time_format else None
    return options.model_copy(
        update={
            "where": where,
            "dates": inferred_date_order or options.dates,
            "sample_users": options.sample_users if is_training else None,
        }
    )


# Rows


def _read_rows(opened: _OpenedLog, conditions: list[Condition]) -> RowBuffer:
    source = opened.source
    is_filtered = bool(conditions or opened.options.sample_users)
    tolerance = _ROW_ESTIMATE_TOLERANCE if source.is_delimited else 1
    if not is_filtered and source.row_count > tolerance * limits.MAX_EVENTS:
        limits.check_event_count(source.row_count)
    column_names = [name for name in opened.column_mapping.list_columns() if name != SUFFIX_COLUMN]
    column_names += [condition.column for condition in conditions]
    rows = RowBuffer(source, source.read_columns(list(dict.fromkeys(column_names))))
    remove_malformed_rows(rows, opened.column_mapping.item)
    apply_conditions(rows, conditions)
    return rows


def _read_item_column(rows: RowBuffer, name: str, *, check_lists: bool) -> pa.Array:
    """Set the array `item`, and return the item ids."""
    items = encode_column(rows.get_cells(name), name, rows.source.is_delimited)
    # Lists that are rare among the rows are still common among the distinct values.
    if check_lists and infer_separator(items.ids, name):
        raise InputError(
            f"The item column {name!r} holds lists in only a few rows. Write every cell as a list in brackets. "
            "If such a cell is one id, replace its brackets and separators with underscores."
        )
    rows["item"] = items.codes
    rows.drop_invalid_rows(items.codes < 0, "no item")
    return items.ids


def _read_propensities(rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions) -> ColumnMapping:
    """Set the array `propensity`, and return the updated mapping. An inferred column with other values is unused."""
    name = column_mapping.propensity
    if not name:
        return column_mapping
    propensities = parse_floats(rows.get_cells(name), name)
    is_out_of_range = (propensities <= 0) | (propensities > 1)
    if is_out_of_range.any():
        problem = f"{propensities[is_out_of_range][0]:g} at {rows.format_first_location(is_out_of_range)}"
    elif np.isnan(propensities).all():
        problem = "no numbers"
    else:
        rows["propensity"] = propensities.astype(np.float32)
        return column_mapping
    if options.propensity:
        raise InputError(f"--propensity requires probabilities in (0, 1], but {name!r} has {problem}.")
    return column_mapping.model_copy(update={"propensity": None})


def _drop_incomplete_rows(rows: RowBuffer, options: ReadOptions) -> None:
    """Drop the rows without a slate, a position or a requested propensity.

    This runs after funnel attribution, because a funnel's feedback rows do not require those values.
    """
    if "slate" in rows:
        rows.drop_invalid_rows((rows["slate"] < 0) | (rows["position"] < 0), "no slate or position")
    if "propensity" in rows:
        is_missing = np.isnan(rows["propensity"])
        if options.propensity:
            rows.drop_invalid_rows(is_missing, "no propensity")
        elif is_missing.all():
            rows.pop_array("propensity")


def _get_schema_time_kind(time_format: TimeFormat | None) -> Literal["rows", "steps", "days", "clock"]:
    if time_format is None:
        return "rows"
    return "steps" if time_format.kind == "time of day" else time_format.kind


def _build_log(rows: RowBuffer, schema: LogSchema, *, user_ids: pa.Array, item_ids: pa.Array) -> Log:
    users = EncodedColumn(rows["user"], user_ids).drop_unused_ids()
    items = EncodedColumn(rows["item"], item_ids).drop_unused_ids()
    log = Log(
        offsets=np.append(np.flatnonzero(find_run_starts(users.codes)), len(rows)).astype(np.int64),
        item=items.codes,
        feedback=rows["feedback"],
        user_ids=users.ids,
        item_ids=items.ids,
        classes=FeedbackLabels(schema.classes, schema.rewards, schema.negative),
        propensity=rows.get_array("propensity"),
        reading=schema,
    )
    limits.check_item_count(len(log.item_ids))
    longest_history_index = int(log.lengths.argmax())
    limits.check_user_event_count(int(log.lengths[longest_history_index]), log.user_ids[longest_history_index].as_py())
    return log
