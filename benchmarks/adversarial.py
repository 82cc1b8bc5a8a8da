"""Ablate the unsupervised loss terms, and compare generated positives with up-sampled ones.

    python benchmarks/adversarial.py events.csv.gz --rare like

Each variant is trained on the first nine tenths of the events of a fraction of the users, and scored on the last
tenth of all users' events. For one seed, all variants have the same users and initial weights, so the differences
are paired.
"""

import math
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from console import create_parser, print_header, print_row
from scoring import get_test_mask

import recsimu
from recsimu.data.splits import compute_training_lengths
from recsimu.paper.bootstrap import ORIGINAL_SAMPLE, Bootstrap, compute_interval
from recsimu.paper.scoring import get_slate_positions, iterate_state_batches
from recsimu.training.dataset import prepare_dataset
from recsimu.training.trainer import SAMPLE_COUNT, Trainer

COPY_COUNT = 3
"""The number of examples that are added for each minority-class example."""
CANDIDATE_COUNT = 8


class UpsamplingTrainer(Trainer):
    """In the adversarial phase, each batch gets copies of its examples whose class is at least `min_class`."""

    def __init__(self, dataset, settings, min_class):
        super().__init__(dataset, settings)
        self.min_class = min_class

    def step(self, batch, kind=None):
        copied_rows = torch.nonzero(batch.feedback >= self.min_class).flatten().repeat(COPY_COUNT)
        if self.round >= self.settings.first_adversarial_round and len(copied_rows):
            rows = torch.cat([torch.arange(len(batch)).to(copied_rows), copied_rows])
            items = torch.cat([batch.item, self.select_items(batch[copied_rows])])
            batch = replace(batch[rows], item=items)
        super().step(batch, kind)

    def select_items(self, copies):
        return copies.item


class GeneratedPositivesTrainer(UpsamplingTrainer):
    """A copy keeps its state and feedback. Its item is the generator sample under which that feedback is likeliest."""

    @torch.no_grad()
    def select_items(self, copies):
        sampled_items = self.negative_sampler(SAMPLE_COUNT, self.random)
        priorities = self.model.generator.sample_priorities(copies.state_batch, sampled_items)
        candidates = sampled_items.items[priorities.topk(CANDIDATE_COUNT).indices.T]
        probabilities = predict_probabilities(self, copies.state_batch, candidates, copies.slot)
        best_candidates = probabilities[self.min_class :].sum(0).argmax(0, keepdim=True)
        return candidates.gather(0, best_candidates).squeeze(0)


LOSS_VARIANTS = {
    "default": lambda dataset, settings, _: Trainer(dataset, settings),
    "no unsupervised terms": lambda dataset, settings, _: Trainer(
        dataset, settings.model_copy(update={"unsupervised": False})
    ),
}
AUGMENTATION_VARIANTS = {"up-sampled positives": UpsamplingTrainer, "generated positives": GeneratedPositivesTrainer}


@torch.no_grad()
def predict_probabilities(trainer, state_batch, items, slot):
    """Return the ensemble's mean `(classes, candidates, users)` probabilities for `(candidates, users)` items."""
    discriminator = trainer.model.discriminator
    encoded = discriminator.encode(discriminator.build_context(state_batch))
    return discriminator.predict_proba(encoded, state_batch.compute_candidate_features(items), slot).mean(0)


def predict_events(trainer, dataset, log, events):
    """Return the `(classes, events)` probabilities of the logged items at the event indices `events`."""
    observer = trainer.observer
    histories = dataset.vocabulary.encode_log(log)
    slot = np.zeros(log.events, np.int8) if log.slot is None else log.slot
    chunks = []
    for chunk_events, state_batch in iterate_state_batches(observer, histories, slot, events):
        items = observer.to_index_tensor(histories.item[chunk_events])[None]
        positions = get_slate_positions(observer, slot[chunk_events], dataset)
        chunks.append(predict_probabilities(trainer, state_batch, items, positions).squeeze(1))
    return torch.cat(chunks, dim=1).cpu().numpy()


def measure_variants(log, user_fraction, seed_count, settings, rare_label, variants):
    """Return the `(seeds, replicates)` AUCs by (variant, target), and each variant's mean CPU seconds of training."""
    training_lengths = compute_training_lengths(log)
    test_events = np.flatnonzero(get_test_mask(log))
    test_users = log.get_event_users()[test_events]
    classes = np.arange(len(log.classes))
    class_masks = {"positive": classes > log.classes.negative}
    min_class = log.classes.negative + 1
    if rare_label:
        min_class = log.classes.names.index(rare_label)
        class_masks[rare_label] = classes == min_class

    bootstrap = Bootstrap(log.users)
    aucs = defaultdict(list)
    cpu_seconds = dict.fromkeys(variants, 0.0)
    for seed in range(seed_count):
        users = np.sort(np.random.default_rng(seed).permutation(log.users)[: math.ceil(user_fraction * log.users)])
        dataset = prepare_dataset(log.select_users(users, training_lengths[users]), validation=0.0)
        for variant, create_trainer in variants.items():
            trainer = create_trainer(dataset, settings.model_copy(update={"seed": seed}), min_class)
            start_time = time.process_time()
            for _ in range(settings.rounds):
                trainer.run_round()
            cpu_seconds[variant] += (time.process_time() - start_time) / seed_count
            probabilities = predict_events(trainer, dataset, log, test_events)
            for target, class_mask in class_masks.items():
                labels = class_mask[log.feedback[test_events]]
                scores = probabilities[class_mask].sum(0)
                aucs[variant, target].append(bootstrap.resample_auc(test_users, labels, scores))
    return {key: np.stack(samples) for key, samples in aucs.items()}, cpu_seconds


def main():
    parser = create_parser(__doc__)
    parser.add_argument("log")
    parser.add_argument("--rare", help="a rare positive label, which is augmented and gets a separate AUC")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.05, 0.2, 1.0], help="fractions of the users")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--members", type=int, default=1)
    parser.add_argument("--alpha", type=float, default=recsimu.Settings().alpha)
    parser.add_argument("--passes", type=float)
    parser.add_argument("--terms-only", action="store_true", help="omit the two variants that add positives")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"--seeds must be at least 2 for an interval, not {arguments.seeds}")
    log = recsimu.read_log(arguments.log)
    positive_labels = log.classes.names[log.classes.negative + 1 :]
    if arguments.rare and arguments.rare not in positive_labels:
        parser.error(f"--rare must be one of {', '.join(positive_labels)}, not {arguments.rare}")
    settings = recsimu.Settings(members=arguments.members, alpha=arguments.alpha, passes=arguments.passes)
    variants = LOSS_VARIANTS if arguments.terms_only else LOSS_VARIANTS | AUGMENTATION_VARIANTS

    print_header("Users", "Variant", "Class", "AUC", "Difference from the default (95% interval)", "CPU s")
    for user_fraction in arguments.shares:
        aucs, cpu_seconds = measure_variants(
            log,
            user_fraction=user_fraction,
            seed_count=arguments.seeds,
            settings=settings,
            rare_label=arguments.rare,
            variants=variants,
        )
        for (variant, target), samples in aucs.items():
            difference = ""
            if variant != "default":
                mean, low, high = compute_interval(samples - aucs["default", target])
                difference = f"{mean:+.4f} ({low:+.4f} to {high:+.4f})"
            auc = samples[:, ORIGINAL_SAMPLE].mean()
            print_row(f"{user_fraction:.0%}", variant, target, f"{auc:.4f}", difference, f"{cpu_seconds[variant]:.1f}")


if __name__ == "__main__":
    main()
