"""Passing the user ids, the user features and the context to the policies whose `recommend` has such parameters."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from recsimu.data.vocabulary import Histories, Vocabulary
from recsimu.errors import InputError
from recsimu.evaluation.user_table import UserTable
from recsimu.policies.base import BuiltInPolicy, Policy

MISSING_INPUT_CAUSES = {
    "user_ids": (
        "a simulator stores no user ids, nor does a run of release 0.1.0. Start a new run or, in Python, pass the log "
        "or the run directory as users_from"
    ),
    "user_features": "the simulator was fitted without --user-features",
    "context": "the simulator was fitted without --context",
    "history_context": "the simulator was fitted without --context",
}


def decode_side_inputs(
    policy: Policy,
    vocabulary: Vocabulary,
    histories: Histories,
    user_tokens: sparse.csr_array,
    user_table: UserTable | None,
) -> dict[str, list[Any]]:
    """Return the keyword arguments that `policy.recommend` takes for `histories`, each with an entry per history.

    `user_table` has a row for each history. Without it, the user features are decoded from `user_tokens`.
    """
    parameters = inspect.signature(policy.recommend).parameters
    # A built-in policy refuses inputs that its own fit did not have.
    policy_vocabulary = policy.fitted.vocabulary if isinstance(policy, BuiltInPolicy) else vocabulary
    keywords: dict[str, list[Any]] = {}
    if "user_ids" in parameters and user_table is not None:
        keywords["user_ids"] = user_table.ids.to_pylist()
    if "user_features" in parameters and vocabulary.user_embedding and policy_vocabulary.user_embedding:
        if user_table is None or user_table.features is None:
            keywords["user_features"] = vocabulary.user_embedding.decode_tokens(user_tokens)
        else:
            keywords["user_features"] = user_table.decode_features()
    if vocabulary.context and policy_vocabulary.context:
        assert histories.context is not None and histories.next_context is not None
        decode_tokens = create_context_decoder(policy, vocabulary)
        if "context" in parameters:
            keywords["context"] = decode_tokens(histories.next_context)
        if "history_context" in parameters:
            contexts = decode_tokens(histories.context)
            keywords["history_context"] = [contexts[start:stop] for start, stop in pairwise(histories.offsets)]

    for name in sorted((parameters.keys() & MISSING_INPUT_CAUSES.keys()) - keywords.keys()):
        message = f"{type(policy).__name__}.recommend takes {name}, but {MISSING_INPUT_CAUSES[name]}."
        if parameters[name].default is inspect.Parameter.empty:
            raise InputError(message)
        if name == "user_ids":
            warnings.warn(message, stacklevel=2)
    return keywords


def create_context_decoder(
    policy: Policy, vocabulary: Vocabulary
) -> Callable[[np.ndarray], list[Mapping[str, object]]]:
    """Return a function from `(contexts, columns)` tokens to mappings, with only the columns that `policy` takes."""
    context = vocabulary.context
    assert context is not None
    policy_context = policy.fitted.vocabulary.context if isinstance(policy, BuiltInPolicy) else context
    is_taken = np.isin(context.names, policy_context.names if policy_context else [])
    return lambda tokens: list(context.decode_tokens(tokens * is_taken))
