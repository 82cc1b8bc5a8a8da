"""Inference of each column's role (user, item, time, feedback and so on) from the options and the column names."""

import re
import shlex
from collections.abc import Callable, Collection

from recsimu.data.feedback_names import (
    CLICK,
    DISLIKE,
    FEEDBACK_KINDS_BY_NAME,
    IMPRESSION_NAMES,
    PURCHASE,
    SKIP,
    normalize_column_name,
    split_words,
)
from recsimu.data.schema import ColumnMapping, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest.delimited import NamePredicate


def _build_names(stems: str, suffixes: tuple[str, ...] = ()) -> frozenset[str]:
    """Return the space-separated `stems`, each alone and with each of `suffixes`."""
    return frozenset(stem + suffix for stem in stems.split() for suffix in ("", *suffixes))


# Standard column names, in the form that `normalize_column_name` returns.
_ID_SUFFIXES = ("id", "idx", "key", "uuid")
USER_NAMES = _build_names(
    "user visitor customer member viewer listener reader reviewer shopper", _ID_SUFFIXES
) | _build_names("uid clientid accountid userpseudoid distinctid")
ITEM_NAMES = _build_names("item movie video product article track song book news sku", _ID_SUFFIXES) | _build_names(
    "iid asin isbn contentid adid postid gameid offerid listingid businessid recipeid animeid docid"
)
IMPRESSION_LIST_NAMES = _build_names("impression impressions impressionlist articleidsinview")
"""These are the item column if they hold lists, even beside a column of single ids."""
ITEM_LIST_NAMES = _build_names("items itemids itemlist itemsitemid shownitems exposeditems")
"""These are the item column if they hold lists and there is no other candidate."""
LIST_FEEDBACK_NAMES = _build_names(
    "labels responses userfeedback clickedid clickedids clickeditem clickeditems "
    "clickeditemid clickeditemids articleidsclicked"
)
SUFFIX_COLUMN = "id suffix"
"""Stands for the feedback column where each id in a list ends in its feedback."""
SESSION_NAMES = _build_names("session", _ID_SUFFIXES) | _build_names("visitid usersession")
DAY_NAMES = _build_names("date day dt ds eventdate eventday logdate")
STEP_NAMES = _build_names("step timestep stepid seq sequence sequencenumber eventindex")
TIME_NAMES = STEP_NAMES | _build_names(
    "time timestamp ts datetime eventtime eventtimestamp eventts eventdatetime unixtime unixtimestamp epoch "
    "createdat occurredat shownat loggedat requesttime impressiontime unixreviewtime",
    ("s", "sec", "ms", "us", "ns", "millis", "micros", "utc"),
)
POSITION_NAMES = _build_names("position pos rank slateposition displayposition")
PROPENSITY_NAMES = _build_names("propensity propensityscore pscore")
RANDOM_NAMES = _build_names(
    "isrand israndom israndomized israndomised wasrandom wasrandomized wasrandomised isuniformrandom israndomitem "
    "israndomimpression israndomexposure israndomtraffic",
    ("flag",),
) | _build_names("randflag randomflag randomizedflag randomisedflag")
POSSIBLE_RANDOM_NAMES = frozenset(
    prefix + name
    for prefix in ("", "is", "was", "in")
    for name in _build_names(
        "rand random randomized randomised randomly uniform uniformrandom explore explored exploring exploration "
        "exploratory epsilon unbiased",
        ("flag", "item", "pick", "slot", "impression", "exposure", "traffic", "bucket", "policy", "arm", "group"),
    )
)
"""Exploration need not be uniform, and `random` may be a sampling key, so these require `--random`."""
RATING_NAMES = _build_names("rating ratings stars starrating userrating bookrating overall")
FEEDBACK_NAMES = RATING_NAMES | _build_names(
    "feedback event action behavior behaviour interaction response reaction outcome label", ("type", "name")
)
AMOUNT_NAMES = _build_names(
    "watchtime playtime viewtime dwelltime dwell watchratio watchduration playduration playcount",
    ("s", "sec", "seconds", "ms"),
)
GENERIC_FEEDBACK_NAMES = AMOUNT_NAMES | _build_names("reward type target y score")
"""These are the feedback column only if there is no other candidate."""

_HEADER_NAMES = USER_NAMES | ITEM_NAMES | SESSION_NAMES | TIME_NAMES | DAY_NAMES | FEEDBACK_NAMES | POSITION_NAMES
_OPTION_ROLES = ("user", "item", "time", "session", "feedback", "slate", "position", "propensity", "random")
_ID_WORDS = _build_names("id ids item items")
_MAX_LISTED_COLUMNS = 40
_DELIMITER_HINT = " If the separator of the cells was not recognised, name it with --delimiter."


