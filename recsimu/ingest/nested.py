"""Nested records as columns with dotted names. A field of a list of records, such as `items.item_id`, is a list."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

type FieldPath = tuple[str, ...]


def is_list_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        data_type
    )


def iterate_field_paths(data_type: pa.DataType) -> Iterator[FieldPath]:
    """Yield the path of each leaf field of a column. A column without records has one empty path."""
    if is_list_type(data_type):
        yield from iterate_field_paths(data_type.value_type)
    elif pa.types.is_struct(data_type) and data_type.num_fields:
        for field in data_type:
            yield from ((field.name, *path) for path in iterate_field_paths(field.type))
    else:
        yield ()


def extract_field(column: pa.ChunkedArray, path: FieldPath) -> pa.ChunkedArray:
    if not path:
        return column
    return pa.chunked_array([_extract_chunk(chunk, path) for chunk in column.chunks or [pa.array([], column.type)]])


def _extract_chunk(array: pa.Array, path: FieldPath) -> pa.Array:
    if not path:
        return array
    if pa.types.is_struct(array.type):
        return _extract_chunk(pc.struct_field(array, [path[0]]), path[1:])
    array = array.cast(pa.large_list(array.type.value_type))
    lengths = pc.list_value_length(array).fill_null(0)
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, _extract_chunk(array.flatten(), path), mask=array.is_null())
