"""The training workload. Unlike those of `workloads.py`, it depends on the trainer's internals."""

from itertools import islice

import recsimu
from recsimu.training.dataset import FOLD_COUNT, prepare_dataset
from recsimu.training.trainer import Trainer


def create_training_workload(log, **overrides):
    """Run steps of the adversarial phase. The unit is an example."""
    # With this many passes, the learning rate schedule outlasts the measurement.
    settings = recsimu.Settings(passes=1e4, device="cpu", **overrides)
    trainer = Trainer(prepare_dataset(log), settings)
    trainer.round = settings.first_adversarial_round
    # Batches are built many at a time, so a call must be long enough to amortize that cost.
    batch_count = 4 if settings.paper else 8 * FOLD_COUNT

    def run_steps():
        example_count = 0
        for batch in islice(trainer.stream, batch_count):
            trainer.step(batch)
            example_count += len(batch)
        return example_count

    return run_steps
