"""A production system behind the simulator's observation and action spaces, for fine-tuning a pretrained agent."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
import torch

from recsimu.data.context import Context
from recsimu.data.vocabulary import Histories, History
from recsimu.errors import InputError
from recsimu.features.requests import add_side_inputs
from recsimu.features.state_batch import StateBatch
from recsimu.models.bundle import ModelBundle
from recsimu.simulation import eligibility, spaces


class HasModelBundle(Protocol):
    @property
    def fitted(self) -> ModelBundle: ...


class LiveEnv(gymnasium.Env, ABC):
    """Subclasses implement `meet` and `show`. `source` is a policy or a simulator, whose `Observer` is used.

    An item that breaks the rules of `source` is not passed to `show`. If none is left, the episode is truncated.
    """

    def __init__(self, source: HasModelBundle) -> None:
        self.fitted = source.fitted
        self.observation_space = spaces.build_observation_space(self.fitted)
        self.action_space = spaces.build_action_space(self.fitted, "item")

    @abstractmethod
    def meet(self) -> History:
        """Block until the next user arrives, and return their history as (item, feedback) pairs, oldest first."""

    @abstractmethod
    def show(self, items: list[str]) -> tuple[list[str], bool, bool]:
        """Serve `items`, and return the feedback name for each, `terminated` (the user left) and `truncated`."""

    def get_user_features(self) -> Context | None:
        """Return the features of the user whom `meet` has just returned. By default, they are unknown."""
        return None

    def get_history_context(self) -> list[Context | None] | None:
        """Return the context of each event that `meet` has just returned. By default, they are unknown."""
        return None

    def get_context(self) -> Context | None:
        """Return the context of the next `show`. It is called after `meet` and after each `show`."""
        return None

    def get_outcomes(self) -> Mapping[str, Sequence[float]]:
        """Return each outcome's value for each item of the last `show`. Only a reward with outcomes needs them."""
        return {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.encoded_history = self.fitted.vocabulary.encode([self.meet()])
        history_context = self.get_history_context()
        histories = add_side_inputs(
            self.fitted.vocabulary,
            self.encoded_history,
            user_features=self.get_user_features(),
            context=self.get_context(),
            history_context=None if history_context is None else [history_context],
        )
        self.state = self.fitted.observer.observe(histories).state
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observer = self.fitted.observer
        vocabulary = self.fitted.vocabulary
        items = spaces.decode_item_actions(self.fitted, np.asarray(action), user_count=1)[:, 0]
        if self.fitted.rules:
            slates = observer.to_index_tensor(items[None])
            events = eligibility.encode_needed_events(self.fitted, self.encoded_history)
            is_violation = eligibility.find_violations(self.fitted, events, slates, torch.ones_like(slates).bool())
            items = items[~is_violation[0].cpu().numpy()]
            if not len(items):
                return self._get_observation(), 0.0, False, True, {}
        feedback_names, terminated, truncated = self.show(vocabulary.decode_items(items))
        feedback = vocabulary.encode_feedback(feedback_names)
        history = self.encoded_history
        self.encoded_history = Histories(
            offsets=np.array([0, len(history.item) + len(items)]),
            item=np.append(history.item, items),
            feedback=np.append(history.feedback, feedback),
        )
        item_tensor = observer.to_index_tensor(items)
        feedback_tensor = observer.to_index_tensor(feedback)
        for event_item, event_feedback in zip(item_tensor[:, None], feedback_tensor[:, None], strict=True):
            observer.update_state_(self.state, event_item, event_feedback)
        if vocabulary.context is not None:
            observer.set_context_(self.state, vocabulary.context.encode_requests([self.get_context()]))
        reward = self.fitted.rewards[feedback_tensor].sum().item() + self._compute_outcome_reward()
        return self._get_observation(), reward, terminated, truncated, {}

    def action_masks(self) -> np.ndarray:
        """Return the mask of `recsimu/User-v0` for the current user."""
        events = eligibility.encode_needed_events(self.fitted, self.encoded_history)
        action_mask = eligibility.build_action_mask(self.fitted, StateBatch(self.fitted.observer, self.state), events)
        return spaces.flag_eligible_actions(self.fitted, action_mask, user_count=1)[0]

    def _compute_outcome_reward(self) -> float:
        weights = {name: weight for name, weight in self.fitted.reward_weights.outcome_weights.items() if weight}
        outcomes = self.get_outcomes() if weights else {}
        if missing_names := weights.keys() - outcomes.keys():
            raise InputError(f"The reward includes the outcome {min(missing_names)!r}, so get_outcomes must return it.")
        return sum(weight * float(np.sum(outcomes[name])) for name, weight in weights.items())

    def _get_observation(self) -> np.ndarray:
        return self.state[:, 0].cpu().numpy().copy()
