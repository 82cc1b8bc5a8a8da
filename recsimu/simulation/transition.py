"""One step as functions of tensors: users are shown items, give feedback, and may end their sessions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from recsimu.features.state_batch import StateBatch
from recsimu.models.base import UserContext
from recsimu.models.bundle import ModelBundle
from recsimu.models.selection import correct_probabilities
from recsimu.models.slate_choice import SlateDistribution, compute_positive_logits, replace_positive_probability


class MemberBlock(NamedTuple):
    """A contiguous range of users, and the ensemble members that are evaluated for them."""

    users: slice
    members: slice


@dataclass(frozen=True, eq=False)
class _StateSlice(StateBatch):
    """A range of the users of `parent`, whose derived features are computed once for all ranges."""

    parent: StateBatch
    users: slice

    @property
    def short_term_features(self) -> Tensor:
        return self.parent.short_term_features[:, self.users]

    @property
    def tenure_features(self) -> Tensor:
        return self.parent.tenure_features[:, self.users]


@dataclass(frozen=True, eq=False)
class _StateWithRepeatCounts(StateBatch):
    """Takes the step's repeat counts as an input, because a trace cannot contain their fast, sparse computation."""

    repeat_counts: Tensor

    def count_repeats(self, items: Tensor) -> Tensor:
        return self.repeat_counts


def sample_responses(
    fitted: ModelBundle,
    blocks: tuple[MemberBlock, ...],
    *,
    state: Tensor,
    user_embedding: Tensor,
    member: Tensor,
    session_step: Tensor,
    items: Tensor,
    exposure_logit: Tensor,
    uniform_noise: Tensor,
    is_repeat: Tensor,
    repeat_counts: Tensor | None = None,
    logging_query: Tensor | None = None,
    was_logged: Tensor | None = None,
    is_shown: Tensor | None = None,
    user_logits: Tensor | None = None,
    choice_noise: Tensor | None = None,
) -> dict[str, Tensor]:
    """Sample each user's feedback on `items`. No input is modified.

    Args:
        state: (size, users) observations.
        user_embedding: (members, dim, users) for the members of each user's block.
        member: (users,) the index, within the block's members, of the one that the feedback is sampled from.
        session_step: (users,) the number of earlier steps in the episode.
        items, exposure_logit, uniform_noise: (slate, users).
        is_repeat: (slate, users) True where the feedback is forced to the lowest class.
        repeat_counts: `StateBatch.count_repeats(items)`, if the caller has computed it.
        logging_query, was_logged: the arguments of `compute_selection_features`. Without them, the feedback is that
            on items which the logging policy chose.
        is_shown: (slate, users) False at the empty positions, if there are any. They do not compete.
        user_logits, choice_noise: (users,) and (slate, users) inputs of `fitted.slate_choice`, if there is one.

    Returns:
        feedback: (slate, users).
        probabilities: (members, classes, slate, users).
        embeddings: (columns, slate, users) of `items`, for the state update.
        selection_features: those of `compute_selection_features`, if it was called.
        hazard: (members, users), only if the model has a session-end head.
    """
    discriminator = fitted.model.discriminator
    session_end = fitted.model.session_end
    slate_size = fitted.log_statistics.slate_size
    state_batch = StateBatch(fitted.observer, state)
    if repeat_counts is not None:
        state_batch = _StateWithRepeatCounts(fitted.observer, state, repeat_counts)
    candidates = state_batch.compute_candidate_features(items)
    positions = (
        torch.arange(len(items), device=items.device)[:, None].clamp(max=slate_size - 1) if slate_size > 1 else None
    )
    uses_future_events = torch.ones(len(state_batch), device=state.device)

    outputs = {"embeddings": candidates.embeddings}
    if logging_query is not None and was_logged is not None:
        outputs["selection_features"] = compute_selection_features(
            fitted, logging_query, was_logged, items, candidates.embeddings
        )

    block_probabilities = []
    block_end_logits = []
    for users, members in blocks:
        block_states = state_batch
        block_candidates = candidates
        if len(blocks) > 1:
            block_states = _StateSlice(fitted.observer, state[:, users], parent=state_batch, users=users)
            block_candidates = candidates[users]
        context = UserContext(
            state_batch=block_states,
            user_embedding=user_embedding[..., users],
            uses_future_events=uses_future_events[users],
            members=members,
            exposure_logit=exposure_logit[:, users],
            simulated=True,
        )
        encoded = discriminator.encode(context)
        probabilities = discriminator.predict_proba(encoded, block_candidates, positions)
        if fitted.selection is not None and "selection_features" in outputs:
            coefficients = fitted.selection.simulation.coefficients[members]
            probabilities = correct_probabilities(
                probabilities,
                outputs["selection_features"][..., users],
                coefficients,
                fitted.selection.evidence.max_shifts,
            )
        block_probabilities.append(probabilities)
        if session_end is not None:
            block_end_logits.append(session_end(block_states, block_candidates, session_step[users], members))

    probabilities = _concatenate_blocks(block_probabilities)
    if len(items) > 1 or not fitted.log_statistics.has_repeats:
        lowest_class = torch.eye(len(fitted.rewards), device=items.device)[0, :, None, None]
        probabilities = torch.where(is_repeat, lowest_class, probabilities)
    sampled_probabilities = _select_member(probabilities, member)
    if user_logits is not None and choice_noise is not None:
        sizes = torch.full_like(member, len(items)) if is_shown is None else is_shown.sum(0).clamp(min=1)
        is_eligible = ~is_repeat if is_shown is None else is_shown & ~is_repeat
        probabilities, sampled_probabilities = _apply_slate_choice(
            fitted, probabilities, member, user_logits, sizes, is_eligible=is_eligible, uniform_noise=choice_noise
        )
    feedback = (sampled_probabilities[0, :-1].cumsum(0) <= uniform_noise).sum(0)

    outputs |= {"feedback": feedback, "probabilities": probabilities}
    if block_end_logits:
        end_logits = _concatenate_blocks(block_end_logits)
        feedback_index = feedback.expand(len(end_logits), 1, -1, -1)
        hazards = end_logits.gather(1, feedback_index)[:, 0].sigmoid()
        if is_shown is not None:
            # A user who is shown nothing can still leave.
            weights = is_shown.float() + (is_shown.sum(0) == 0).float()
            hazards = hazards * weights / weights.mean(0)
        outputs["hazard"] = hazards.mean(1)
    return outputs


