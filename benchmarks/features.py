"""Measure the AUC gain from item features, on all test events and on cold-start items.

    python benchmarks/features.py ratings.csv movies.csv

Each fit uses the first nine tenths of each user's events. For the cold-start row, a tenth of the catalog is also
removed from those events, and every event on such an item is scored from its user's earlier events.
"""

import numpy as np
from console import create_parser, print_header, print_row
from scoring import compute_auc, get_test_mask

import recsimu
from recsimu.data.splits import select_training_events

COLD_START_FRACTION = 0.1


def drop_items(log, item_mask):
    """Return `log` without the events on the items in `item_mask`. Sessions and slates are discarded."""
    is_kept = ~item_mask[log.item]
    return recsimu.Log(
        offsets=np.unique(np.cumulative_sum(is_kept, include_initial=True)[log.offsets]),
        item=log.item[is_kept],
        feedback=log.feedback[is_kept],
        user_ids=log.user_ids.take(np.unique(log.get_event_users()[is_kept])),
        item_ids=log.item_ids,
        classes=log.classes,
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("log")
    parser.add_argument("items")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    log = recsimu.read_log(arguments.log)
    items = recsimu.read_items(arguments.items)
    is_cold_start = np.random.default_rng(arguments.seed).random(len(log.item_ids)) < COLD_START_FRACTION
    cases = {
        "all held-out events": (select_training_events(log), get_test_mask(log)),
        "cold-start items": (drop_items(select_training_events(log), is_cold_start), is_cold_start[log.item]),
    }
    print_header("AUC on", "Without features", "With features", "Gain")
    for name, (training_log, scored_mask) in cases.items():
        baseline_auc = compute_auc(recsimu.fit(training_log, seed=arguments.seed), log, scored_mask)
        feature_auc = compute_auc(recsimu.fit(training_log, items=items, seed=arguments.seed), log, scored_mask)
        print_row(name, f"{baseline_auc:.4f}", f"{feature_auc:.4f}", f"{feature_auc - baseline_auc:+.4f}")


if __name__ == "__main__":
    main()
