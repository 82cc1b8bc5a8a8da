"""Serve an exported policy with onnxruntime and numpy alone.

recsimu export run/policies/dqn --out served
python examples/serve_onnx.py served i17:click i4:skip
"""

import json
import os
import re
import sys
import warnings
from bisect import bisect_right
from pathlib import Path

import numpy as np

# ONNX Runtime sends telemetry to Microsoft unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def get_token(column, value):
    """Return the token of `value` in one column of export.json."""
    if value is None or value != value:
        return column.get("other", 0)
    if "edges" in column:
        return column["bins"][bisect_right(column["edges"], float(value))]
    text = str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
    return column["categories"].get(text, column.get("other", 0))


class Server:
    def __init__(self, folder):
        directory = Path(folder)
        self.session = onnxruntime.InferenceSession(directory / "policy.onnx")
        self.ids = json.loads((directory / "items.json").read_text())
        self.rows = {item: row for row, item in enumerate(self.ids)}
        self.metadata = json.loads((directory / "export.json").read_text())
        self.classes = {label: index for index, label in enumerate(self.metadata["feedback"])}
        self.rng = np.random.default_rng()

    def look_up(self, items):
        """Return the row index of each item id. Unknown ids map to row 0."""
        rows = np.array([self.rows.get(str(item), 0) for item in items], np.int64)
        if not rows.all():
            warnings.warn(f"{np.sum(rows == 0)} of {len(rows)} item ids are not in items.json.", stacklevel=3)
        return rows

    def encode_context(self, context):
        """Return one token for each context column. A column that is left out has the token 0."""
        columns = self.metadata["context"].items()
        return [get_token(column, context[name]) if name in context else 0 for name, column in columns]

    def encode_user_features(self, features):
        """Return the distinct tokens of a user's features. A value may list several tags."""
        tokens = set()
        for name, column in self.metadata["user_features"].items():
            values = features.get(name)
            if isinstance(values, str) and "categories" in column:
                values = [tag.strip(" []'\"") for tag in re.split("[|,;]", values)]
            tokens.update(get_token(column, value) for value in (values if isinstance(values, list) else [values]))
        return sorted(tokens)

    def recommend(self, history, exclude=(), allowed=None, **side_inputs):
        """Return item ids, best first, for one history of (item, feedback) pairs in chronological order."""
        return [item for item, *_ in self.recommend_with_scores(history, exclude, allowed, **side_inputs)]

    def recommend_with_scores(
        self, history, exclude=(), allowed=None, *, user_features=None, context=None, history_context=None
    ):
        """Return (item, score, propensity, is_random) tuples. A graph without scores gives only (item,)."""
        allowed_mask = np.full(len(self.ids), allowed is None)
        allowed_mask[self.look_up(() if allowed is None else allowed)] = True
        allowed_mask[self.look_up(exclude)] = False
        inputs = {
            "items": self.look_up(item for item, _ in history),
            "feedback": np.array([self.classes[label] for _, label in history], np.int64),
            "allowed": allowed_mask,
        }
        if allowed is not None and "departed" in self.metadata:
            # The caller has listed what is in stock, which overrides the departures that the log showed.
            inputs["include_departed"] = np.ones(1, bool)
        if user_features:
            inputs["user_features"] = np.array(self.encode_user_features(user_features), np.int64)
        if context:
            inputs["context"] = np.array(self.encode_context(context), np.int64)
        if history_context:
            tokens = [self.encode_context(event_context or {}) for event_context in history_context]
            inputs["history_context"] = np.array(tokens, np.int64)
        if self.metadata.get("exploration_rate"):
            inputs["noise"] = self.rng.random((self.metadata["k"], 2))
        outputs = [output.tolist() for output in self.session.run(None, inputs)]
        # Row 0 pads the output when fewer than k items are allowed.
        return [(self.ids[row], *values) for row, *values in zip(*outputs, strict=True) if row != 0]


if __name__ == "__main__":
    print(*Server(sys.argv[1]).recommend([event.rsplit(":", 1) for event in sys.argv[2:]]))
