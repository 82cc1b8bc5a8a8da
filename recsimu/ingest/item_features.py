"""`read_items` and `read_users`, which convert a table to a sparse bag of tokens for each id, and `read_categories`."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import EncodedColumn, build_encoded_column, encode_column, to_numpy_mask
from recsimu.data.feedback_names import normalize_column_name
from recsimu.data.item_features import ItemFeatures, UserFeatures, has_categorical_name
from recsimu.data.log import lengths_to_offsets
from recsimu.data.numeric import replace_null_markers
from recsimu.errors import InputError
from recsimu.ingest import limits
from recsimu.ingest.column_inference import (
    ITEM_NAMES,
    USER_NAMES,
    filter_by_name,
    format_columns,
    has_column,
    resolve_column,
)
from recsimu.ingest.delimited import MIN_KNOWN_HEADER_NAMES, NamePredicate
from recsimu.ingest.paths import fetch_source
from recsimu.ingest.sorting import pack_pairs, unpack_pairs
from recsimu.ingest.sources import Source, open_source
from recsimu.ingest.user_values import group_user_rows
from recsimu.ingest.value_parsers import (
    DateOrder,
    Quantities,
    convert_serial_dates,
    find_filled_cells,
    parse_quantities,
    strip_zero_decimals,
)

QUANTILE_BIN_COUNT = 8
MIN_ITEMS_PER_TOKEN = 5
"""A token generalises to new items only if several items have it. A small catalogue requires as few as two."""

_TITLE_NAMES = ("title", "name", "movietitle", "booktitle", "videotitle", "itemtitle", "itemname", "productname")
_ITEM_FEATURE_NAMES = ("category", "categories", "genre", "genres", "tag", "tags", "brand", "price", "author")
_USER_FEATURE_NAMES = ("age", "gender", "sex", "country", "region", "city", "language", "occupation", "segment", "plan")
_ID_NAMES = {"item": ITEM_NAMES, "user": USER_NAMES}
_FEATURE_NAMES = {"item": _TITLE_NAMES + _ITEM_FEATURE_NAMES, "user": _USER_FEATURE_NAMES}
_CATEGORY_NULL_MARKERS = ("na", "none")
"""Among words these are categories, such as Namibia or North America. Only among numbers are they nulls."""
_FOOTER_PATTERN = re.compile(r"((grand )?totals?|sum):?|```", re.IGNORECASE)


@dataclass(frozen=True)
class _TokenBag:
    """The tokens of one column: table row `row_indices[i]` has the token `tokens.codes[i]`."""

    row_indices: np.ndarray
    tokens: EncodedColumn
    is_binned: bool = False
    invalid_rows: tuple[int, ...] = ()
    """The rows of a binned column whose cell could not be parsed."""


def read_items(
    source: Any,
    *,
    item: str | None = None,
    encoding: str | None = None,
    names: list[str] | None = None,
    dates: DateOrder | None = None,
    delimiter: str | None = None,
    columns: str | list[str] | None = None,
) -> ItemFeatures:
    """Read an item table from any source that `read_log` accepts.

    `item` names the id column, if it has no standard name. `names`, the token names of an earlier table, fixes the
    tokens, so that new items can be added to a fitted simulator. `dates` gives the order of day and month if the values
    do not determine it. `columns` names the columns of a file without a header. With `names`, a header overrides it.
    """
    with fetch_source(source) as fetched_source:
        opened_source = _open_item_table(fetched_source, item, encoding, delimiter, columns, names is not None)
        items = _read_feature_table(ItemFeatures, opened_source, id_name=item, names=names, dates=dates)
    limits.check_item_count(len(items.ids))
    return items


def read_categories(
    source: Any,
    *category_columns: str,
    item: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    columns: str | list[str] | None = None,
) -> dict[str, dict[str, list[str]]]:
    """Return, for each of the `category_columns` of an item table, the categories of each item id.

    The keywords are those of `read_items`, and a cell is split as there. But every value is a category: numbers are
    not binned, and rare values are not dropped.
    """
    with fetch_source(source) as fetched_source:
        opened_source = _open_item_table(fetched_source, item, encoding, delimiter, columns, prefers_header=True)
        all_columns = [name for name in opened_source.column_names if name]
        id_column = _find_id_column(all_columns, item, "item")
        resolved_names = {name: resolve_column(all_columns, name, "--cap") for name in category_columns}
        table = opened_source.read_columns(list(dict.fromkeys([id_column, *resolved_names.values()])))
        ids, _ = _remove_footer(opened_source, _encode_ids(opened_source, table, id_column, "item"), "item")
    categories: dict[str, dict[str, list[str]]] = {}
    for name, resolved_name in resolved_names.items():
        bag = _tokenize_categories(_split_cells(table[resolved_name].combine_chunks(), resolved_name), name)
        id_codes = ids.codes[bag.row_indices]
        is_complete = (id_codes >= 0) & (bag.tokens.codes >= 0)
        item_ids = ids.ids.take(id_codes[is_complete]).to_pylist()
        tokens = bag.tokens.ids.take(bag.tokens.codes[is_complete]).to_pylist()
        categories[name] = {}
        for item_id, token in zip(item_ids, tokens, strict=True):
            categories[name].setdefault(item_id, []).append(token.removeprefix(f"{name}="))
    return categories


def read_users(
    source: Any,
    user: str | None = None,
    encoding: str | None = None,
    *,
    names: list[str] | None = None,
    dates: DateOrder | None = None,
    delimiter: str | None = None,
) -> UserFeatures:
    """Read a user table as `read_items` reads an item table. `user` names the id column. Users have no titles."""
    with fetch_source(source) as fetched_source:
        opened_source = open_source(
            fetched_source, _build_header_predicate("user", user), encoding, delimiter=delimiter
        )
        return _read_feature_table(UserFeatures, opened_source, id_name=user, names=names, dates=dates)


def _open_item_table(
    source: Any,
    item: str | None,
    encoding: str | None,
    delimiter: str | None,
    columns: str | list[str] | None,
    prefers_header: bool,
) -> Source:
    is_known_name = _build_header_predicate("item", item, columns)
    if columns and prefers_header:
        header = open_source(source, is_known_name, encoding, delimiter=delimiter).column_names
        columns = None if sum(map(is_known_name, header)) >= MIN_KNOWN_HEADER_NAMES else columns
    return open_source(source, is_known_name, encoding, columns, delimiter=delimiter, names_flag="--item-columns")


def _build_header_predicate(role: str, id_name: str | None, columns: str | list[str] | None = None) -> NamePredicate:
    given_names = [id_name or "id", *(columns.split(",") if isinstance(columns, str) else columns or ())]
    header_names = {*_ID_NAMES[role], *_FEATURE_NAMES[role], "id", *map(normalize_column_name, given_names)} - {""}
    return lambda cell: normalize_column_name(cell) in header_names


def _read_feature_table[Features: ItemFeatures](
    features_class: type[Features],
    opened_source: Source,
    *,
    id_name: str | None,
    names: list[str] | None,
    dates: DateOrder | None,
) -> Features:
    role = features_class.ROLE
    columns = [name for name in opened_source.column_names if name]
    id_column = _find_id_column(columns, id_name, role)
    title_column = _find_title_column(columns) if role == "item" else None
    table = opened_source.read_columns(columns)
    ids = _encode_ids(opened_source, table, id_column, role)
    notes = opened_source.list_notes() + _describe_rows_without_id(opened_source, table, ids.codes < 0, role)
    ids, footer_notes = _remove_footer(opened_source, ids, role)
    notes += footer_notes

    source_rows = np.flatnonzero(ids.codes >= 0)
    table = table.take(source_rows)
    id_codes = ids.codes[source_rows]
    bags_by_column = {
        name: _tokenize_column(table[name].combine_chunks(), name, names, dates)
        for name in columns
        if name not in (id_column, title_column)
    }
    bags = list(bags_by_column.values())
    titles = None
    if title_column:
        row_titles = pc.utf8_trim_whitespace(table[title_column].cast(pa.string())).combine_chunks()
        bags.append(_tokenize_decades(row_titles))
        _, first_rows = np.unique(id_codes, return_index=True)
        titles = row_titles.take(first_rows)
    if not bags:
        raise InputError(f"The {role} table has only the column {id_column!r}. Add categories, tags or numbers.")

    offsets, tokens, token_names = _merge_token_bags(bags, id_codes, len(ids.ids), names)
    notes += _describe_binned_columns(bags_by_column, opened_source, table, source_rows, role)
    drop_cause = f"too few {role}s have them" if names is None else "the fit did not have them"
    notes += _describe_dropped_tokens(bags_by_column, token_names, drop_cause, role)
    fields: dict[str, Any] = {"ids": ids.ids, "titles": titles, "offsets": offsets, "tokens": tokens}
    if role == "user":
        table = table.set_column(table.column_names.index(id_column), id_column, ids.ids.take(id_codes))
        fields["retokenize"] = partial(read_users, table, id_column, dates=dates)
        fields["read_rows"] = partial(group_user_rows, table, id_column, id_codes, opened_source.is_delimited)
    return features_class(**fields, names=token_names, notes=tuple(notes))


def _find_id_column(columns: list[str], requested_name: str | None, role: str) -> str:
    if requested_name is not None and requested_name in columns:
        return requested_name
    candidates = filter_by_name(columns, _ID_NAMES[role]) or filter_by_name(columns, {"id"})
    if len(candidates) == 1:
        return candidates[0]
    if requested_name and has_column(columns, requested_name):
        return resolve_column(columns, requested_name, f"--{role}")
    header_hint = "name its columns with --item-columns" if role == "item" else "add one"
    raise InputError(
        f"The {role} table requires one id column, named as in the log. {format_columns(columns)} "
        f"If it has no header, {header_hint}. If its separator was not recognised, name it with --delimiter."
    )


def _find_title_column(columns: list[str]) -> str | None:
    for title_name in _TITLE_NAMES:
        if candidates := filter_by_name(columns, {title_name}):
            return candidates[0]
    return None


def _encode_ids(source: Source, table: pa.Table, id_column: str, role: str) -> EncodedColumn:
    if len(source.overlong_rows):
        location = source.format_location(int(source.overlong_rows[0]))
        raise InputError(
            f"The {role} table has more cells than its header at {location}. Quote the cells that hold a delimiter."
        )
    ids = encode_column(table[id_column], id_column, source.is_delimited)
    if not len(ids.ids):
        raise InputError(f"The {role} table has no ids in the column {id_column!r}.")
    return ids


def _remove_footer(source: Source, ids: EncodedColumn, role: str) -> tuple[EncodedColumn, list[str]]:
    """Remove a last row of totals, or a closing code fence, whose label would become an id. Also return its message."""
    last_row = int(np.flatnonzero(ids.codes >= 0)[-1])
    label = ids.ids[ids.codes[last_row]].as_py()
    if not source.is_delimited or len(ids.ids) == 1 or not _FOOTER_PATTERN.fullmatch(label):
        return ids, []
    codes = np.where(np.arange(len(ids.codes)) == last_row, -1, ids.codes)
    note = f"Skipped the last row of the {role} table, {label!r} at {source.format_location(last_row)}."
    return EncodedColumn(codes, ids.ids).drop_unused_ids(), [note]


# Tokenization


def _tokenize_column(
    cells: pa.Array, name: str, known_tokens: list[str] | None, date_order: DateOrder | None
) -> _TokenBag:
    """Tokenize one column as quantile bins or as categories. `known_tokens` fixes that choice and the bin edges."""
    bin_prefix = f"{name}>="
    bin_edges = [float(token.removeprefix(bin_prefix)) for token in known_tokens or () if token.startswith(bin_prefix)]
    is_used = known_tokens is None or any(token.startswith((bin_prefix, f"{name}=")) for token in known_tokens)
    quantities = None
    if is_used and not has_categorical_name(name):
        cells = convert_serial_dates(cells, name, bin_edges)
        quantities = parse_quantities(cells, name, date_order, is_required=bool(bin_edges))

    if quantities is None:
        return _tokenize_categories(_split_cells(cells, name), name)
    if known_tokens is None and len(np.unique(quantities.values)) > QUANTILE_BIN_COUNT + 1:
        probabilities = np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT
        bin_edges = [-np.inf, *np.nanquantile(quantities.values, probabilities, method="higher")]
    if bin_edges:
        return _tokenize_bins(quantities, bin_prefix, np.unique(bin_edges))
    return _tokenize_categories(quantities.labels, name)


def _split_cells(cells: pa.Array, name: str) -> pa.Array:
    if cells.type != pa.string():
        return cells
    return pc.split_pattern_regex(cells, r"\s+" if name.endswith(":token_seq") else "[|,;]")


def _tokenize_bins(quantities: Quantities, bin_prefix: str, lower_edges: np.ndarray) -> _TokenBag:
    row_indices = np.flatnonzero(np.isfinite(quantities.values))
    bin_indices = np.searchsorted(lower_edges, quantities.values[row_indices], side="right") - 1
    token_names = pa.array([f"{bin_prefix}{float(edge)}" for edge in lower_edges])
    return _TokenBag(
        row_indices=row_indices,
        tokens=EncodedColumn(bin_indices.astype(np.int32), token_names),
        is_binned=True,
        invalid_rows=tuple(np.flatnonzero(quantities.is_invalid).tolist()),
    )


def _tokenize_categories(cells: pa.Array, name: str) -> _TokenBag:
    """Create one token for each scalar cell or list element. Records and binary cells give no tokens."""
    row_indices = np.arange(len(cells))
    if hasattr(cells.type, "value_type"):
        row_indices = pc.list_parent_indices(cells).to_numpy()
        cells = pc.list_flatten(cells)
    if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        return _TokenBag(np.empty(0, np.int64), EncodedColumn(np.empty(0, np.int32), pa.array([], pa.string())))
    encoded = pc.dictionary_encode(cells.cast(pa.string()))
    # Lists that were serialised as text keep their brackets and quotes, and integers their zero decimals.
    text = pc.utf8_trim(encoded.dictionary, " []'\"")
    values = strip_zero_decimals(replace_null_markers(text))
    if pc.any(pc.match_substring_regex(values, r"\pL")).as_py():
        values = pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(_CATEGORY_NULL_MARKERS)), text, values)
    token_names = pc.binary_join_element_wise(name, values, "=")
    return _TokenBag(row_indices, build_encoded_column(encoded.indices.fill_null(-1).to_numpy(), token_names))


def _tokenize_decades(titles: pa.Array) -> _TokenBag:
    """Create a decade token for each title that ends in a year, such as "(1995)"."""
    groups = pc.extract_regex(titles, r"\((?P<decade>(?:18|19|20)\d)\d\)\s*$")
    row_indices = np.flatnonzero(to_numpy_mask(groups.is_valid()))
    decades = pc.dictionary_encode(groups.field("decade").take(row_indices))
    token_names = pc.binary_join_element_wise("decade=", decades.dictionary, "0s", "")
    return _TokenBag(row_indices, build_encoded_column(decades.indices.to_numpy(), token_names))


def _merge_token_bags(
    bags: list[_TokenBag], item_codes: np.ndarray, item_count: int, token_names: list[str] | None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the `offsets`, `tokens` and `names` of `ItemFeatures`. An item has the tokens of all its rows.

    Without `token_names`, the tokens that enough items have are selected.
    """
    candidate_names = pa.concat_arrays([bag.tokens.ids for bag in bags])
    bag_offsets = lengths_to_offsets(np.array([len(bag.tokens.ids) for bag in bags]))
    pairs = [
        pack_pairs(item_codes[bag.row_indices], bag.tokens.codes + offset)[bag.tokens.codes >= 0]
        for bag, offset in zip(bags, bag_offsets[:-1], strict=True)
    ]
    items, candidates = unpack_pairs(np.unique(np.concatenate(pairs)))
    if token_names is None:
        min_item_count = np.clip(item_count // 50, 2, MIN_ITEMS_PER_TOKEN)
        is_frequent = np.bincount(candidates, minlength=len(candidate_names)) >= min_item_count
        token_names = sorted(set(candidate_names.filter(is_frequent).to_pylist()))
    tokens = pc.index_in(candidate_names, pa.array(token_names, pa.string())).fill_null(-1).to_numpy()[candidates]
    items, tokens = unpack_pairs(np.unique(pack_pairs(items, tokens)[tokens >= 0]))
    return lengths_to_offsets(np.bincount(items, minlength=item_count)), tokens.astype(np.int32), list(token_names)


# Messages


def _describe_rows_without_id(source: Source, table: pa.Table, lacks_id: np.ndarray, role: str) -> list[str]:
    """Count the rows that have no id, except empty ones."""
    row_indices = np.flatnonzero(lacks_id)
    has_content = np.zeros(len(row_indices), bool)
    for cells in table.take(row_indices).columns:
        has_content |= find_filled_cells(cells)
    if not has_content.any():
        return []
    location = source.format_location(int(row_indices[has_content][0]))
    return [f"Rows of the {role} table dropped for having no id: {has_content.sum():,}, first at {location}."]


def _describe_binned_columns(
    bags_by_column: dict[str, _TokenBag], source: Source, table: pa.Table, source_rows: np.ndarray, role: str
) -> list[str]:
    """List the binned columns and count their invalid cells. `source_rows` maps the rows of `table` to `source`."""
    notes = []
    if binned_columns := [name for name, bag in bags_by_column.items() if bag.is_binned]:
        notes.append(f"{role.capitalize()} columns read as numbers or dates: {', '.join(binned_columns)}.")
    for name, bag in bags_by_column.items():
        if bag.invalid_rows:
            first_row = bag.invalid_rows[0]
            notes.append(
                f"Cells of {name!r} that are not valid numbers or dates and count as blank: {len(bag.invalid_rows):,}, "
                f"first {table[name][first_row].as_py()!r} at {source.format_location(int(source_rows[first_row]))}."
            )
    return notes


def _describe_dropped_tokens(
    bags_by_column: dict[str, _TokenBag], token_names: list[str], cause: str, role: str
) -> list[str]:
    """List the columns that gave no token, and count the dropped category values of the other columns."""
    kept_tokens = pa.array(token_names, pa.string())
    unused_columns = []
    dropped_counts = []
    for name, bag in bags_by_column.items():
        is_kept = to_numpy_mask(pc.is_in(bag.tokens.ids, kept_tokens))
        if not is_kept.any():
            unused_columns.append(name)
        elif not is_kept.all() and not bag.is_binned:
            dropped_counts.append(f"{(~is_kept).sum():,} of {len(is_kept):,} in {name}")
    subjects = {"columns whose values were all dropped": unused_columns, "values dropped": dropped_counts}
    return [
        f"{role.capitalize()} {subject} because {cause}: {', '.join(entries)}."
        for subject, entries in subjects.items()
        if entries
    ]
