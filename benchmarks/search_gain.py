"""Compare the winner of a default search with the default settings, in log loss on test events.

    python benchmarks/search_gain.py LOG [--feedback COLUMNS]

The search runs on the first nine tenths of each history. Its winner and the default are then fitted to those events
with all members, under each seed, and predict the feedback class of the last tenth. The seed noise is the standard
deviation of the default's loss.
"""

import statistics

import numpy as np
from console import create_parser, print_header, print_row
from scoring import get_test_mask

import recsimu
import tune
from recsimu.app.pipeline.job import DEFAULT_JOB_SIZES
from recsimu.data.splits import select_training_events


def compute_test_losses(log, settings, seed_count):
    test_mask = get_test_mask(log)
    losses = []
    for seed in range(seed_count):
        simulator = recsimu.fit(select_training_events(log), settings, seed=seed)
        probabilities = np.take_along_axis(simulator.predict_proba(log, test_mask), log.feedback[test_mask, None], 1)
        losses.append(float(-np.log(probabilities, dtype=np.float64).mean()))
        print(f"Seed {seed}: {losses[-1]:.5f}", flush=True)
    return losses


def main():
    parser = create_parser(__doc__)
    parser.add_argument("log")
    parser.add_argument("--feedback")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    log = recsimu.read_log(arguments.log, feedback=arguments.feedback)
    default_settings = recsimu.Settings()
    result = tune.search(select_training_events(log), DEFAULT_JOB_SIZES["trials"], refit=False)
    for row in result.trials.to_pylist():
        print(row)
    if result.settings == default_settings:
        print("The search kept the default, so the gain is 0.")
        return

    print(f"Winner: {result.settings.model_dump(exclude_defaults=True)}", flush=True)
    default_losses = compute_test_losses(log, default_settings, arguments.seeds)
    default_loss = statistics.mean(default_losses)
    winner_loss = statistics.mean(compute_test_losses(log, result.settings, arguments.seeds))
    noise = statistics.stdev(default_losses)
    gain = default_loss - winner_loss
    print_header("Default", "Winner", "Gain", "Seed noise", "Gain over noise")
    print_row(f"{default_loss:.4f}", f"{winner_loss:.4f}", f"{gain:+.4f}", f"{noise:.5f}", f"{gain / noise:.1f}")


if __name__ == "__main__":
    main()
