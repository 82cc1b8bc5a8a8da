"""Random rules, and a checker of them in plain Python that shares no code with the package."""

import random

import numpy as np

from recsimu.data.rules import Cap, Rules
from recsimu.simulation.episode_batch import EpisodeBatch


def draw_rules(seed, item_ids):
    """Return rules with each part present or absent. Some are so strict that lists are short."""
    rng = random.Random(seed)
    categories = {
        "genre": {item: rng.sample("abcdef", rng.choice([0, 1, 1, 2, 3])) for item in item_ids},
        "brand": {item: [f"b{rng.randrange(3)}"] for item in item_ids},
    }
    caps = [
        Cap("genre", rng.choice([1, 2])),
        Cap("genre", rng.choice([1, 3]), window=rng.choice([4, 9, 80])),
        Cap("brand", rng.choice([1, 2]), window=3),
        Cap("brand", rng.choice([0, 1]), window=rng.choice([None, 6]), category="b0"),
    ]
    return Rules(
        allowed=rng.choice([None, rng.sample(item_ids, 12), rng.sample(item_ids, 60)]),
        repeat_after=rng.choice([None, "never", 3, 70]),
        caps=rng.sample(caps, seed % 4),
        categories=categories,
    )


def is_permitted(rules, history_items, earlier_items, item):
    """Return whether `item` may follow `earlier_items` in the slate after `history_items`."""
    if rules.allowed is not None and item not in rules.allowed:
        return False
    if rules.repeat_after is not None:
        blocked_items = history_items if rules.repeat_after == "never" else history_items[-rules.repeat_after :]
        if item in blocked_items or item in earlier_items:
            return False
    for cap in rules.caps:
        column = rules.categories[cap.column]
        events = [*earlier_items, item] if cap.window is None else [*history_items, *earlier_items, item][-cap.window :]
        for category in column.get(item, ()):
            count = sum(category in column.get(other, ()) for other in events)
            if cap.category in (None, category) and count > cap.limit:
                return False
    return True


def list_permitted(rules, history_items, earlier_items, item_ids):
    return [
        item
        for item in item_ids
        if item not in earlier_items and is_permitted(rules, history_items, earlier_items, item)
    ]


def count_violations(rules, history_items, slate):
    return sum(not is_permitted(rules, history_items, slate[:index], item) for index, item in enumerate(slate))


class StepRecorder:
    """Follows every episode in ids, and checks each step with `is_permitted`."""

    def __init__(self, monkeypatch):
        self.histories = {}
        self.given_count = 0
        self.violation_count = 0
        step = EpisodeBatch.step

        def check_step(episode_batch, items):
            histories = self.get_histories(episode_batch)
            result = step(episode_batch, items)
            fitted = episode_batch.fitted
            given_slates = fitted.vocabulary.decode_items(np.maximum(items, 0).T)
            shown_slates = fitted.vocabulary.decode_items(result.items.T)
            for history, given, shown in zip(histories, given_slates, shown_slates, strict=True):
                expected = []
                for item in filter(None, given):
                    if is_permitted(fitted.rules, history, expected, item):
                        expected.append(item)
                assert list(filter(None, shown)) == expected
                self.given_count += len(list(filter(None, given)))
                self.violation_count += count_violations(fitted.rules, history, list(filter(None, given)))
                history += expected
            return result

        monkeypatch.setattr(EpisodeBatch, "step", check_step)

    def get_histories(self, episode_batch):
        histories = self.histories.setdefault(episode_batch, [None] * episode_batch.size)
        slots = np.flatnonzero(episode_batch.steps == 0)
        logged = episode_batch.initial_states.decode_histories(
            episode_batch.fitted.vocabulary, episode_batch.user[slots], episode_batch.logged[slots]
        )
        for slot, history in zip(slots, logged, strict=True):
            histories[slot] = [item for item, _ in history]
        return histories
