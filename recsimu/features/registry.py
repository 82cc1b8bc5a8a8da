"""The registry of feature blocks."""

from collections.abc import Sequence
from inspect import isabstract

from recsimu.errors import InputError
from recsimu.features.block import FeatureBlock
from recsimu.features.builtin_blocks import (
    DecayedSumsBlock,
    PositiveSimilaritiesBlock,
    ProfileBlock,
    RecentFeedbackBlock,
    RecentItemsBlock,
)
from recsimu.features.fatigue import FatigueBlock
from recsimu.features.side_blocks import ContextBlock, ContextualProfileBlock, UserFeaturesBlock
from recsimu.registry import Registry

BUILT_IN_BLOCKS: dict[str, type[FeatureBlock]] = {
    "recent_items": RecentItemsBlock,
    "recent_feedback": RecentFeedbackBlock,
    "positive_similarities": PositiveSimilaritiesBlock,
    "decayed_sums": DecayedSumsBlock,
    "fatigue": FatigueBlock,
    "profile": ProfileBlock,
}
"""Every observation starts with these, in this order."""
USER_FEATURES_BLOCK = "user_features"
CONTEXT_BLOCK = "context"

FEATURES: Registry[type[FeatureBlock]] = Registry("feature block")
for _name, _block_class in BUILT_IN_BLOCKS.items():
    FEATURES.add_entry(_name, _block_class)


def register_feature(name: str, block_class: type[FeatureBlock]) -> None:
    """Add a feature block, which `Settings.features` can then name.

    Args:
        name: The block's name in settings and in saved models.
        block_class: A subclass of `FeatureBlock`. Each `Observer` instantiates it with itself as the argument.
    """
    if name in (*BUILT_IN_BLOCKS, USER_FEATURES_BLOCK, CONTEXT_BLOCK):
        raise InputError(f"The name {name!r} is reserved for a built-in feature block.")
    if not (isinstance(block_class, type) and issubclass(block_class, FeatureBlock)) or isabstract(block_class):
        raise InputError(
            f"block_class must be a subclass of FeatureBlock that defines both methods, not {block_class!r}."
        )
    FEATURES.add_entry(name, block_class)


def resolve_block_classes(
    extra_names: Sequence[str], *, has_user_features: bool, has_context: bool
) -> dict[str, type[FeatureBlock]]:
    """Return the classes of the built-in blocks and then of `extra_names`, by name."""
    block_classes = dict(BUILT_IN_BLOCKS)
    if has_user_features:
        block_classes[USER_FEATURES_BLOCK] = UserFeaturesBlock
    if has_context:
        block_classes |= {"profile": ContextualProfileBlock, CONTEXT_BLOCK: ContextBlock}
    for name in extra_names:
        if name in block_classes:
            raise InputError(f"features lists {name!r}, but the observation already has that feature block.")
        block_classes[name] = FEATURES.get_entry(name)
    return block_classes
