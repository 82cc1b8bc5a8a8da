"""Evaluate an existing recommender together with recsimu's policies.

python examples/your_recommender.py run
recsimu run events.csv --out run --policy ours=examples.your_recommender:ours
"""

import sys
from pathlib import Path

import recsimu


class BuyItAgain:
    """Recommends the user's most recent positive items, then the fixed list `picks`. Replace it with your model."""

    def __init__(self, picks):
        self.picks = picks

    def recommend(self, histories, k=1):
        recommendations = []
        for history in histories:
            positive_items = [item for item, feedback in reversed(history) if feedback != "skip"]
            distinct_items = list(dict.fromkeys(positive_items + self.picks))
            recommendations.append(distinct_items[:k])
        return recommendations


ours = BuyItAgain([f"i{index}" for index in range(20)])


def main(run):
    policies = {directory.name: recsimu.load_policy(directory) for directory in sorted(Path(run, "policies").iterdir())}
    table = recsimu.evaluate(Path(run, "simulator"), policies | {"ours": ours})
    for row in table.to_pylist():
        print("{policy:8} {reward_per_step:.3f} per step ({low:.3f} to {high:.3f})".format(**row))
    return table


if __name__ == "__main__":
    main(sys.argv[1])
