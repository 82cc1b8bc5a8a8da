"""Files, directories and data frames, and round trips through the tables that recsimu writes."""

import csv
import gzip
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_tables import (
    CLEAN_CSV,
    HEADER,
    ROWS,
    build_table,
    format_csv,
    get_content,
    get_description,
    list_events,
    list_feedback,
    write_file,
)

from recsimu.app.cli import run_command
from recsimu.errors import InputError
from recsimu.ingest.reader import read_log
from recsimu.storage.tables import write_table

ID_STRATEGY = st.sampled_from(
    ["7", "007", "-1", "9223372036854775807", "=1+1", "'=x", "@a", "a,b", 'say "hi"', "é", "x;y|z"]
)
ROW_STRATEGY = st.tuples(ID_STRATEGY, ID_STRATEGY, st.integers(0, 5), st.sampled_from(["skip", "click", "like"]))
# The appended rows guarantee a negative and a positive event.
LOG_STRATEGY = st.lists(ROW_STRATEGY, max_size=25).map(
    lambda rows: [*rows, ("7", "7", 8, "skip"), ("7", "7", 9, "click")]
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(LOG_STRATEGY, st.randoms(use_true_random=False))
def test_result_is_independent_of_format_and_row_order(tmp_path_factory, rows, random):
    directory = tmp_path_factory.mktemp("log")
    expected = get_content(read_log(build_table(rows)))
    table = build_table(random.sample(rows, len(rows)))
    for name in ("log.csv", "log.csv.gz", "log.parquet"):
        write_table(table, directory / name)
    write_file(directory, "".join(json.dumps(row) + "\n" for row in table.to_pylist()), "log.jsonl")
    pandas_frame = table.to_pandas().set_index("user_id")
    polars_frame = pl.from_arrow(table).with_columns(pl.col("event").cast(pl.Categorical))
    for source in (*directory.iterdir(), pandas_frame, polars_frame, polars_frame.lazy()):
        assert get_content(read_log(source)) == expected


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(LOG_STRATEGY)
def test_log_round_trips_through_csv(tmp_path_factory, rows):
    log = read_log(build_table(rows))
    path = tmp_path_factory.mktemp("log") / "copy.csv"
    columns = {
        "user": log.user_ids.take(log.get_event_users()),
        "position": log.get_event_positions(),
        "item": log.item_ids.take(log.item),
        "feedback": list_feedback(log),
    }
    write_table(pa.table(columns), path)
    assert get_content(read_log(path)) == get_content(log)
    assert get_content(read_log(path, reference_schema=log.reading)) == get_content(log)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        pytest.param("log.csv", "", "is empty", id="empty"),
        pytest.param("log.csv", "\n \n", "is empty", id="whitespace"),
        pytest.param("log.csv", ",".join(HEADER), "no rows", id="unterminated header"),
        pytest.param("log.csv", ",".join(HEADER) + "\n", "no rows", id="header only"),
        pytest.param("log.csv", CLEAN_CSV.replace("timestamp", "user_id"), "two columns", id="duplicate column"),
        pytest.param("log.csv.gz", gzip.compress(CLEAN_CSV.encode())[:90], "Cannot read", id="truncated gzip"),
        pytest.param("log.parquet", "PAR1", "Cannot read", id="truncated Parquet"),
        pytest.param("log.jsonl", "[1, 2]", "JSON Lines", id="JSON array"),
        pytest.param("log.xlsx", "PK", "save it as CSV", id="unsupported format"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_log(write_file(tmp_path, content, name))


def test_missing_path_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no file or directory"):
        read_log(tmp_path / "missing")


def test_partitioned_directory_is_one_log(tmp_path):
    pyarrow.parquet.write_to_dataset(build_table(ROWS), tmp_path, partition_cols=["event"])
    write_file(tmp_path, "", "_SUCCESS")
    expected = get_content(read_log(build_table(ROWS)))
    assert get_content(read_log(tmp_path)) == expected
    assert get_content(read_log(tmp_path.as_uri())) == expected


def test_files_are_read_in_natural_order(tmp_path):
    write_file(tmp_path, "user,item,event\nu,a,skip\n", "part-10.csv")
    write_file(tmp_path, "user,item,event\nu,b,click\n", "part-9.csv")
    assert list_events(read_log(tmp_path)) == [("u", "b", "click"), ("u", "a", "skip")]


@pytest.mark.parametrize(
    ("name", "content"),
    [("events.csv.1", format_csv(ROWS)), ("b.txt", CLEAN_CSV), ("part-0001", CLEAN_CSV)],
    ids=["rotated", "other extension", "no extension"],
)
def test_data_file_without_table_extension_is_rejected(tmp_path, name, content):
    write_file(tmp_path, CLEAN_CSV, "events.csv")
    write_file(tmp_path, content, name)
    with pytest.raises(InputError, match=f"lack a table extension: {name}"):
        read_log(tmp_path)


def test_skipped_files_are_reported_but_not_serialized(tmp_path):
    for name in ("events.csv", "_old.csv"):
        write_file(tmp_path, CLEAN_CSV, name)
    for name in ("README.md", "events.csv.md5"):
        write_file(tmp_path, "Exported in May, by the data team.\n", name)
    (tmp_path / "_SUCCESS").touch()
    log = read_log(tmp_path)
    assert log.events == len(ROWS)
    assert log.reading.duplicates == 0
    assert "Files that were not read: README.md, _old.csv." in get_description(log)
    assert "README" not in log.reading.model_dump_json()


def test_pandas_column_may_mix_numbers_and_text():
    frame = pd.DataFrame({"user": [7, "guest"], "item": [1.0, 2.0], "clicked": [False, True]})
    assert list_events(read_log(frame)) == [("7", "1", "skip"), ("guest", "2", "click")]


def test_csv_output_escapes_formulas_only(tmp_path):
    path = tmp_path / "out.csv"
    write_table(pa.table({"=h": ["=1+1", "+x", "-x", "@x", "-1", "007"], "p": [-0.5] * 6}), path)
    text_cells, number_cells = zip(*csv.reader(path.read_text().splitlines()), strict=True)
    assert text_cells == ("'=h", "'=1+1", "'+x", "'-x", "'@x", "-1", "007")
    assert number_cells == ("p", *["-0.5"] * 6)


def test_table_output_is_atomic_and_never_replaces_an_input(tmp_path):
    path = write_file(tmp_path, CLEAN_CSV)
    cases = [(path, [path], "reads"), (path, [tmp_path], "inside"), (tmp_path / "out.txt", [], "format")]
    for output_path, input_paths, message in cases:
        with pytest.raises(InputError, match=message):
            write_table(build_table(ROWS), output_path, input_paths)
    with pytest.raises(pa.ArrowException):
        write_table(pa.table({"lists": [[1]]}), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == CLEAN_CSV.encode()


def test_several_paths_or_a_pattern_are_one_log(tmp_path, capsys):
    paths = [write_file(tmp_path, format_csv([HEADER, *ROWS[start::2]]), f"day{start}.csv") for start in (0, 1)]
    expected = get_content(read_log(build_table(ROWS)))
    for source in (paths, tmp_path / "day*.csv", tmp_path / "**"):
        assert get_content(read_log(source)) == expected
    assert run_command(["inspect", *map(str, paths), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["events"] == len(ROWS)
    with pytest.raises(InputError, match=r"day0\.csv is listed twice"):
        read_log([paths[0], tmp_path / "*.csv"])
    with pytest.raises(InputError, match="No file or directory matches"):
        read_log(tmp_path / "*.tsv")


def test_paths_keep_their_order_unless_it_is_lexicographic(tmp_path):
    events = {"9": "click", "10": "skip", "11": "like"}
    paths = {key: write_file(tmp_path, f"user,item,event\nu,{key},{events[key]}\n", f"{key}.csv") for key in events}
    assert list_feedback(read_log(sorted(paths.values()))) == ["click", "skip", "like"]
    assert list_feedback(read_log([paths["11"], paths["10"], paths["9"]])) == ["like", "skip", "click"]


def test_pattern_keeps_partition_columns(tmp_path):
    pyarrow.parquet.write_to_dataset(build_table(ROWS), tmp_path, partition_cols=["event"])
    assert get_content(read_log(tmp_path / "*/*.parquet")) == get_content(read_log(build_table(ROWS)))


def test_nested_fields_have_dotted_names(tmp_path):
    records = [
        {"user": {"id": user, "geo": {"city": "x"}}, "page": {"sku": item}, "timestamp": time, "event": event}
        for user, item, time, event in ROWS
    ]
    table = pa.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    write_file(tmp_path, "".join(json.dumps(record) + "\n" for record in records), "log.json")
    for source in (*tmp_path.iterdir(), table, pd.DataFrame(records)):
        log = read_log(source, item="page.sku")
        assert get_content(log) == get_content(read_log(build_table(ROWS)))
        assert log.reading.unused == ("user.geo.city",)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("log.npz", lambda file: np.savez(file, user=[1]), r"is a \.npz file"),
        ("log", lambda file: np.savez(file, user=[1]), r"NumPy \.npz archive"),
        ("log.csv", lambda file: np.save(file, [1]), r"NumPy \.npy array"),
        ("log.json", lambda file: file.write(json.dumps([{"user": 1}], indent=2).encode()), "a JSON array"),
        ("log.json", lambda file: file.write(b'{"user": {"0": 7}, "item": {"0": 8}}'), "one JSON object"),
        ("log.txt", lambda file: file.write(b'{"user": 1}\n'), r"end in \.jsonl"),
        ("log.csv", lambda file: file.write(gzip.compress(CLEAN_CSV.encode())), r"end in \.gz"),
        ("log.csv", lambda file: pyarrow.parquet.write_table(build_table(ROWS), file), r"end in \.parquet"),
    ],
)
def test_other_format_is_named(tmp_path, name, write, message):
    with (tmp_path / name).open("wb") as file:
        write(file)
    with pytest.raises(InputError, match=message):
        read_log(tmp_path / name)
