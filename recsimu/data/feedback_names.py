"""Common names of feedback classes, and matching a feedback value to the classes of a log."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsimu.data.log import FeedbackLabels
from recsimu.data.numeric import parse_floats
from recsimu.data.schema import LogSchema

DISLIKE, SKIP, VIEW, CLICK, LIKE, PURCHASE = range(-1, 5)

IMPRESSION_NAMES = (
    "impression",
    "impressions",
    "impressed",
    "shown",
    "show",
    "served",
    "displayed",
    "display",
    "exposure",
    "exposed",
)
_SKIP_NAMES = ("skip", "skipped", "ignore", "ignored", "noclick", "notclicked", "nonclick", "noaction", "none")

BOOLEAN_VALUES = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}


@dataclass(frozen=True)
class FeedbackKind:
    """A common feedback class: its ordinal level, and its synonyms with the most common one first."""

    level: int
    names: tuple[str, ...]


FEEDBACK_LEVELS = (
    FeedbackKind(DISLIKE, ("dislike", "disliked", "hate", "thumbsdown", "downvote")),
    FeedbackKind(DISLIKE, ("hide", "hidden", "notinterested")),
    FeedbackKind(SKIP, _SKIP_NAMES + IMPRESSION_NAMES),
    FeedbackKind(VIEW, ("view", "viewed", "pv", "pageview", "detailview", "productview", "viewitem")),
    FeedbackKind(VIEW, ("watch", "watched", "play", "played")),
    FeedbackKind(CLICK, ("click", "clicked", "clicks", "clk", "tap", "tapped")),
    FeedbackKind(LIKE, ("like", "liked", "thumbsup", "upvote")),
    FeedbackKind(LIKE, ("favorite", "favourite", "fav", "favorited", "wishlist", "addtowishlist")),
    FeedbackKind(LIKE, ("cart", "addtocart", "addedtocart", "addcart", "basket", "addtobasket")),
    FeedbackKind(
        PURCHASE,
        ("purchase", "purchased", "buy", "bought", "transaction", "order", "ordered", "conversion", "converted"),
    ),
)
FEEDBACK_KINDS_BY_NAME = {name: kind for kind in FEEDBACK_LEVELS for name in kind.names}


def normalize_column_name(name: str) -> str:
    """Remove the case, separators, RecBole type (`:token`) and parenthesised unit from `name`."""
    return re.sub(r":(token|float)(_seq)?$|\(.*\)$|[\W_]", "", name.strip().casefold())


def split_words(name: str) -> list[str]:
    """Split a snake_case or camelCase name into lowercase words, without its digits."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def normalize_label(value: str) -> str:
    """Normalise the case and whitespace of a feedback value, and write an integer without decimals."""
    value = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    integer_part, _, decimals = value.partition(".")
    is_integer = integer_part.lstrip("-").isdecimal() and not decimals.strip("0")
    return integer_part if is_integer else value


def get_feedback_kind(name: str) -> FeedbackKind | None:
    return FEEDBACK_KINDS_BY_NAME.get(normalize_column_name(name))


def match_label(value: str, names: Sequence[str]) -> str | None:
    """Return the element of `names` that equals `value` after normalisation, or else is a synonym of it."""
    matches = [name for name in names if normalize_label(name) == normalize_label(value)]
    # Removing the punctuation of a number would equate -1 with 1.
    if not any(map(str.isdigit, value)) and (normalized := normalize_column_name(value)):
        matches += [name for name in names if normalize_column_name(name) == normalized]
    if kind := get_feedback_kind(value):
        matches += [name for name in names if get_feedback_kind(name) == kind]
    return matches[0] if matches else None


def find_class_name(value: object, classes: FeedbackLabels, schema: LogSchema | None) -> str | None:
    """Find the class of one feedback value: a class name, a synonym, or a value of the log that `schema` describes."""
    label = normalize_label(str(value))
    if schema is None:
        return match_label(label, classes.names)
    if schema.positive_from is not None:
        amount = parse_floats(pa.array([label]), "feedback")[0]
        if np.isfinite(amount):
            return classes.names[classes.negative + int(amount >= schema.positive_from)]
    if schema.form == "binary" and label in BOOLEAN_VALUES:
        equivalent_labels = (logged for logged in schema.mapping if BOOLEAN_VALUES.get(logged) == BOOLEAN_VALUES[label])
        label = next(equivalent_labels, label)
    return match_label(schema.mapping.get(label, label), classes.names)