def build_header_predicate(options: ReadOptions, reference_mapping: ColumnMapping | None) -> NamePredicate:
    """Build the predicate for header cells: standard names, and those in `options` or `reference_mapping`."""
    names = [name for option in (*_OPTION_ROLES, "columns") for name in (getattr(options, option) or "").split(",")]
    if reference_mapping:
        names += reference_mapping.list_columns()
    expected_names = _HEADER_NAMES.union(map(normalize_column_name, names)) - {""}
    return lambda cell: normalize_column_name(cell) in expected_names


def infer_column_mapping(
    columns: list[str],
    options: ReadOptions,
    reference_mapping: ColumnMapping | None,
    holds_lists: Callable[[str], bool],
) -> ColumnMapping:
    """Assign each role a column: from `options`, else from `reference_mapping`, else by a standard name."""
    assigned = _resolve_reference_columns(columns, reference_mapping) | _resolve_option_columns(columns, options)
    # The slate column may also have another role, such as the time.
    assigned_columns = {name for role, names in assigned.items() if role != "slate" for name in names}
    unassigned = [name for name in columns if name not in assigned_columns]

    def find_role_column(role: str, *names_by_priority: Collection[str]) -> str | None:
        if role in assigned:
            return assigned[role][0]
        for names in names_by_priority:
            if candidates := filter_by_name(unassigned, names):
                return _require_unique(role, candidates)
        return None

    user = find_role_column("user", USER_NAMES)
    list_names = {
        normalize_column_name(name)
        for name in filter_by_name(unassigned, IMPRESSION_LIST_NAMES | ITEM_LIST_NAMES)
        if holds_lists(name)
    }
    item = find_role_column("item", list_names & IMPRESSION_LIST_NAMES, ITEM_NAMES, list_names)
    if item is None and "feedback" in assigned and holds_lists(assigned["feedback"][0]):
        item = assigned["feedback"][0]
    session = find_role_column("session", SESSION_NAMES)
    if item is None:
        raise _build_missing_column_error("item", columns)
    if user is None and session is None:
        raise _build_missing_column_error("user", columns)
    time_columns = assigned.get("time") or _find_time_columns(unassigned)
    time = time_columns[-1] if time_columns else None
    day = time_columns[0] if len(time_columns) > 1 else None
    feedback = assigned.get("feedback") or _find_feedback_columns(
        [name for name in unassigned if name != item], columns, reference_mapping
    )
    selected = None
    if holds_lists(item):
        feedback = feedback or _find_list_feedback_columns(unassigned)
        feedback, selected = _assign_list_feedback(item, feedback, filter_by_name(unassigned, ITEM_NAMES), holds_lists)
    if not feedback:
        hint = " A log of clicks alone is not sufficient: it must also hold the impressions without a click."
        raise _build_missing_column_error("feedback", columns, hint)

    # `slate`, `slate_id` and `slot` are recognised only where slates are expected.
    expects_slates = reference_mapping is not None and bool(reference_mapping.slate)
    slate = find_role_column("slate", ("slate", "slateid") if expects_slates else ())
    position = find_role_column("position", ("slot",) if slate else (), POSITION_NAMES)
    if slate and not position and not holds_lists(item):
        raise InputError(f"--slate requires a position column. Name it with --position. {format_columns(columns)}")

    exclusive_columns = [name for name in (user, item, time, *feedback) if name]
    for name in exclusive_columns:
        if exclusive_columns.count(name) > 1:
            raise InputError(f"The column {name!r} is named twice among --user, --item, --time and --feedback.")
    random = None if options.random == "" else find_role_column("random", RANDOM_NAMES)
    if random in exclusive_columns:
        raise InputError(f"--random names {random!r}, which is already the user, item, time or feedback column.")
    return ColumnMapping(
        user=user,
        item=item,
        time=time,
        day=day,
        session=session,
        feedback=tuple(feedback),
        slate=slate,
        position=position,
        propensity=find_role_column("propensity", PROPENSITY_NAMES),
        random=random,
        selected=selected,
    )


def _find_list_feedback_columns(columns: list[str]) -> list[str]:
    column = _require_unique("feedback", filter_by_name(columns, LIST_FEEDBACK_NAMES))
    return [column] if column else []


def _assign_list_feedback(
    item: str, feedback: list[str], id_columns: list[str], holds_lists: Callable[[str], bool]
) -> tuple[list[str], str | None]:
    """Return the feedback columns and the `selected` column of a log whose `item` column holds lists."""
    if feedback == [item]:
        return [SUFFIX_COLUMN], None
    # `article_ids_clicked` names its items itself, and the `article_id` beside it is the page that showed the list.
    if any(holds_lists(name) or _ID_WORDS.intersection(split_words(name)) for name in feedback):
        return feedback, None
    id_columns = [name for name in id_columns if name != item]
    selected = id_columns[0] if len(id_columns) == 1 else None
    return (feedback, selected) if feedback else ([selected or SUFFIX_COLUMN], None)


