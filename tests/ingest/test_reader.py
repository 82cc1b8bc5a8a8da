"""Options, ids, propensities and reference schemas of `read_log`."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest
from log_tables import FUNNEL_COLUMNS, build_user_columns, generate_columns, list_feedback

from recsimu.data.schema import LogSchema
from recsimu.data.summary import summarize_log
from recsimu.errors import InputError
from recsimu.ingest.reader import read_log


@pytest.mark.parametrize(
    ("options", "message"), [({"colour": "red"}, "--colour"), ({"sample_users": 2}, "--sample-users")]
)
def test_invalid_option_is_rejected_with_its_flag(options, message):
    with pytest.raises(InputError, match=message):
        read_log(generate_columns(), **options)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["007", "7"], ["7", "007"]),
        ([2**63 - 1, 2**63 - 2], ["9223372036854775806", "9223372036854775807"]),
        ([7.0, 10.0], ["7", "10"]),
        (["7.0", "1e+05"], ["7", "100000"]),
        (["1.10", "1.1"], ["1.1", "1.10"]),
        (["NA", "null"], ["NA", "null"]),
    ],
)
def test_ids_are_read_as_strings(ids, expected):
    assert read_log(build_user_columns(item=ids, clicked=[0, 1])).item_ids.to_pylist() == expected


@pytest.mark.parametrize("user_id", [2.0**53, "1.23457E+18"])
def test_ids_that_lost_precision_are_rejected(user_id):
    with pytest.raises(InputError, match="every digit"):
        read_log(build_user_columns(user=[user_id] * 2, clicked=[0, 1]))


def test_out_of_range_propensities_are_unused_unless_requested():
    columns = build_user_columns(clicked=[0, 1], pscore=[0.5, 2.0])
    log = read_log(columns)
    assert log.propensity is None
    assert log.reading.unused == ("pscore",)
    with pytest.raises(InputError, match="'pscore' has 2 at row 2"):
        read_log(columns, propensity="pscore")


@pytest.mark.parametrize(
    ("training_columns", "options", "inference_columns", "expected_feedback"),
    [
        (generate_columns(), {"sample_users": 0.5}, build_user_columns(feedback=["LIKE"]), ["like"]),
        (build_user_columns(rating=[1, 3, 5]), {}, build_user_columns(rating=[3]), ["skip"]),
        (build_user_columns(clicked=[0, 1]), {}, build_user_columns(clicked=["true"]), ["click"]),
        (
            build_user_columns(code=[0, 2, 4]),
            {"feedback": "code", "reward": "0=0,2=1,4=-1"},
            build_user_columns(code=[4.0]),
            ["4"],
        ),
        (build_user_columns(a=[0, 1], b=[0, 1]), {"feedback": "a,b"}, build_user_columns(a=[1], b=[0]), ["a"]),
        (
            build_user_columns(tab=[1, 1], clicked=[0, 1]),
            {"where": "tab=1"},
            build_user_columns(tab=[2, 1], clicked=[0, 1]),
            ["click"],
        ),
        (FUNNEL_COLUMNS, {}, pa.table(FUNNEL_COLUMNS)[2:4], ["click"]),
        (FUNNEL_COLUMNS, {}, pa.table(FUNNEL_COLUMNS)[3:4], ["click"]),
    ],
)
def test_reference_schema_is_applied_to_a_later_source(training_columns, options, inference_columns, expected_feedback):
    training_log = read_log(training_columns, **options)
    schema = LogSchema.model_validate_json(training_log.reading.model_dump_json())
    assert schema == training_log.reading
    log = read_log(inference_columns, reference_schema=schema)
    assert log.classes == training_log.classes
    assert list_feedback(log) == expected_feedback

    # These are the columns that `recsimu sample` writes.
    names = list(training_log.classes.names)
    row_count = len(names)
    sample = {"user": ["s"] * row_count, "position": range(row_count), "item": ["a"] * row_count, "feedback": names}
    assert list_feedback(read_log(pa.table(sample)[::-1], reference_schema=schema)) == names


def test_schema_and_summary_contain_no_user_ids():
    columns = generate_columns()
    columns["user"] = [f"secret{user}" for user in columns["user"]]
    log = read_log(columns, where="user!=secret3")
    summary = summarize_log(log)
    assert "secret" not in log.reading.model_dump_json() + json.dumps(summary)
    assert (summary["events"], summary["users"]) == (570, 19)
    assert list(summary["feedback"]) == ["skip", "click", "like"]


def test_schema_imports_no_arrow_and_reader_no_torch_or_ray():
    script = (
        "import sys, recsimu.data.schema; print('pyarrow' in sys.modules); "
        "import recsimu.ingest.reader; print('torch' in sys.modules, 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"] * 3
