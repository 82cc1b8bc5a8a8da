"""Funnel logs, in which an impression has one row and each feedback event that followed it has another.

The array `is_impression` of a `RowBuffer` marks the rows that are impressions if the log is a funnel.
"""

import numpy as np

from recsimu.data.feedback_names import IMPRESSION_NAMES, normalize_column_name
from recsimu.data.schema import ReadOptions
from recsimu.errors import InputError
from recsimu.ingest.feedback import ParsedFeedback
from recsimu.ingest.ordering import CHRONOLOGICAL_ORDERS, get_row_order_key
from recsimu.ingest.outcomes import merge_outcomes
from recsimu.ingest.rows import RowBuffer
from recsimu.ingest.sorting import argsort_by_keys, compute_run_start_indices, find_run_starts, pack_pairs

# Thresholds on the matched fraction: the fraction of feedback rows that follow an impression of their user and item.
MIN_AMBIGUOUS_FRACTION = 0.2
MIN_FUNNEL_FRACTION = 0.8
NEAR_TOTAL_FRACTION = 0.97

_SAMPLE_ROW_COUNT = 200_000


def collapse_funnel(
    rows: RowBuffer, feedback: ParsedFeedback, options: ReadOptions, *, funnel: bool | None, is_training: bool
) -> int | None:
    """Reduce a funnel to one row per impression, and return the number of feedback rows attributed to one.

    `funnel` states whether the log is a funnel, or is None to infer it. For any other log, return None.
    """
    negative_code = feedback.classes.negative
    negative_name = feedback.classes.names[negative_code]
    if "is_impression" not in rows and feedback.positive_from is None:
        is_negative = rows["feedback"] == negative_code
        if funnel is None:
            _reject_implicit_funnel(rows, is_negative, negative_name)
        # An inference file that holds only feedback rows has no impression to attribute them to, so it is no funnel.
        elif funnel and is_negative.any() and (is_training or feedback.form in ("binary", "flags")):
            rows["is_impression"] = is_negative
    if "is_impression" not in rows:
        if funnel and is_training:
            raise InputError("--funnel requires feedback given as names, codes or flags, not as ratings or amounts.")
        return None

    attributed_count = None
    if funnel is not False:
        impression_indices = _match_impressions(rows, options.order)
        is_expected = bool(options.negative) or any(
            normalize_column_name(value) in IMPRESSION_NAMES for value in feedback.mapping
        )
        if funnel or _infer_funnel(rows, impression_indices, negative_name, is_expected=is_expected):
            attributed_count = _attribute_feedback(rows, impression_indices, negative_code)
    rows.pop_array("is_impression")
    return attributed_count


def _match_impressions(rows: RowBuffer, row_order: str | None) -> np.ndarray:
    """Return, for each row, the index of the latest impression of its user and item that is not after it, or -1.

    Among impressions with equal times, a chronological `row_order` decides. Otherwise equal feedback rows are matched
    to different impressions, so that two clicks on one day remain two clicks.
    """
    keys = [rows["user"], rows["item"], rows["time"]]
    order = argsort_by_keys(*keys, ~rows["is_impression"], rows["feedback"])
    is_impression = rows["is_impression"][order]
    latest = _find_latest_impressions(rows, order)
    is_time_start = find_run_starts(*(key[order] for key in keys))
    if (is_impression & ~is_time_start).any():
        # The nth equal feedback row moves n impressions back, but not past the first impression with that time.
        is_feedback_start = is_time_start | find_run_starts(is_impression, rows["feedback"][order])
        repeat_indices = np.where(
            is_impression, 0, np.arange(len(order)) - compute_run_start_indices(is_feedback_start)
        )
        earliest = compute_run_start_indices(is_time_start)[latest]
        latest = np.where(latest < 0, -1, np.maximum(latest - repeat_indices, earliest))
    impression_indices = np.empty_like(order)
    impression_indices[order] = np.where(latest >= 0, order[latest], -1)

    if row_order in CHRONOLOGICAL_ORDERS:
        order = argsort_by_keys(*keys, get_row_order_key(rows, row_order))
        latest = _find_latest_impressions(rows, order)
        impression_indices[order] = np.where(latest >= 0, order[latest], impression_indices[order])
    return impression_indices


def _find_latest_impressions(rows: RowBuffer, order: np.ndarray) -> np.ndarray:
    """Return, for each index of `order`, the last index up to it with an impression of its user and item, or -1."""
    latest = np.maximum.accumulate(np.where(rows["is_impression"][order], np.arange(len(order)), -1))
    pair_starts = compute_run_start_indices(find_run_starts(rows["user"][order], rows["item"][order]))
    return np.where(latest >= pair_starts, latest, -1)


