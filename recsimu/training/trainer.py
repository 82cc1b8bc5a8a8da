"""The trainer: it pretrains the generator, pretrains the discriminator, and then trains both adversarially."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from enum import Enum, auto
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from recsimu.features.config import EncoderConfig
from recsimu.features.state_batch import CandidateFeatures
from recsimu.models.base import GeneratorOutput, NegativeSampler
from recsimu.models.gan import RecSimu, create_torch_generator, resolve_device, seed_default_generator
from recsimu.models.registry import resolve_model_config
from recsimu.runtime.threads import limit_threads
from recsimu.settings import Settings
from recsimu.training import losses
from recsimu.training.batches import CHUNK_EVENTS, Batch, BatchLoader
from recsimu.training.dataset import Dataset
from recsimu.training.losses import DiscriminatorOutput
from recsimu.training.shrinkage import ItemScales, apply_item_scales, estimate_item_scales
from recsimu.training.validation import ValidationScore, compute_validation_score

SAMPLE_COUNT = 128
"""The size of the item sample for the generator's normalizer."""
MIN_STEPS_PER_EPOCH = 32
"""On a small log the batch size is lowered to give this many steps, but not below MIN_BATCH_SIZE."""
MIN_BATCH_SIZE = 16
MIN_CACHED_PASSES = 2
MIN_BAGGING_USERS = 20
"""With fewer users, every member trains on all of them: excluding one costs more accuracy than it adds diversity."""

FULL_RATE_STEPS = 1600
"""A longer training lowers the peak learning rate in proportion, down to MIN_LEARNING_RATE_FRACTION of it."""
MIN_LEARNING_RATE_FRACTION = 0.4
DECAY_STEP_FRACTION = 0.6
"""The learning rate decays linearly to 0 over this final fraction of the steps."""

CALIBRATION_EXAMPLE_COUNT = 32_768
"""The number of logged events from which shrinkage and gate limits are estimated."""
CALIBRATION_BATCH_COUNT = 8
RECALIBRATION_STEP_COUNT = 60


class DivergenceError(ArithmeticError):
    """Training produced values that are not finite."""


class StepKind(Enum):
    IMITATION = auto()
    """The generator learns L_G_sup."""
    SUPERVISED = auto()
    """The discriminator learns the logged feedback."""
    SUPERVISED_WITH_IMITATION = auto()
    """Both of the above. It replaces the two kinds below for a model without an adversarial head."""
    DISCRIMINATOR_PRETRAINING = auto()
    """The discriminator learns α L_D_sup, with generated examples."""
    ADVERSARIAL = auto()
    """The discriminator learns L_D, then the generator learns L_G."""


