"""The summary statistics of a log that `recsimu inspect` prints."""

from typing import Any

import numpy as np

from recsimu.data.log import SESSION_CENSORED, SESSION_ENDED, Log
from recsimu.data.outcomes import get_filled_outcomes


def summarize_log(log: Log) -> dict[str, Any]:
    """Return a JSON-serialisable summary. It contains no user or item ids."""
    class_counts = np.bincount(log.feedback, minlength=len(log.classes))
    lengths = log.lengths
    schema = log.reading
    outcome_totals = get_filled_outcomes(log).sum(0, np.float64)
    reward_total = np.concatenate([class_counts, outcome_totals]) @ log.reward_weights.values
    summary: dict[str, Any] = {
        "events": log.events,
        "users": log.users,
        "items": len(log.item_ids),
        "dropped": schema.dropped if schema else 0,
        "feedback": dict(zip(log.classes.names, class_counts.tolist(), strict=True)),
        "rewards": dict(zip(log.classes.names, log.classes.rewards, strict=True)),
        "negative": log.classes.names[log.classes.negative],
        "reward_per_event": float(reward_total / log.events),
        "events_per_user": {"min": int(lengths.min()), "median": float(np.median(lengths)), "max": int(lengths.max())},
    }
    if log.outcomes:
        summary["outcomes"] = {
            name: {"mean": float(total / log.events), "reward": weight}
            for (name, weight), total in zip(log.reward_weights.outcome_weights.items(), outcome_totals, strict=True)
        }
    if log.slot is not None:
        summary["slates"] = {"count": int((log.slot == 0).sum()), "largest": int(log.slot.max()) + 1}
    if log.session_ended is not None:
        summary["sessions"] = {
            "ended": int((log.session_ended == SESSION_ENDED).sum()),
            "unknown_events": int((log.session_ended == SESSION_CENSORED).sum()),
        }
    if log.is_random is not None:
        summary["random_events"] = int(log.is_random.sum())
    if schema:
        summary |= {
            "rows": schema.rows,
            "duplicates": schema.duplicates,
            "credited": schema.credited,
            "filtered": schema.filtered,
            "drops": [drop.model_dump() for drop in schema.drops],
            "columns": schema.roles.model_dump(mode="json", exclude_defaults=True),
            "unused": list(schema.unused),
            "chosen": schema.chosen,
            "reading": schema.describe(),
        }
    return summary
