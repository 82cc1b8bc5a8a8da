"""Size limits of a log. The catalogue limit is in `recsimu.data.limits`."""

from recsimu.data.limits import MAX_ITEMS, check_limit

MAX_EVENTS = 200_000_000
MAX_CLASSES = 32
MAX_USER_EVENTS = 1_000_000
MAX_SLATE_ITEMS = 300

_SUBSAMPLE_HINT = "Select a subset with --sample-users 0.1 or --where COLUMN=VALUE."


def check_event_count(count: int) -> None:
    check_limit(count, MAX_EVENTS, "rows in the log", _SUBSAMPLE_HINT)


def check_item_count(count: int) -> None:
    check_limit(count, MAX_ITEMS, "items in the log", f"Check that --item names the right column. {_SUBSAMPLE_HINT}")


def check_class_count(count: int) -> None:
    check_limit(count, MAX_CLASSES, "feedback classes", "Check that --feedback names the right column.")


def check_user_event_count(count: int, user_id: str) -> None:
    hint = f"If that id is a placeholder, pass --anonymous={user_id}"
    check_limit(count, MAX_USER_EVENTS, f"events of user {user_id!r}", hint)


def check_slate_size(size: int, hint: str) -> None:
    check_limit(size, MAX_SLATE_ITEMS, "items in one slate", hint)
