"""The experiments' models: their names, their hyperparameter grids, and their construction."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from recsimu.features.observer import Observer
from recsimu.features.state_batch import StateBatch
from recsimu.models.base import NegativeSampler
from recsimu.models.gan import create_torch_generator, resolve_device
from recsimu.paper import baselines
from recsimu.settings import Settings, apply_overrides
from recsimu.training.batches import BatchLoader
from recsimu.training.dataset import Dataset
from recsimu.training.trainer import MIN_BATCH_SIZE, MIN_STEPS_PER_EPOCH, DivergenceError, Trainer

# The model names are values in the output tables, and part of the keys of stored trainings.
LITERAL_MODEL = "literal RecSimu"
DEFAULT_MODEL = "our default"
LITERAL_GENERATOR = "literal generator"
DEFAULT_GENERATOR = "ours"
"""The default model with its generator in every step, like the literal one. With the default of three steps in ten,
the generator would see under a third as many examples as its baselines."""

PREDICTORS = ("Random", "LR", "GRU", "GAN", "GAN-s", LITERAL_MODEL, DEFAULT_MODEL)
ABLATIONS: dict[str, dict[str, Any]] = {
    "RecSimu-1": {"fake_classes": "one"},
    "RecSimu-2": {"beta": 0.0},
    "RecSimu-3": {"unsupervised": False},
}
RANKING_BASELINES: dict[str, type[baselines.RankingNetwork]] = {
    "FM": baselines.FactorizationMachine,
    "Wide & Deep": baselines.WideAndDeep,
    "GRU4Rec": baselines.GRU4Rec,
}
RECOMMENDERS = {name: name for name in RANKING_BASELINES} | {
    LITERAL_GENERATOR: LITERAL_MODEL,
    DEFAULT_GENERATOR: DEFAULT_GENERATOR,
}
"""Maps each recommender to the model whose training produces it."""

PAPER_SETTINGS = Settings(paper=True)
LEARNING_RATES = (0.001, 0.003, 0.01, 0.03)
GAN_LEARNING_RATES = (0.0003, 0.001, 0.003, 0.01)
"""Without a supervised loss, a GAN collapses at the highest of `LEARNING_RATES`."""
LEARNING_RATES_AND_WEIGHTS = ((0.001, 1.0), (0.001, 30.0), (0.005, 3.0), (0.005, 100.0))


class ExperimentModel(Protocol):
    observer: Observer

    def fit(self) -> int:
        """Train the model, and return the number of training examples processed."""


@runtime_checkable
class Predictor(ExperimentModel, Protocol):
    def predict(self, state_batch: StateBatch, items: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the score for F1 and AUC, and the probability of a positive. Both are `(users,)`."""


@runtime_checkable
class Recommender(ExperimentModel, Protocol):
    def score_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        """Return `(users, items)` scores. A higher score ranks an item earlier."""


class GANAdapter:
    """Presents RecSimu's discriminator as a `Predictor`, and its generator as a `Recommender`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.observer = trainer.observer

    def fit(self) -> int:
        # Divergence is detected from non-finite predictions, as for the baselines.
        with suppress(DivergenceError):
            while self.trainer.round < self.trainer.rounds:
                self.trainer.run_round()
        return self.trainer.examples

    def predict(self, state_batch: StateBatch, items: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """The literal model's score is the paper's, p(real positive | s, a). The default's is its probability."""
        discriminator = self.trainer.model.discriminator
        encoded = discriminator.encode(discriminator.build_context(state_batch))
        candidates = state_batch.compute_candidate_features(items[None])
        # (members, classes, users), without the axis of the single candidate.
        class_probabilities = discriminator.predict_proba(encoded, candidates, positions).squeeze(2)
        positive_classes = slice(self.observer.classes.negative + 1, None)
        probabilities = class_probabilities[:, positive_classes].sum(1).mean(0)
        if not self.trainer.settings.paper:
            return probabilities, probabilities
        real_log_probabilities, _ = discriminator.classify_action(encoded, candidates, positions)
        _, real_positive_scores = real_log_probabilities.squeeze((0, 2))
        return real_positive_scores, probabilities

    def score_items(self, state_batch: StateBatch, items: Tensor) -> Tensor:
        return self.trainer.model.generator.score_items(state_batch, items)


