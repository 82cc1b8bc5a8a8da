"""The stepping loop: a batch of simulated users, one episode each. The environments, `sample` and `evaluate` use it."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.observer import Observer
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask, Availability
from recsimu.models.outcome_model import compute_expected_metrics
from recsimu.models.selection import compute_user_logits
from recsimu.simulation import eligibility
from recsimu.simulation.context_replay import ContextReplay
from recsimu.simulation.episode_history import EpisodeHistory, find_duplicates
from recsimu.simulation.executor import Backend, Executor
from recsimu.simulation.initial_states import UserSplit
from recsimu.simulation.simulator import Simulator
from recsimu.simulation.transition import MemberBlock, compute_transition, sample_responses

MAX_USERS_FOR_ALL_MEMBERS = 1024
"""Up to this batch size, one pass through all ensemble members is faster than one pass per member over its users."""
MAX_USERS_FOR_TRACED_UPDATE = 256
"""Up to this batch size, the state update is faster in ONNX Runtime, which copies, than in place in torch."""
MAX_SLATE_SIZE_FOR_TRACED_UPDATE = 16
"""The trace has a copy of the update for each position, so for a larger slate it takes too long to build."""
ALL_USERS = slice(None)
NO_ITEM = -1
"""Leaves a slate position empty, whereas PADDING_INDEX shows an item that the simulator does not know."""


class StepResult(NamedTuple):
    """The members axis has the split's members if the batch evaluates all of them, and else each user's member."""

    items: np.ndarray
    """(slate, users) what was shown, with PADDING_INDEX where `is_empty`."""
    feedback: np.ndarray
    """(slate, users)"""
    probabilities: np.ndarray
    """(members, classes, slate, users)"""
    is_penalized: np.ndarray
    """(slate, users) True for the repeats that were given the lowest class."""
    hazard: np.ndarray | None = None
    """(members, users) the probability that the session ends, given the feedback. None without sessions."""
    session_ended: np.ndarray | None = None
    """(users,)"""
    selection_features: Tensor | None = None
    """(features, slate, users) the selection model's pair features, if it corrected the probabilities."""
    outcomes: np.ndarray | None = None
    """(outcomes, slate, users) sampled given the feedback. It and `outcome_means` are None without outcomes."""
    outcome_means: np.ndarray | None = None
    """(members, classes, outcomes, slate, users) the expected outcomes given each class."""
    is_empty: np.ndarray | None = None
    """(slate, users) True where nothing was shown, or None if nowhere. There, the feedback is the negative class, and
    all probabilities and outcomes are 0."""
    is_violation: np.ndarray | None = None
    """(slate, users) True for the given items that broke a rule. None without rules."""
    is_unavailable: np.ndarray | None = None
    """(slate, users) True for the given items that had left or not yet arrived. None without a calendar."""

    def compute_expected_metrics(self) -> np.ndarray:
        """Return (members, metrics, slate, users)."""
        outcome_means = None if self.outcome_means is None else torch.from_numpy(self.outcome_means)
        return compute_expected_metrics(torch.from_numpy(self.probabilities), outcome_means).numpy()


