"""One agent's training as a Ray task, whose updates stream to the command's process."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import ray

from recsimu.app.pipeline.agent_checkpoint import AgentCheckpoint
from recsimu.app.pipeline.agent_trainer import AgentTrainer, ContextFactory, TrainingUpdate
from recsimu.registry import RegistrySnapshot


class TrainingTask:
    """Runs a copy of `trainer`, whose `checkpoint` follows the updates that have been received."""

    def __init__(self, trainer: AgentTrainer) -> None:
        self.trainer = trainer
        function = ray.remote(_train_in_task).options(num_cpus=1, max_retries=0)
        # The snapshot is first, because unpickling the simulator looks up its model and features by name.
        self._stream = function.remote((RegistrySnapshot(), trainer))
        self._latest_refs: list[Any] = []
        """The last polled update, if there is one. It may hold the policy or an error."""

    def poll_checkpoint(self) -> AgentCheckpoint | None:
        """Return the newest checkpoint that has arrived since the previous call, without waiting."""
        checkpoint = None
        while ray.wait([self._stream], timeout=0)[0] and (update_ref := next(self._stream, None)) is not None:
            self._latest_refs = [update_ref]
            # `iterate_updates` handles the error.
            with suppress(ray.exceptions.RayError):
                checkpoint = self._receive_update(update_ref).checkpoint or checkpoint
        return checkpoint

    def iterate_updates(self, build_context: ContextFactory) -> Generator[TrainingUpdate]:
        """Yield the remaining updates. If the task's process dies, continue in this one from the last checkpoint."""
        try:
            yield from map(self._receive_update, chain(self._latest_refs, self._stream))
        except ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError:
            yield from self.trainer.iterate_updates(build_context)
        except ray.exceptions.RayTaskError as error:
            # Ray's wrapper adds a traceback to the message, which an InputError must not have.
            raise error.cause from error

    def close(self) -> None:
        ray.cancel(self._stream, force=True)

    def _receive_update(self, update_ref: Any) -> TrainingUpdate:
        update: TrainingUpdate = ray.get(update_ref)
        self.trainer.checkpoint = update.checkpoint or self.trainer.checkpoint
        return update


def _train_in_task(context: tuple[RegistrySnapshot, AgentTrainer]) -> Iterator[TrainingUpdate]:
    _, trainer = context
    yield from trainer.iterate_updates()