@dataclass(frozen=True)
class TrainingSpec:
    """The inputs of one training. Equal specs are trained once, however many experiments use them."""

    model: str
    example_count: int
    seed: int
    learning_rate: float | None = None
    weight: float | None = None
    """The supervised loss weight: α and β of the literal models, α of the default, or the cross-entropy's in GAN-s."""
    n: int = PAPER_SETTINGS.n
    lam: float = PAPER_SETTINGS.lam
    is_recommender: bool = False
    """Whether to compute the ranking scores too."""

    @property
    def key(self) -> str:
        # Stored trainings are named by the digest of exactly this text, so it must not follow the names in the code.
        text = (
            f"Job(model={self.model!r}, examples={self.example_count!r}, seed={self.seed!r}, "
            f"learning_rate={self.learning_rate!r}, weight={self.weight!r}, n={self.n!r}, lam={self.lam!r}, "
            f"ranks={self.is_recommender!r})"
        )
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def list_candidate_specs(model: str, example_count: int, settings: Settings) -> list[TrainingSpec]:
    """Return the specs that `model` is tuned over: one for Random, and four for every other model."""
    base_settings = settings if model in (DEFAULT_MODEL, DEFAULT_GENERATOR) else PAPER_SETTINGS
    return [
        TrainingSpec(
            model=model,
            example_count=example_count,
            seed=settings.seed,
            learning_rate=learning_rate,
            weight=weight,
            n=base_settings.n,
            lam=base_settings.lam,
            is_recommender=model in RECOMMENDERS.values(),
        )
        for learning_rate, weight in _get_grid(model, settings)
    ]


def _get_grid(model: str, settings: Settings) -> list[tuple[float | None, float | None]]:
    """Return (learning rate, weight) pairs. A model without a weight to tune gets four learning rates."""
    if model == "Random":
        return [(None, None)]
    if model == "GAN":
        return [(learning_rate, None) for learning_rate in GAN_LEARNING_RATES]
    if model == DEFAULT_MODEL:
        learning_rates = (settings.learning_rate, 4 * settings.learning_rate)
        return list(product(learning_rates, (settings.alpha, 10 * settings.alpha)))
    if model == DEFAULT_GENERATOR:
        return [(learning_rate, settings.alpha) for learning_rate in LEARNING_RATES]
    if model in ("GAN-s", LITERAL_MODEL, "RecSimu-1", "RecSimu-2"):
        return list(LEARNING_RATES_AND_WEIGHTS)
    return [(learning_rate, None) for learning_rate in LEARNING_RATES]


def get_batch_size(dataset: Dataset) -> int:
    """Return the paper's batch size, reduced on a small log in the same way as in `Trainer`."""
    event_count = int(dataset.training_lengths.sum())
    return min(PAPER_SETTINGS.batch_size, max(event_count // MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE))


def build_model(spec: TrainingSpec, dataset: Dataset, settings: Settings) -> ExperimentModel:
    """Return the untrained model of `spec`. `settings` configures the default model, and the device of all models."""
    batch_size = get_batch_size(dataset)
    loader = BatchLoader(dataset, spec.n, resolve_device(settings.device), spec.seed)
    observer = loader.observers[0]
    if spec.learning_rate is None:
        return baselines.RandomPredictor(observer, spec.seed)
    if spec.model in (LITERAL_MODEL, DEFAULT_MODEL, DEFAULT_GENERATOR, *ABLATIONS):
        # Subtracting half an example keeps a rounding error from adding a step to every round.
        epochs = (spec.example_count - 0.5) / loader.examples
        return GANAdapter(Trainer(dataset, _build_gan_settings(spec, settings, epochs=epochs, batch_size=batch_size)))

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed)
        network = _build_baseline_network(spec, dataset, observer)
    baseline_class = baselines.RankingBaseline if spec.model in RANKING_BASELINES else baselines.FeedbackBaseline
    return baseline_class(
        network,
        loader,
        batch_size=batch_size,
        step_count=spec.example_count // batch_size,
        learning_rate=spec.learning_rate,
    )


def _build_baseline_network(spec: TrainingSpec, dataset: Dataset, observer: Observer) -> baselines.BaselineNetwork:
    if spec.model in RANKING_BASELINES:
        item_counts = torch.tensor(dataset.counts)
        return RANKING_BASELINES[spec.model](
            item_counts=item_counts,
            negative_sampler=NegativeSampler(observer, item_counts),
            torch_generator=create_torch_generator(observer.item_embeddings, spec.seed),
        )
    if spec.model == "LR":
        return baselines.LogisticRegression(window_length=observer.n)
    if spec.model == "GRU":
        return baselines.GRUClassifier()
    return baselines.FeedbackGAN(supervised_weight=spec.weight or 0.0)


def _build_gan_settings(spec: TrainingSpec, default_settings: Settings, *, epochs: float, batch_size: int) -> Settings:
    weight = spec.weight or 1.0
    overrides: dict[str, Any] = {
        "passes": epochs,
        "batch_size": batch_size,
        "device": default_settings.device,
        "alpha": weight,
        "learning_rate": spec.learning_rate,
        "seed": spec.seed,
        "rounds": PAPER_SETTINGS.rounds,
    }
    if spec.model == DEFAULT_MODEL:
        return apply_overrides(Settings, default_settings, overrides | {"members": 1})
    if spec.model == DEFAULT_GENERATOR:
        return apply_overrides(Settings, default_settings, overrides | {"members": 1, "game_share": 1.0})
    overrides |= {"beta": weight, "n": spec.n, "lam": spec.lam}
    return apply_overrides(Settings, PAPER_SETTINGS, overrides | ABLATIONS.get(spec.model, {}))