class Trainer:
    """Trains the model that `settings` names: call `run_round` `rounds` times, then `finalize_model`.

    With `prefetch`, a second thread builds batches while this one trains. The result is the same.
    """

    def __init__(self, dataset: Dataset, settings: Settings, *, prefetch: bool = False) -> None:
        model_config = resolve_model_config(settings)
        self.settings = settings
        self.config = model_config.training
        self.prefetch = prefetch
        self.rounds = settings.rounds
        self.first_adversarial_round = settings.first_adversarial_round
        self.round = 0
        """The current round, counted from 1."""
        self.step_count = 0
        self.examples = 0
        """The number of examples processed, summed over ensemble members."""
        self.ensemble_size = settings.members
        """The number of members whose loss the validation score estimates."""

        self.batches = BatchLoader(
            dataset,
            n=settings.n,
            device=resolve_device(settings.device),
            seed=settings.seed,
            encoder_config=EncoderConfig(blocks=settings.features, lockout=dataset.lockout),
        )
        epoch_size = self.batches.examples
        self.batch_size = min(settings.batch_size, max(epoch_size // MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE))
        self.passes = settings.passes or self.config.get_default_passes(epoch_size)
        self.steps_per_round = math.ceil(self.passes * epoch_size / self.batch_size / self.rounds)
        if self.passes >= MIN_CACHED_PASSES:
            self.batches.enable_cache()
        self.stream = self.batches.iterate_training(
            self.batch_size, self.config.future_events_fraction, upsample=self.config.upsample_positives
        )

        self.observer = self.batches.observers[0]
        self.model = RecSimu(self.observer, dataset.log_statistics, settings, model_config)
        self.negative_sampler = NegativeSampler(self.observer, torch.tensor(dataset.counts))
        self.random = create_torch_generator(self.observer.item_embeddings, settings.seed)
        self.bagging_mask = self._sample_bagging_mask(user_count=len(dataset.histories))
        self.generator_optimizer = self._create_optimizer([self.model.generator])
        self.discriminator_optimizer = self._create_optimizer([self.model.discriminator, self.model.session_end])

    def train_round(self) -> ValidationScore:
        """Train for one round and return the validation score."""
        self.run_round()
        return self.compute_validation_score()

    @limit_threads()
    def run_round(self) -> None:
        """Train for one round. Raise `DivergenceError` if a weight is no longer finite."""
        self.round += 1
        batches = islice(self.stream, self.steps_per_round)
        with self._seed_dropout():
            if self.prefetch:
                # Batches and step kinds share one random generator, so one thread must draw both, in this order.
                steps = ((batch, self._sample_step_kind()) for batch in batches)
                with closing(prefetch_items(steps, buffer_size=CHUNK_EVENTS // self.batch_size + 1)) as prefetched:
                    for batch, kind in prefetched:
                        self.step(batch, kind)
            else:
                for batch in batches:
                    self.step(batch)
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise DivergenceError(f"Training diverged in round {self.round}.")

    def step(self, batch: Batch, kind: StepKind | None = None) -> None:
        """Update the networks on `batch`. By default, `kind` is sampled from the schedule of the current round."""
        kind = kind or self._sample_step_kind()
        self.step_count += 1
        self.examples += len(batch) * (1 if kind is StepKind.IMITATION else self.model.discriminator.members)
        self._set_learning_rate(self._compute_learning_rate())
        match kind:
            case StepKind.IMITATION:
                self._run_imitation_step(batch)
            case StepKind.SUPERVISED:
                self._run_supervised_step(batch)
            case StepKind.SUPERVISED_WITH_IMITATION:
                self._run_supervised_step(batch)
                self._run_imitation_step(batch)
            case StepKind.DISCRIMINATOR_PRETRAINING:
                self._run_discriminator_pretraining_step(batch)
            case StepKind.ADVERSARIAL:
                self._run_adversarial_step(batch)

    @limit_threads()
    def compute_validation_score(self) -> ValidationScore:
        """Score the validation events. Raise `DivergenceError` if the objective is not finite."""
        with _use_evaluation_mode(self.model):
            score = compute_validation_score(
                self.model, self._validation_batches, self.negative_sampler, self.ensemble_size
            )
        if not math.isfinite(score.objective):
            raise DivergenceError(f"The validation loss is not finite after round {self.round}.")
        return score

    @limit_threads()
    def finalize_model(self) -> RecSimu:
        """Shrink unconfirmed item effects, freeze the networks, fit the gate limits, and return the model."""
        batch_size = min(CALIBRATION_EXAMPLE_COUNT, self.batches.examples) // CALIBRATION_BATCH_COUNT + 1
        stream = self.batches.iterate_training(batch_size, future_events_fraction=1.0)
        batches = list(islice(stream, CALIBRATION_BATCH_COUNT))
        if not self.bagging_mask.all():
            with _use_evaluation_mode(self.model):
                scales = estimate_item_scales(self.model, batches, self.bagging_mask)
            if min(scales.values()) < 1:
                self._shrink_and_recalibrate(scales)
        self.model.requires_grad_(False).eval()
        discriminator = self.model.discriminator
        discriminator.fit_gate_limits(
            (batch.encode_users(discriminator), batch.compute_logged_candidates()) for batch in batches
        )
        return self.model

    def _sample_step_kind(self) -> StepKind:
        if self.round <= self.settings.generator_rounds:
            return StepKind.IMITATION
        if self.batches.rng.random() >= self.settings.game_share:
            return StepKind.SUPERVISED
        if not self.model.discriminator.has_adversarial_head:
            return StepKind.SUPERVISED_WITH_IMITATION
        if self.round >= self.first_adversarial_round and self.settings.unsupervised:
            return StepKind.ADVERSARIAL
        return StepKind.DISCRIMINATOR_PRETRAINING

    def _run_imitation_step(self, batch: Batch) -> None:
        _apply_gradients(self.generator_optimizer, self._run_generator(batch).supervised_loss.mean())

    def _run_supervised_step(self, batch: Batch) -> None:
        candidates = batch.compute_logged_candidates()
        probabilities = batch.predict_proba(self.model.discriminator, candidates)[:, :, 0]
        loss = self.settings.alpha * losses.feedback_loss(probabilities, batch.feedback)
        self._update_discriminator(batch, candidates, loss)

    def _run_discriminator_pretraining_step(self, batch: Batch) -> None:
        with torch.no_grad():
            generator_output = self._run_generator(batch)
        candidates, logged, generated = self._run_discriminator(batch, generator_output)
        y = self.model.discriminator.map_labels(batch.feedback)
        # α also scales this loss, so that Adam's moment estimates stay valid in the adversarial rounds.
        loss = self.settings.alpha * losses.discriminator_supervised_loss(logged, generated, y, self.settings.lam)
        self._update_discriminator(batch, candidates, loss)

    def _run_adversarial_step(self, batch: Batch) -> None:
        settings = self.settings
        discriminator = self.model.discriminator
        generator_output = self._run_generator(batch)

        candidates, logged, generated = self._run_discriminator(batch, generator_output)
        y = discriminator.map_labels(batch.feedback)
        supervised_loss = losses.discriminator_supervised_loss(logged, generated, y, settings.lam)
        unsupervised_loss = losses.discriminator_unsupervised_loss(logged, generated)
        discriminator_loss = losses.discriminator_loss(unsupervised_loss, supervised_loss, settings.alpha)
        self._update_discriminator(batch, candidates, discriminator_loss)

        if generator_output.log_probability is None:
            # An embedding needs a gradient through the updated discriminator. A sampled item needs only its output.
            with torch.no_grad():
                encoded = batch.encode_users(discriminator)
            (generated,) = _split_outputs(*discriminator.classify_action(encoded, generator_output.action, batch.slot))
        unsupervised_loss = losses.generator_unsupervised_loss(generated, generator_output.log_probability)
        generator_loss = losses.generator_loss(unsupervised_loss, generator_output.supervised_loss, settings.beta)
        # Adam is invariant to a constant scale. This one keeps the moment estimates of pretraining valid.
        _apply_gradients(self.generator_optimizer, generator_loss.mean() / (1 + settings.beta))

    def _run_generator(self, batch: Batch) -> GeneratorOutput:
        sampled_items = self.negative_sampler(SAMPLE_COUNT, self.random)
        return self.model.generator.forward_train(batch.state_batch, batch.item, sampled_items)

    def _run_discriminator(
        self, batch: Batch, generator_output: GeneratorOutput
    ) -> tuple[CandidateFeatures, DiscriminatorOutput, DiscriminatorOutput]:
        """Return the candidates, of which the first is the logged item, then D(s, a) and D(s, G(s))."""
        discriminator = self.model.discriminator
        encoded = batch.encode_users(discriminator)
        if generator_output.log_probability is None:
            candidates = batch.compute_logged_candidates()
            (logged,) = _split_outputs(*discriminator.classify_action(encoded, candidates, batch.slot))
            embeddings = generator_output.action.detach()
            (generated,) = _split_outputs(*discriminator.classify_action(encoded, embeddings, batch.slot))
        else:
            # Sampled items are classified together with the logged ones, in one pass.
            items = torch.cat([batch.item[None], generator_output.action])
            candidates = batch.state_batch.compute_candidate_features(items)
            logged, generated = _split_outputs(*discriminator.classify_action(encoded, candidates, batch.slot))
        return candidates, logged, generated

    def _update_discriminator(self, batch: Batch, candidates: CandidateFeatures, loss: Tensor) -> None:
        """Add the session-end loss to `loss`, `(members, users)`, and train each member on its in-bag users."""
        if self.model.session_end is not None:
            assert batch.session_ended is not None
            logits = self.model.session_end(batch.state_batch, candidates.select_candidate(0), batch.session_step)
            loss = loss + losses.session_end_loss(logits[:, :, 0], batch.feedback, batch.session_ended)
        in_bag_loss = loss * self.bagging_mask.index_select(1, batch.user)
        _apply_gradients(self.discriminator_optimizer, in_bag_loss.mean(1).sum())

    def _shrink_and_recalibrate(self, scales: ItemScales) -> None:
        """Scale the item effects, then briefly retrain the other weights so that the predictions are calibrated."""
        frozen_weights = apply_item_scales(scales)
        initial_learning_rate = MIN_LEARNING_RATE_FRACTION * self.settings.learning_rate
        with self._seed_dropout():
            for step_index, batch in enumerate(islice(self.stream, RECALIBRATION_STEP_COUNT)):
                self._set_learning_rate(initial_learning_rate * (1 - step_index / RECALIBRATION_STEP_COUNT))
                self._run_supervised_step(batch)
                for weights in frozen_weights:
                    weights.restore_values()

    def _compute_learning_rate(self) -> float:
        if self.config.learning_rate_schedule == "constant":
            return self.settings.learning_rate
        # The extra step keeps the learning rate of the last step above 0.
        total_steps = self.rounds * self.steps_per_round + 1
        peak_fraction = min(max(FULL_RATE_STEPS / total_steps, MIN_LEARNING_RATE_FRACTION), 1.0)
        decay = min(1.0, (1 - self.step_count / total_steps) / DECAY_STEP_FRACTION)
        return self.settings.learning_rate * peak_fraction * decay

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in (*self.discriminator_optimizer.param_groups, *self.generator_optimizer.param_groups):
            group["lr"] = learning_rate

    def _create_optimizer(self, networks: Iterable[nn.Module | None]) -> torch.optim.AdamW:
        parameters = [
            parameter
            for network in networks
            if network is not None
            for parameter in network.parameters()
            if parameter.requires_grad
        ]
        matrices = [parameter for parameter in parameters if _is_weight_matrix(parameter)]
        other_parameters = [parameter for parameter in parameters if not _is_weight_matrix(parameter)]
        groups = [
            {"params": matrices, "weight_decay": self.config.weight_decay},
            {"params": other_parameters, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _sample_bagging_mask(self, user_count: int) -> Tensor:
        """Return `(members, users)`: 1 where a member trains on a user, else 0."""
        member_count = self.model.discriminator.members
        uniform_noise = np.random.default_rng([self.settings.seed, 1]).random((member_count, user_count))
        uses_bagging = member_count > 1 and user_count >= MIN_BAGGING_USERS
        fraction = self.config.bagging_fraction if uses_bagging else 1.0
        return self.observer.to_index_tensor(uniform_noise < fraction).float()

    def _seed_dropout(self) -> AbstractContextManager[None]:
        """Make layers that use torch's default generator, such as dropout, reproducible on the CPU."""
        rng = np.random.default_rng([self.settings.seed, 2, self.step_count])
        return seed_default_generator(int(rng.integers(2**31)))

    @cached_property
    def _validation_batches(self) -> list[Batch]:
        return list(self.batches.iterate_validation())


def get_default_passes(examples: int, paper: bool) -> float:
    """Return the number of epochs that a built-in model trains for on `examples` events, if `passes` is not set."""
    return resolve_model_config(Settings(paper=paper)).training.get_default_passes(examples)


def prefetch_items[Item](items: Iterator[Item], buffer_size: int) -> Generator[Item]:
    """Yield `items` in order, while another thread computes up to `buffer_size` of them ahead. No item may be None."""
    # OpenMP's thread count is thread-local.
    executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
    try:
        futures = deque(executor.submit(next, items, None) for _ in range(buffer_size))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


def _apply_gradients(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one step on `loss`. Only the parameters of `optimizer` receive gradients."""
    loss.backward(inputs=[parameter for group in optimizer.param_groups for parameter in group["params"]])
    optimizer.step()
    optimizer.zero_grad()


def _split_outputs(real: Tensor, fake: Tensor) -> list[DiscriminatorOutput]:
    """Split the result of `classify_action` into one output for each candidate."""
    return [DiscriminatorOutput(*pair) for pair in zip(real.unbind(2), fake.unbind(2), strict=True)]


def _is_weight_matrix(parameter: Tensor) -> bool:
    """Ensemble layers have `(members, outputs, inputs)` weights and `(members, outputs, 1)` biases."""
    return parameter.ndim in (2, 3) and parameter.shape[-1] > 1


@contextmanager
def _use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
