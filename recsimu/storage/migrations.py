"""Upgrades of artifacts from earlier formats, applied in memory on load.

The values here describe released formats. They are literals on purpose, and must not follow the defaults in the code.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

type Metadata = dict[str, Any]
type Arrays = dict[str, np.ndarray]

FORMAT_1_STATISTICS_KEYS = {
    "shares": "class_frequencies",
    "reach": "fatigue_clip_limits",
    "lifetime": "history_length_p99",
    "slate": "slate_size",
    "leaving": "has_sessions",
    "repeats": "has_repeats",
}
"""The format 2 name of each renamed key of the log statistics."""
FORMAT_1_STATISTICS_DEFAULTS = {"repeat_budget": 1.0, "max_recent_impressions": None}
"""Release 0.1.0 did not write these."""

FORMAT_1_ARRAY_KEYS = {
    "table": "items.embeddings",
    "counts": "items.counts",
    "earnings": "items.reward_totals",
    "features": "cold_start.weights",
}
FORMAT_1_MODULE_KEYS = {
    "action": "action_encoder",
    "ageing": "drift_layer",
    "bounds": "gate_statistics",
    "ceiling": "base_probability_layer",
    "feedback": "feedback_layer",
    "first": "input_layer",
    "gate": "gate_head",
    "items": "item_tower",
    "judge": "adversarial_head",
    "leaning": "exposure_layer",
    "leaving": "session_end",
    "moments": "input_moments",
    "relation": "cross_feature_layer",
    "repeats": "repeat_threshold",
    "restraint": "gate_clipper",
    "second": "output_layer",
    "sharpness": "logit_scale",
    "slots": "position_bias",
    "state": "state_layer",
    "users": "user_tower",
}
"""The format 2 name of each renamed segment of a `model.*` array key."""

# Format 1 stored none of the following hyperparameters: they were constants in the code.
FORMAT_1_ENCODER = {
    "window_steps": 64,
    "max_window_events": 256,
    "positive_similarity_lags": 10,
    "decays": [0.0, 0.7, 0.92],
    "repeat_decays": [0.5, 0.9, 1.0],
    "repeat_count_gain": 2.0,
    "prior_event_count": 10.0,
    "fatigue_decay": 0.96,
    "fatigue_max_event_age": 600,
    "fatigue_lag_weights": [0.4, 0.28, 0.19, 0.13],
    "fatigue_gains": [6.0, 10.0],
    "max_tenure_feature": 3.0,
    "lockout": None,
    "blocks": [],
}
FORMAT_1_SESSION_END = {"hidden_dim": 32, "max_z_score": 4.0, "logit_offset": 2.0, "moment_update_rate": 0.05}
FORMAT_1_DEFAULT_MODEL = {
    "name": "gan",
    "config": {
        "session_end": FORMAT_1_SESSION_END,
        "training": {
            "weight_decay": 0.02,
            "learning_rate_schedule": "decay",
            "future_events_fraction": 0.5,
            "upsample_positives": False,
            "bagging_fraction": 0.8,
        },
        "generator": {
            "rank": 24,
            "hidden_dim": 64,
            "recent_item_count": 16,
            "decays": [0.5, 0.85, 0.85],
            "logit_offset": 2.0,
            "initial_exploration_logit": -3.0,
            "parameter_scale": 4.0,
        },
        "rank": 16,
        "hidden_dim": 32,
        "initial_examination_logit": 2.0,
        "initial_gate_exponent": 0.35,
        "parameter_scale": 4.0,
        "gate_clipper": {"bin_count": 10, "min_bin_examples": 500, "gate_quantile": 0.995, "repeat_quantile": 0.9},
    },
}
FORMAT_1_PAPER_MODEL = {
    "name": "gru_gan",
    "config": {
        "session_end": FORMAT_1_SESSION_END,
        "training": {
            "weight_decay": 0.0,
            "learning_rate_schedule": "constant",
            "future_events_fraction": 0.0,
            "upsample_positives": True,
            "bagging_fraction": 0.8,
        },
        "embedding_dim": 20,
        "feedback_dim": 10,
        "hidden_dim": 128,
    },
}
FORMAT_1_POLICY = {
    "top_candidate_count": 8,
    "unseen_candidate_count": 10,
    "positive_candidate_count": 4,
    "retention_candidate_count": 0,
    "tail_candidate_count": 0,
    "topic_count": 0,
    "max_indexed_items": 16_384,
    "cluster_tree_depth": 5,
    "sample_count": 1024,
    "nearest_candidate_count": 6,
    "nearest_per_extra_item": 2,
    "queried_candidate_count": 0,
}
FORMAT_1_ERROR_MODEL = {"calibration_error": 0.1, "metric_errors": [], "unlearned_fraction": 0.25}
"""Release 0.1.0 did not measure these."""
FORMAT_1_SETTINGS_DEFAULTS = {"model": "gan", "model_options": {}, "features": []}


def _migrate_format_1(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    metadata = dict(metadata)
    statistics = {FORMAT_1_STATISTICS_KEYS.get(key, key): value for key, value in metadata.pop("shape").items()}
    metadata["log_statistics"] = FORMAT_1_STATISTICS_DEFAULTS | statistics
    metadata["item_feature_names"] = metadata.pop("features", None)
    metadata["settings"] = FORMAT_1_SETTINGS_DEFAULTS | metadata["settings"]
    metadata["model"] = FORMAT_1_PAPER_MODEL if metadata["settings"]["paper"] else FORMAT_1_DEFAULT_MODEL
    metadata["encoder"] = FORMAT_1_ENCODER
    metadata |= {"context": None, "user_feature_names": None}
    metadata |= {"selection": None, "outcomes": None, "outcome_model": None}
    metadata["error_model"] = FORMAT_1_ERROR_MODEL
    if "kind" in metadata:
        metadata.setdefault("policy", FORMAT_1_POLICY)
    else:
        arrays = arrays | {"users.random_events": np.zeros(0, np.int64)}
    return copy.deepcopy(metadata), {_rename_format_1_array(key): array for key, array in arrays.items()}


def _rename_format_1_array(key: str) -> str:
    if key.startswith("model."):
        return ".".join(FORMAT_1_MODULE_KEYS.get(segment, segment) for segment in key.split("."))
    return FORMAT_1_ARRAY_KEYS.get(key, key)


MIGRATIONS: dict[int, Callable[[Metadata, Arrays], tuple[Metadata, Arrays]]] = {1: _migrate_format_1}
"""For each earlier format, the function that converts it to the next."""


def migrate_artifact(metadata: Metadata, arrays: Arrays) -> tuple[Metadata, Arrays]:
    """Convert an artifact from `metadata["format"]` to the current format."""
    while (version := metadata["format"]) in MIGRATIONS:
        metadata, arrays = MIGRATIONS[version](metadata, arrays)
        metadata["format"] = version + 1
    return metadata, arrays