def assign_context_and_outcomes(
    column_mapping: ColumnMapping,
    columns: list[str],
    names_by_role: dict[str, str],
    reference_mapping: ColumnMapping | None,
) -> ColumnMapping:
    """Set `context` and `outcomes` from `names_by_role`, else to those of `reference_mapping` that are in `columns`."""
    assigned = {}
    for role, text in names_by_role.items():
        names = [name for name in ([text] if text in columns else text.split(",")) if name]
        if not names and reference_mapping:
            names = [name for name in getattr(reference_mapping, role) if has_column(columns, name)]
        assigned[role] = tuple(dict.fromkeys(resolve_column(columns, name, f"--{role}") for name in names))
    for name in assigned["context"]:
        if name in (column_mapping.item, *column_mapping.feedback, *assigned["outcomes"]):
            raise InputError(
                f"--context takes columns that are known before the item is chosen, but {name!r} is the item, the "
                "feedback or an outcome."
            )
    for name in assigned["outcomes"]:
        if name in (column_mapping.user, column_mapping.item, column_mapping.session, column_mapping.time):
            raise InputError(f"--outcomes names {name!r}, which is already the user, item, session or time column.")
    return column_mapping.model_copy(update=assigned)


def _resolve_option_columns(columns: list[str], options: ReadOptions) -> dict[str, list[str]]:
    """Return the columns that `options` names, by role."""
    assigned = {}
    for role in _OPTION_ROLES:
        if text := getattr(options, role):
            names = [text] if text in columns else text.split(",")
            assigned[role] = [resolve_column(columns, name, f"--{role}") for name in names]
    for role, names in assigned.items():
        if role == "time" and len(names) > 2:
            raise InputError(f"--time takes one column, or DAY,CLOCK, not {options.time!r}.")
        if role not in ("time", "feedback") and len(names) > 1:
            raise InputError(f"--{role} takes one column, not {getattr(options, role)!r}.")
    return assigned


def _resolve_reference_columns(columns: list[str], reference_mapping: ColumnMapping | None) -> dict[str, list[str]]:
    """Return the columns of each role of `reference_mapping` whose names all have exactly one match in `columns`."""
    if reference_mapping is None:
        return {}
    names_by_role = reference_mapping.get_columns_by_role()
    if reference_mapping.slate == reference_mapping.item:
        del names_by_role["slate"]
    names_by_role.pop("selected", None)
    names_by_role["time"] = names_by_role.pop("day", ()) + names_by_role.get("time", ())
    assigned = {}
    for role, names in names_by_role.items():
        matches_by_name = [_find_matches(columns, name) for name in names]
        if names and all(len(matches) == 1 for matches in matches_by_name):
            assigned[role] = [matches[0] for matches in matches_by_name]
    return assigned


def has_column(columns: list[str], name: str) -> bool:
    return bool(_find_matches(columns, name))


def resolve_column(columns: list[str], name: str, flag: str) -> str:
    """Return the column that `name`, the value of `flag`, refers to. Raise InputError unless there is exactly one."""
    matches = _find_matches(columns, name)
    if not matches:
        hint = "" if filter_by_name(columns, _HEADER_NAMES) else _DELIMITER_HINT
        raise InputError(f"{flag} names {name.strip()!r}, but there is no such column. {format_columns(columns)}{hint}")
    if len(set(matches)) > 1:
        raise InputError(f"{flag} {name} matches {' and '.join(map(repr, matches))}. Give the exact name.")
    return matches[0]


def filter_by_name(columns: list[str], normalized_names: Collection[str]) -> list[str]:
    """Return the columns with one of `normalized_names`."""
    return [column for column in columns if normalize_column_name(column) in normalized_names]


def _find_matches(columns: list[str], name: str) -> list[str]:
    """Return the columns that equal `name`, or else those that equal it after normalisation."""
    if exact_matches := [column for column in columns if column == name.strip()]:
        return exact_matches
    return [column for column in filter_by_name(columns, {normalize_column_name(name)}) if column]


def _require_unique(role: str, candidates: list[str]) -> str | None:
    if len(set(candidates)) > 1:
        raise InputError(
            f"Several columns could be the {role}: {', '.join(candidates)}. "
            f"Choose one, such as --{role} {shlex.quote(candidates[0])}"
        )
    return candidates[0] if candidates else None


def _find_time_columns(columns: list[str]) -> list[str]:
    """Return the day column and the finer time column, in that order, omitting those that do not exist."""
    time = _require_unique("time", filter_by_name(columns, TIME_NAMES))
    day_columns = filter_by_name(columns, DAY_NAMES)
    if time and day_columns:
        # `day` may be a weekday or a day of the month, so `date` is preferred.
        day = next((name for name in day_columns if "date" in normalize_column_name(name)), day_columns[0])
        return [day, time]
    time = time or _require_unique("time", day_columns)
    return [time] if time else []


