"""Add dimensions to the hyperparameter search, and remove one.

python examples/search_space.py events.csv
"""

import sys

import recsimu
import tune

SPACE = {
    # Any Tune domain adds a dimension, or replaces the range of a default one.
    "learning_rate": tune.loguniform(0.002, 0.03),
    "batch_size": tune.choice([512, 1024, 2048]),
    # An option of the response model's config.
    "model_options.rank": tune.choice([8, 16, 32]),
    # A fixed value removes a dimension.
    "n": 10,
}


def main(log_path, trials=16, settings=None):
    result = tune.search(recsimu.read_log(log_path), trials=trials, settings=settings, space=SPACE)
    for row in result.trials.select(["trial", *SPACE, "objective"]).to_pylist():
        print(row)
    print(f"Selected learning_rate = {result.settings.learning_rate:.3g}, batch_size = {result.settings.batch_size}")
    return result


if __name__ == "__main__":
    main(sys.argv[1])