def _infer_funnel(rows: RowBuffer, impression_indices: np.ndarray, negative_name: str, *, is_expected: bool) -> bool:
    """Return whether the log is a funnel. Raise InputError if the evidence is ambiguous.

    A funnel `is_expected` if the negative class is named as an impression, although some logs use that name for a
    skip. Under any other name, feedback must follow a negative row more often than repeated items explain.
    """
    is_impression = rows["is_impression"]
    is_matched = impression_indices[~is_impression] >= 0
    matched_fraction = is_matched.mean() if len(is_matched) else 0.0
    if matched_fraction < MIN_AMBIGUOUS_FRACTION:
        return False
    if is_expected:
        has_few_unmatched = matched_fraction >= 0.5 and (~is_matched).sum() <= 10
        if matched_fraction >= MIN_FUNNEL_FRACTION or has_few_unmatched:
            return True
    elif _exceeds_repeat_rate(is_matched, pack_pairs(rows["user"][is_impression], rows["item"][is_impression])):
        if matched_fraction >= MIN_FUNNEL_FRACTION:
            return True
    elif matched_fraction < NEAR_TOTAL_FRACTION or len(is_matched) < 50:
        return False
    raise _build_ambiguity_error(matched_fraction, negative_name)


def _reject_implicit_funnel(rows: RowBuffer, is_negative: np.ndarray, negative_name: str) -> None:
    """Raise InputError if nearly all feedback follows a skip of the same item, as when clicked=0 marks impressions."""
    user_stride = len(rows) // _SAMPLE_ROW_COUNT + 1
    sample = np.flatnonzero(rows["user"] % user_stride == rows["user"][0] % user_stride)
    pairs = pack_pairs(rows["user"][sample], rows["item"][sample])
    is_negative = is_negative[sample]
    # At equal times the negative goes last: such rows are merged as duplicates, so they add no false skip.
    order = argsort_by_keys(pairs, rows["time"][sample], is_negative)
    pairs = pairs[order]
    is_negative = is_negative[order]
    follows_negative = np.roll(is_negative, 1) & ~find_run_starts(pairs)
    # A purchase follows its click, so only the first of consecutive feedback rows is evidence.
    is_matched = follows_negative[~is_negative & find_run_starts(pairs, is_negative)]
    if len(is_matched) < 20 or is_matched.mean() < NEAR_TOTAL_FRACTION:
        return
    if _exceeds_repeat_rate(is_matched, pairs[is_negative]):
        raise _build_ambiguity_error(is_matched.mean(), negative_name)


def _exceeds_repeat_rate(is_matched: np.ndarray, negative_pairs: np.ndarray) -> bool:
    """Return whether feedback follows a negative row significantly more often than another negative row does."""
    repeat_count = len(negative_pairs) - find_run_starts(np.sort(negative_pairs)).sum()
    repeat_rate = (repeat_count + 1) / (len(negative_pairs) + 2)
    standard_error = np.sqrt(repeat_rate * (1 - repeat_rate) / len(is_matched))
    return bool(is_matched.mean() - repeat_rate > max(0.2, 3 * standard_error))


def _build_ambiguity_error(matched_fraction: float, negative_name: str) -> InputError:
    return InputError(
        f"{matched_fraction:.0%} of the other feedback follows a {negative_name!r} row of the same user and item. "
        f"Pass --funnel if every impression has such a row, or --no-funnel if {negative_name!r} marks only the "
        "impressions without feedback."
    )


def _attribute_feedback(rows: RowBuffer, impression_indices: np.ndarray, negative_code: int) -> int:
    """Give each impression its strongest feedback and remove all other rows. Return the number of rows attributed."""
    is_attributed = ~rows["is_impression"] & (impression_indices >= 0)
    # A dislike has a lower code than the negative class, but it still replaces it.
    is_informative = is_attributed & (rows["feedback"] != negative_code)
    strongest_codes = np.full(len(rows), -1, np.int8)
    np.maximum.at(strongest_codes, impression_indices[is_informative], rows["feedback"][is_informative])
    rows["feedback"] = np.where(strongest_codes >= 0, strongest_codes, rows["feedback"])
    if "outcomes" in rows:
        merge_outcomes(rows, np.flatnonzero(is_attributed), impression_indices[is_attributed])
    rows.keep_rows(~is_attributed)
    rows.drop_rows(impression_indices[~is_attributed] < 0, "feedback that follows no impression")
    return int(is_attributed.sum())
