"""Headers, delimiters, encodings and quotes of delimited text."""

import pytest
from log_tables import (
    CLEAN_CSV,
    HEADER,
    ROWS,
    START_TIME,
    build_table,
    format_csv,
    get_content,
    get_description,
    write_file,
)

from recsimu.errors import InputError
from recsimu.ingest.reader import read_log

CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "vertical bars": CLEAN_CSV.replace(",", "|"),
    "double colons": CLEAN_CSV.replace(",", "::"),
    "comments": '# user,item,time,event\n\n% say,"hi\n' * 50 + CLEAN_CSV + "\n",
    "commented header": "# Export of May\n# " + CLEAN_CSV,
    "spaces": CLEAN_CSV.replace(",", " , "),
    "empty rows": "\n" + CLEAN_CSV.replace("\n", "\n\n,,,\n  \n"),
    "title": "Export of May, all users\n\nFilter: none,,,\n" + CLEAN_CSV,
    "concatenated files": format_csv([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "trailing delimiters": format_csv([HEADER, *[(*row, "") for row in ROWS]]),
    "multi-line cells": format_csv(
        [(*HEADER, "note"), *[(*row, "a,\nb") if index % 2 else row for index, row in enumerate(ROWS)]]
    ),
}
HEADER_LINE = "user_id,item_id,timestamp,event,query"


def build_lines(row_count=100, queries=None):
    """Build data lines. `queries` maps a row index to the raw text of its last cell."""
    queries = queries or {}
    return [
        f"u{index % 7},i{index % 31},{START_TIME + 61 * index},{'skip' if index % 5 else 'click'},"
        + queries.get(index, "shoes")
        for index in range(row_count)
    ]


def write_lines(directory, lines, newline="\n"):
    return write_file(directory, ("\n".join(lines) + "\n").replace("\n", newline))


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_equals_the_clean_table(tmp_path, variant):
    log = read_log(write_file(tmp_path, CSV_VARIANTS[variant]))
    assert get_content(log) == get_content(read_log(build_table(ROWS)))
    assert log.reading.dropped == 0


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN_CSV.encode("cp1252"), {"encoding": "cp1252"}, "not UTF-8.*--encoding"),
        (CLEAN_CSV.encode("utf-16"), {"encoding": "utf-16"}, "not UTF-8.*--encoding"),
        (CLEAN_CSV.encode("utf-16-le"), {"encoding": "utf-16-le"}, "not UTF-8.*--encoding"),
        (format_csv(ROWS), {"columns": "user,item,time,event"}, "no header.*--columns"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "no header"],
)
def test_required_option_is_reported_and_inherited(tmp_path, content, options, message):
    path = write_file(tmp_path, content)
    with pytest.raises(InputError, match=message):
        read_log(path)
    expected = get_content(read_log(build_table(ROWS)))
    log = read_log(path, **options)
    assert get_content(log) == expected
    assert get_content(read_log(path, reference_schema=log.reading)) == expected


def test_rows_above_the_header_are_reported(tmp_path):
    lines = build_lines()
    log = read_log(write_lines(tmp_path, [*lines[:10], HEADER_LINE, *lines[10:]]))
    assert log.events == 90
    assert "Skipped lines 1 to 10" in get_description(log)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "queries",
    [{70: '"red'}, {2: '"red'}, {70: '"red', 90: 'size 5"'}, {70: '"', 71: '"'}, {70: '"red', 71: '"a,b"'}],
    ids=["unclosed", "near the header", "closed by a second stray quote", "adjacent", "closed by a quoted cell"],
)
def test_stray_quote_is_rejected_with_its_line(tmp_path, queries, newline):
    path = write_lines(tmp_path, [HEADER_LINE, *build_lines(queries=queries)], newline)
    with pytest.raises(InputError, match=f"Line {min(queries) + 2} of .* stray quote"):
        read_log(path)


@pytest.mark.parametrize(("line_index", "cell"), [(0, "query"), (100, "i6"), (100, "shoes")])
def test_stray_quote_is_rejected_in_a_file_of_several_blocks(tmp_path, line_index, cell):
    lines = [HEADER_LINE, *build_lines(300_000)]
    lines[line_index] = lines[line_index].replace(cell, '"' + cell)
    with pytest.raises(InputError, match=f"Line {line_index + 1} of .* stray quote"):
        read_log(write_lines(tmp_path, lines))


def test_valid_quotes_are_read_and_continuation_lines_counted(tmp_path):
    queries = {3: '5" disk', 4: '"Weird" Al', 5: '"say ""hi""\nred, green, blue, black, white\n"'}
    log = read_log(write_lines(tmp_path, [HEADER_LINE, *build_lines(queries=queries)]))
    assert log.events == 100
    assert "continue a quoted cell: 2, first at line 8" in get_description(log)


def test_ascii_text_in_utf_16_without_a_byte_order_mark_is_refused(tmp_path):
    path = write_file(tmp_path, "u1,i1,1,click\nu1,i2,2,skip\n".encode("utf-16-le"))
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        read_log(path, columns="user,item,time,event")


@pytest.mark.parametrize("delimiter", ["@", " ", "§", "<SEP>"])
@pytest.mark.parametrize("has_header", [True, False])
def test_other_delimiter_is_requested_and_inherited(tmp_path, delimiter, has_header):
    lines = [delimiter.join(map(str, row)) for row in ([HEADER, *ROWS] if has_header else ROWS)]
    path = write_lines(tmp_path, lines)
    columns = None if has_header else HEADER
    with pytest.raises(InputError, match="--delimiter"):
        read_log(path, columns=columns)
    log = read_log(path, columns=columns, delimiter=delimiter)
    assert get_content(log) == get_content(read_log(build_table(ROWS)))
    assert get_content(read_log(path, reference_schema=log.reading)) == get_content(log)


def test_quoted_cell_keeps_a_long_delimiter(tmp_path):
    log = read_log(write_lines(tmp_path, ["user::item::click", 'u::"a::b"::1', "u::c:d::0"]))
    assert log.item_ids.to_pylist() == ["c:d", "a::b"]


def test_comments_above_a_file_without_a_header_are_counted(tmp_path):
    path = write_file(tmp_path, "# a,b,1700000000,click\n# end\n" + format_csv(ROWS))
    log = read_log(path, columns=HEADER)
    assert get_content(log) == get_content(read_log(build_table(ROWS)))
    assert "Skipped lines 1 to 2" in get_description(log)
    path = write_file(tmp_path, format_csv([(f"#{user}", *cells) for user, *cells in ROWS]))
    assert read_log(path, columns=HEADER).events == len(ROWS)
