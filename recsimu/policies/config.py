"""The hyperparameters that a saved policy's recommendations depend on."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from recsimu.errors import InputError
from recsimu.models.candidate_index import CLUSTER_TREE_DEPTH


class PolicyConfig(BaseModel, frozen=True, extra="ignore"):
    """Stored under the metadata key `policy`.

    Other keys are ignored, because subclasses of `BuiltInPolicy` store theirs in the same mapping.
    """

    top_candidate_count: NonNegativeInt = 6
    """Candidates with the highest retrieval scores; unless it is 0, at least 2k for a slate of k."""
    unseen_candidate_count: PositiveInt = 6
    """Candidates with the highest scores among the items outside the history window; at least 2k."""
    positive_candidate_count: PositiveInt = 3
    """Candidates from the most recent positive events, if the log has repeats; at least k."""
    retention_candidate_count: NonNegativeInt = 6
    """If the log has sessions, further unseen candidates that rarely end one; unless it is 0, at least k."""
    tail_candidate_count: NonNegativeInt = 2
    """Unseen candidates from outside the candidate index, if the catalog is larger; unless it is 0, at least k."""
    topic_count: NonNegativeInt = 5
    """The top and the unseen candidates each include the best item of this many topics."""
    max_indexed_items: PositiveInt = 2048
    """The size of the candidate index, which is searched exactly."""
    cluster_tree_depth: NonNegativeInt = CLUSTER_TREE_DEPTH
    """The candidate index has 2^cluster_tree_depth clusters."""
    sample_count: PositiveInt = 1024
    """The size of the behavior cloning policy's proposal sample; at least 4k."""


DEFAULT_CONFIG = PolicyConfig()


def parse_config(config: Mapping[str, Any] | None) -> PolicyConfig:
    try:
        return PolicyConfig.model_validate(dict(config or {}))
    except ValidationError as error:
        details = error.errors()[0]
        raise InputError(f"config[{details['loc'][0]!r}] = {details['input']!r}: {details['msg']}.") from error