def _find_feedback_columns(
    unassigned: list[str], columns: list[str], reference_mapping: ColumnMapping | None
) -> list[str]:
    """Return the one feedback column with a standard name, if there is one."""
    standard_columns = filter_by_name(unassigned, FEEDBACK_NAMES)
    flag_levels = {name: level for name in unassigned if (level := get_flag_level(name)) is not None}
    positive_flags = sorted((name for name, level in flag_levels.items() if level > SKIP), key=flag_levels.__getitem__)
    if not standard_columns and reference_mapping and len(reference_mapping.feedback) > 1:
        raise InputError(
            f"The training log had its feedback in {', '.join(reference_mapping.feedback)}. {format_columns(columns)}"
        )
    if not standard_columns and len(positive_flags) > 1:
        raise InputError(
            f"Several columns are feedback flags: {', '.join(flag_levels)}. "
            f"List those to use, weakest first, such as --feedback {shlex.quote(','.join(positive_flags[:3]))}"
        )
    candidates = (standard_columns + positive_flags) or filter_by_name(unassigned, GENERIC_FEEDBACK_NAMES)
    column = _require_unique("feedback", candidates)
    return [column] if column else []


def _build_missing_column_error(role: str, columns: list[str], hint: str = "") -> InputError:
    has_standard_name = bool(filter_by_name(columns, _HEADER_NAMES - {"date", "time"}))
    has_numeric_name = any(re.search(r"^\D?[\d.]+$", name) for name in columns)
    if has_numeric_name and not has_standard_name:
        return InputError(
            f"The file seems to have no header: it begins with {', '.join(columns)[:80]}. "
            f"Name its columns in order, such as --columns user,item,feedback,time.{_DELIMITER_HINT}"
        )
    hint = hint if has_standard_name else hint + _DELIMITER_HINT
    return InputError(
        f"There is no {role} column with a standard name. Name it with --{role}. {format_columns(columns)}{hint}"
    )


def format_columns(columns: list[str]) -> str:
    listed_names = ", ".join(name[:40] for name in columns[:_MAX_LISTED_COLUMNS])
    return f"The columns are: {listed_names}{', ...' if len(columns) > _MAX_LISTED_COLUMNS else '.'}"


# Flag columns

_STANDARD_FLAG_LEVELS: dict[str, float] = {
    **{name: kind.level for name, kind in FEEDBACK_KINDS_BY_NAME.items()},
    # These have no standard level. Theirs serves to suggest an order for --feedback.
    **dict.fromkeys(_build_names("longview finish finished complete completed"), CLICK + 0.5),
    **dict.fromkeys(_build_names("follow followed comment commented forward share shared"), PURCHASE + 0.5),
}
_NEGATIVE_WORD_LEVELS = {
    **dict.fromkeys(_build_names("skips skipping bounce bounced abandon abandoned dismiss dismissed"), SKIP),
    **dict.fromkeys(_build_names("reject rejected unclicked unwatched"), SKIP),
    **dict.fromkeys(_build_names("dislikes hated downvoted block blocked reported negative"), DISLIKE),
    **dict.fromkeys(_build_names("unsubscribe unsubscribed unfollow unfollowed"), DISLIKE),
}
# Without a prefix such as `is_`, columns with these names are usually not flags.
_NON_FLAG_NAMES = _build_names("order transaction display show basket hidden comment share complete completed finished")
_NEGATIONS = _build_names("not no non never didnt without")


def get_flag_level(column: str) -> float | None:
    """Return the feedback level of a column with a standard flag name, such as `is_click`, and otherwise None."""
    name = normalize_column_name(column)
    if name in _NON_FLAG_NAMES:
        return None
    return _STANDARD_FLAG_LEVELS.get(re.sub(r"^(is|has|was|did)|flag$", "", name))


def infer_flag_levels(column: str) -> set[float]:
    """Infer the feedback levels that the words of a flag's name imply: `skip_2` is a skip, `not_skipped` a click."""
    if (level := get_flag_level(column)) is not None:
        return {level}
    levels: set[float] = set()
    words = split_words(column)
    for previous_word, word in zip(["", *words], words, strict=False):
        # Some standard names are two words, such as thumbs_down and not_interested.
        if previous_word and (kind := FEEDBACK_KINDS_BY_NAME.get(previous_word + word)):
            levels.add(kind.level)
            continue
        level = _NEGATIVE_WORD_LEVELS.get(word, get_flag_level(word))
        if level is None or word in IMPRESSION_NAMES:
            continue
        if previous_word in _NEGATIONS:
            level = CLICK if level <= SKIP else SKIP
        levels.add(level)
    return levels
