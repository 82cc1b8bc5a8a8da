"""The maximum catalogue size."""

from recsimu.errors import InputError

MAX_ITEMS = 2**24
"""Observations hold item indices as float32, which represents every integer up to this one exactly."""


def check_catalog_size(item_count: int) -> None:
    check_limit(item_count, MAX_ITEMS, "items in the catalogue", "Remove the items that are never recommended.")


def check_limit(count: int, limit: int, description: str, hint: str) -> None:
    """Raise an `InputError` that ends in `hint` if `count` exceeds `limit`. `description` names what was counted."""
    if count > limit:
        raise InputError(f"There are {count:,} {description}, and the limit is {limit:,}. {hint}")
