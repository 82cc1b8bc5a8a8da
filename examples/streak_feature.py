"""Add an input feature: the number of consecutive events without a positive.

    python examples/streak_feature.py events.csv

On the command line, pass `--plugin examples.streak_feature`, and set `features = ["skip_streak"]` under `[simulator]`.
"""

import sys

import torch

import recsimu
from recsimu.features.block import FeatureBlock
from recsimu.features.registry import register_feature


class SkipStreak(FeatureBlock):
    """The number of events since the last positive, as a fraction of the observation's window, up to 1."""

    size = 1
    depends_on_items = False

    def encode_histories(self, observer, histories):
        # The codes are (window_length, users), newest first: below 0 for a non-positive, and 0 for no event.
        is_in_streak = (histories.recent_codes >= 0).long().cumsum(0) == 0
        return is_in_streak.float().mean(0, keepdim=True)

    def update_values(self, observer, values, event):
        extended = (values + 1 / observer.window_length).clamp(max=1)
        return torch.where(event.codes > 0, 0.0, extended)


register_feature("skip_streak", SkipStreak)


def main(log_path, **settings):
    """Fit a simulator with the feature, and print its value for one history."""
    simulator = recsimu.fit(recsimu.read_log(log_path), features=["skip_streak"], **settings)
    classes = simulator.fitted.vocabulary.classes
    skips = [(item, classes.names[classes.negative]) for item in simulator.item_ids[:8]]
    state_batch = simulator.observer.observe(simulator.fitted.vocabulary.encode([skips]))
    print(f"skip_streak after {len(skips)} skips: {state_batch.get_block_values('skip_streak').item():g}")
    return simulator


if __name__ == "__main__":
    main(sys.argv[1])
