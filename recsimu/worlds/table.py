"""Conversion of a `Log` to an event table that `read_log` accepts."""

import numpy as np
import pyarrow as pa

from recsimu.data.log import SESSION_CONTINUED, Log


def table_of(log: Log) -> pa.Table:
    """Return one row per event. `session` and `slate` are numbered across the table, and `step` within each user."""
    is_step_start = np.ones(log.events, bool) if log.slot is None else log.slot == 0
    global_step = is_step_start.cumsum() - 1
    first_user_step = np.repeat(global_step[log.offsets[:-1]], log.lengths)
    columns = {
        "user_id": log.user_ids.take(log.get_event_users()),
        "step": global_step - first_user_step,
        "item_id": log.item_ids.take(log.item),
        "feedback": pa.array(log.classes.names).take(log.feedback),
    }
    if log.session_ended is not None:
        follows_session_end = np.roll(log.session_ended != SESSION_CONTINUED, 1)
        is_session_start = follows_session_end | (log.get_event_positions() == 0)
        columns["session"] = is_session_start.cumsum() - 1
    if log.slot is not None:
        columns["slate"] = global_step
        columns["position"] = log.slot
    if log.propensity is not None:
        columns["propensity"] = log.propensity
    if log.is_random is not None:
        columns["is_rand"] = log.is_random
    return pa.table(columns | log.context | log.outcomes)