def compute_selection_features(
    fitted: ModelBundle, logging_query: Tensor, was_logged: Tensor, items: Tensor, embeddings: Tensor
) -> Tensor:
    """Return the selection model's (features, slate, users) pair features.

    Args:
        logging_query: (dim, users) from the start of the episode. A policy could otherwise raise an item's exposure,
            and so its response, by showing similar items.
        was_logged: (slate, users) True where the logging policy has shown the item to the user. Such a pair is known
            to be selected, so its features are zero and it keeps the logged response.
        items: (slate, users).
        embeddings: (columns, slate, users) of the items.
    """
    features = fitted.exposure_estimator.compute_pair_features(logging_query, items, embeddings)
    return torch.where(was_logged, 0.0, features)


def compute_transition(
    fitted: ModelBundle, blocks: tuple[MemberBlock, ...], *, state: Tensor, items: Tensor, **inputs: Tensor
) -> dict[str, Tensor]:
    """Return the outputs of `sample_responses`, with `next_state` in place of `embeddings`."""
    outputs = sample_responses(fitted, blocks, state=state, items=items, **inputs)
    embeddings = outputs.pop("embeddings")
    for position in range(fitted.log_statistics.slate_size):
        state = fitted.observer.compute_next_state(
            state, items[position], outputs["feedback"][position], embeddings[:, position]
        )
    return outputs | {"next_state": state}


def _apply_slate_choice(
    fitted: ModelBundle,
    probabilities: Tensor,
    member: Tensor,
    user_logits: Tensor,
    sizes: Tensor,
    *,
    is_eligible: Tensor,
    uniform_noise: Tensor,
) -> tuple[Tensor, Tensor]:
    """Let the items compete. Return every member's marginal class probabilities, and those of each user's member
    given a sample of which items get a positive."""
    choice = fitted.slate_choice
    assert choice is not None
    negative = fitted.vocabulary.classes.negative
    logits = compute_positive_logits(probabilities, negative)
    distribution = choice.build_distribution(logits, user_logits, sizes, is_eligible)
    member_distribution = SlateDistribution(*(_select_member(tensor, member)[0] for tensor in distribution))
    is_positive = member_distribution.sample_positives(uniform_noise)
    return (
        replace_positive_probability(probabilities, distribution.compute_marginals(), negative),
        replace_positive_probability(_select_member(probabilities, member), is_positive[None], negative),
    )


def _select_member(values: Tensor, member: Tensor) -> Tensor:
    """Reduce (members, ..., users) to (1, ..., users) by taking each user's `member`."""
    return values.gather(0, member.expand(1, *values.shape[1:])) if len(values) > 1 else values


def _concatenate_blocks(blocks: list[Tensor]) -> Tensor:
    return torch.cat(blocks, -1) if len(blocks) > 1 else blocks[0]