class EpisodeBatch:
    """`size` slots, each with one episode whose feedback is sampled from one ensemble member throughout.

    With `evaluate_all_members`, every member of the split predicts every step, which measures their disagreement.
    `backend="auto"` pays for its tracing only over hundreds of steps: see `recsimu.simulation.executor`.
    With `forced=False`, users respond as if the logging policy had chosen the items, which imitates the log.
    An item that breaks the simulator's rules leaves its position empty, unless `enforces_rules` is False. So does
    one that is not in the catalog at the episode's start point.
    """

    def __init__(
        self,
        simulator: Simulator,
        size: int,
        user_split: UserSplit,
        horizon: int,
        evaluate_all_members: bool = False,
        backend: Backend = "torch",
        forced: bool = True,
        enforces_rules: bool = True,
    ) -> None:
        self.simulator = simulator
        self.fitted = simulator.fitted
        self.initial_states = simulator.initial_states
        self.size = size
        self.horizon = horizon
        self.enforces_rules = enforces_rules
        self.evaluate_all_members = evaluate_all_members or size <= MAX_USERS_FOR_ALL_MEMBERS
        self.executor = Executor(self.fitted, backend)
        self.split_users = self.initial_states.get_split_users(user_split)
        self.members = simulator.get_member_slice(user_split)
        self.state = _to_writable_tensor(np.zeros((self.observer.size, size), np.float32), self.fitted.rewards.device)
        """(size, users) the observations, which each step updates in place."""
        self.user = np.zeros(size, np.int64)
        """(users,) the logged user of each slot."""
        self.logged = np.zeros(size, np.int64)
        """(users,) the number of logged events before each episode."""
        self.steps = np.zeros(size, np.int64)
        """(users,) the number of steps in each episode so far."""
        calendar = self.fitted.calendar
        self.availability = None if calendar is None else Availability(calendar, np.zeros(size, np.uint8))
        self.corrects_selection = forced and self.fitted.active_selection is not None
        self.logging_query: np.ndarray | None = None
        """(dim, users) `ExposureEstimator.encode_users` of each start state in the current context, if corrected."""
        self.history = EpisodeHistory(simulator, size, horizon) if eligibility.needs_events(self.fitted) else None
        self.context_replay = ContextReplay(self.initial_states, size) if self.observer.context_dim else None
        self.context: np.ndarray | None = None
        """(users, columns) the tokens of the next step's context, if the fit had context."""
        self.slate_size = self.fitted.log_statistics.slate_size
        """The number of positions in the next step. Only with `backend="torch"` may it change."""
        self.user_logits = np.zeros(size, np.float32)
        """(users,) `compute_user_logits` of each user's whole log, if the simulator has a slate choice model."""

        member_indices = range(self.members.start, self.members.stop)
        bounds = np.linspace(0, size, len(member_indices) + 1).astype(int)
        self._block_sizes = np.diff(bounds)
        self._blocks: tuple[MemberBlock, ...] = (MemberBlock(ALL_USERS, self.members),)
        if not self.evaluate_all_members:
            self._blocks = tuple(
                MemberBlock(users=slice(start, stop), members=slice(member, member + 1))
                for (start, stop), member in zip(pairwise(bounds.tolist()), member_indices, strict=True)
            )

    def __getstate__(self) -> dict[str, Any]:
        """The state is pickled as an array, because `multiprocessing` would move a tensor into shared memory."""
        return vars(self) | {"state": self.state.cpu().numpy()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, state=_to_writable_tensor(fields["state"], torch.device("cpu")))

    @property
    def observer(self) -> Observer:
        return self.fitted.observer

    @property
    def state_batch(self) -> StateBatch:
        return StateBatch(self.observer, self.state)

    def reset(
        self, rng: np.random.Generator, users: np.ndarray | None = None, logged: np.ndarray | None = None
    ) -> None:
        """Start an episode in every slot, after the first `logged` events of `users`. Both default to random."""
        self.rng = rng
        member_count = len(self._block_sizes)
        # In a large batch all members get almost equally many users, so their order need not be random.
        member_order = rng.permutation(member_count) if self.evaluate_all_members else np.arange(member_count)
        self.member = np.repeat(member_order, self._block_sizes)
        self.state[:], self.user_embedding = self._start_episodes(ALL_USERS, users, logged)
        if self.context_replay:
            self._start_state = self.state.cpu().numpy().copy()
            self.set_context(self.context_replay.get_tokens(self.steps))
        elif self.corrects_selection:
            self.logging_query = self.compute_logging_query()

    def reset_slots(self, slots: np.ndarray) -> None:
        """Start episodes of random users at the indices `slots`."""
        self.state[:, slots], self.user_embedding[..., slots] = self._start_episodes(slots)
        if self.context_replay:
            self._start_state[:, slots] = self.state[:, slots].cpu().numpy()
            self.set_context(self.context_replay.get_tokens(self.steps))
        elif self.logging_query is not None:
            self.logging_query[:, slots] = self.compute_logging_query(slots)

    def set_context(self, tokens: np.ndarray) -> None:
        """Replace the context of the next step with (users, columns) `tokens`."""
        self.context = tokens
        self.observer.set_context_(self.state, tokens)
        if self.corrects_selection:
            # The logging policy would have chosen other items in another context.
            start_state = self.state.new_tensor(self._start_state)
            self.observer.set_context_(start_state, tokens)
            self.logging_query = self._encode_logging_query(start_state)

    def compute_logging_query(self, slots: slice | np.ndarray = ALL_USERS) -> np.ndarray:
        """Return `ExposureEstimator.encode_users` for the current states of `slots`."""
        return self._encode_logging_query(self.state[:, slots])

    @torch.inference_mode()
    def _encode_logging_query(self, state: Tensor) -> np.ndarray:
        return self.fitted.exposure_estimator.encode_users(StateBatch(self.observer, state)).cpu().numpy()

    def find_logged_pairs(self, items: np.ndarray) -> np.ndarray:
        """Flag the (slate, users) `items` that their user's log shows before the episode."""
        return self.simulator.seen_items.contains_in_prefix(self.user, self.logged, items)

    @torch.inference_mode()
    def _start_episodes(
        self, slots: slice | np.ndarray, users: np.ndarray | None = None, logged: np.ndarray | None = None
    ) -> tuple[Tensor, np.ndarray]:
        """Record the new episodes of `slots`, and return their observations and user embeddings."""
        if users is None:
            users = self.split_users[self.rng.integers(len(self.split_users), size=len(self.user[slots]))]
        if logged is None:
            logged = self.initial_states.sample_start_points(users, self.rng)
        self.user[slots] = users
        self.logged[slots] = logged
        self.steps[slots] = 0
        if self.availability is not None:
            self.availability.periods[slots] = self.initial_states.get_start_periods(users, logged)
        if self.history:
            self.history.reset_slots(slots, users, logged)
        if self.context_replay:
            self.context_replay.reset_slots(slots, users, logged)
        self.executor.refresh_weights()

        profiles = self.simulator.profiles.index_select(0, self.observer.to_index_tensor(users)).T
        if self.fitted.slate_choice is not None:
            self.user_logits[slots] = compute_user_logits(self.observer, profiles).cpu().numpy()
        user_embedding = self.fitted.model.discriminator.embed_user(profiles, self.members).cpu().numpy()
        if not self.evaluate_all_members:
            user_embedding = np.take_along_axis(user_embedding, self.member[None, None, slots], 0)
        state_batch = self.observer.observe_histories(self.initial_states.histories.select_users(users, logged))
        return state_batch.state, user_embedding

    def build_action_mask(self) -> ActionMask:
        """Return the items that the rules, the repeat limits and the calendar exclude from the next slates."""
        events = self.history.get_events() if self.history else None
        return eligibility.build_action_mask(self.fitted, self.state_batch, events, self.slate_size, self.availability)

    def _find_violations(self, items: np.ndarray) -> np.ndarray | None:
        rules = self.fitted.rules
        if not rules:
            return None
        events = self.history.get_events() if self.history and rules.needs_history else None
        slates = self.observer.to_index_tensor(items.T)
        is_violation = eligibility.find_violations(self.fitted, events, slates.clamp(min=0), slates != NO_ITEM)
        return is_violation.cpu().numpy().T

    @torch.inference_mode()
    def step(self, items: np.ndarray) -> StepResult:
        """Show `items`, (slate, users) rows of the vocabulary or NO_ITEM, and advance every episode."""
        is_unavailable = None
        if self.availability is not None:
            is_unavailable = self.availability.calendar.flag_unavailable(items.clip(0), self.availability.periods)
            items = np.where(is_unavailable, NO_ITEM, items)
        is_violation = self._find_violations(items)
        is_empty = items == NO_ITEM
        if is_violation is not None and self.enforces_rules:
            is_empty |= is_violation
        if np.count_nonzero(is_empty):
            items = np.where(is_empty, PADDING_INDEX, items)
        else:
            is_empty = None
        is_penalized = self._find_penalized_repeats(items)
        selection_inputs = {}
        if self.logging_query is not None:
            selection_inputs = {"logging_query": self.logging_query, "was_logged": self.find_logged_pairs(items)}
        slate_inputs = {} if is_empty is None else {"is_shown": ~is_empty}
        if self.fitted.slate_choice is not None:
            slate_inputs |= {"user_logits": self.user_logits, "choice_noise": self.rng.random(items.shape, np.float32)}
        outputs = self._advance_state(
            items=self.observer.to_index_tensor(items),
            is_empty=is_empty,
            user_embedding=self.user_embedding,
            member=self.member,
            session_step=self.steps,
            exposure_logit=self.simulator.exposure.compute_logits(self.user, items),
            uniform_noise=self.rng.random(items.shape, np.float32),
            is_repeat=is_penalized,
            **slate_inputs,
            **selection_inputs,
        )
        feedback = outputs["feedback"].cpu().numpy()
        probabilities = outputs["probabilities"].cpu().numpy()
        result = StepResult(
            items,
            feedback,
            probabilities,
            is_penalized,
            selection_features=outputs.get("selection_features"),
            is_violation=is_violation,
            is_unavailable=is_unavailable,
        )
        result = self._add_outcomes(result, items)
        if is_empty is not None:
            result = self._clear_positions(result, is_empty)
        self.steps += 1
        if self.context_replay:
            self.set_context(self.context_replay.get_tokens(self.steps))
        if self.history:
            self.history.record_step(items, result.feedback, is_empty)
        if "hazard" not in outputs:
            return result
        hazard = outputs["hazard"].cpu().numpy()
        session_ended = self.rng.random(self.size, np.float32) < self.select_assigned_member(hazard)
        return result._replace(hazard=hazard, session_ended=session_ended)

    def _clear_positions(self, result: StepResult, is_empty: np.ndarray) -> StepResult:
        return result._replace(
            feedback=np.where(is_empty, self.observer.classes.negative, result.feedback),
            probabilities=result.probabilities * ~is_empty,
            outcomes=None if result.outcomes is None else result.outcomes * ~is_empty,
            is_empty=is_empty,
        )

    def _add_outcomes(self, result: StepResult, items: np.ndarray) -> StepResult:
        """Predict and sample any outcomes of `items`. `state` must still have the context that they were shown in."""
        model = self.fitted.outcome_model
        if model is None:
            return result
        to_tensor = self.observer.to_index_tensor
        prediction = model.predict_outcomes(
            user_embedding=self.simulator.outcome_user_embeddings[to_tensor(self.user), self.members].permute(1, 2, 0),
            context=self.state[self.observer.context],
            embeddings=self.observer.lookup_embeddings(to_tensor(items)),
            members=self.members,
            pair_features=result.selection_features,
        )
        member = self.member.reshape(1, 1, 1, 1, -1)
        probabilities, magnitudes = (np.take_along_axis(values.cpu().numpy(), member, 0) for values in prediction)
        return result._replace(
            outcomes=model.sample_outcomes(probabilities[0], magnitudes[0], result.feedback, self.rng),
            outcome_means=prediction.means.cpu().numpy() if self.evaluate_all_members else probabilities * magnitudes,
        )

    def _advance_state(self, items: Tensor, is_empty: np.ndarray | None, **inputs: np.ndarray) -> dict[str, Tensor]:
        """Call `sample_responses`, and update `state` with the events of the positions that are not empty."""
        is_small = self.size <= MAX_USERS_FOR_TRACED_UPDATE and len(items) <= MAX_SLATE_SIZE_FOR_TRACED_UPDATE
        if self.executor.uses_onnx and is_small and is_empty is None:
            outputs = self.executor.run_function(
                key=("transition", self.size, self._blocks, self.corrects_selection),
                function=partial(compute_transition, self.fitted, self._blocks),
                state=self.state,
                items=items,
                **inputs,
            )
            self.state.copy_(outputs["next_state"])
            return outputs
        outputs = self.executor.run_function(
            key=("responses", self.size, self._blocks, self.corrects_selection, is_empty is None),
            function=partial(sample_responses, self.fitted, self._blocks),
            state=self.state,
            items=items,
            repeat_counts=self.state_batch.count_repeats(items),
            **inputs,
        )
        for position, position_items in enumerate(items):
            idle_users = None if is_empty is None else np.flatnonzero(is_empty[position])
            idle_states = None if idle_users is None else self.state[:, idle_users]
            self.observer.update_state_(
                self.state, position_items, outputs["feedback"][position], outputs["embeddings"][:, position]
            )
            if idle_states is not None:
                self.state[:, idle_users] = idle_states
        return outputs

    def select_assigned_member(self, values: np.ndarray) -> np.ndarray:
        """Reduce (members, ..., users) to (..., users) by taking each user's ensemble member."""
        if not self.evaluate_all_members:
            return values[0]
        return np.moveaxis(values[self.member, ..., np.arange(self.size)], 0, -1)

    def _find_penalized_repeats(self, items: np.ndarray) -> np.ndarray:
        """Flag the items that get the lowest class: duplicates in a slate, and all repeats if the log has none."""
        if self.history and not self.fitted.log_statistics.has_repeats:
            return self.history.find_repeats(items)
        return find_duplicates(items)


def to_step_items(slates: Tensor) -> np.ndarray:
    """Convert a built-in policy's (users, slate) `slates`, whose padding means no item, to the argument of `step`."""
    items = slates.T.cpu().numpy()
    return np.where(items == PADDING_INDEX, NO_ITEM, items)


@torch.inference_mode(False)
def _to_writable_tensor(state: np.ndarray, device: torch.device) -> Tensor:
    """A tensor created in inference mode could not be updated outside it."""
    return torch.tensor(state, device=device)
