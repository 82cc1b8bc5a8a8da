"""Ids and feedback values supplied at serving time resolve as they did in the training log."""

import numpy as np
import pyarrow as pa
import pytest

from recsimu.data.log import FeedbackLabels
from recsimu.data.schema import LogSchema
from recsimu.data.vocabulary import PADDING_INDEX, Vocabulary
from recsimu.errors import InputError
from recsimu.ingest.id_list import read_id_list
from recsimu.ingest.reader import read_log

CLASSES = FeedbackLabels(("skip", "click"), (0.0, 1.0))
VOCABULARY = Vocabulary(pa.array(["59", "007", "100000", "1.5", "=a", "3.0", "3"]), CLASSES)


def build_log(**feedback_columns):
    row_count = len(next(iter(feedback_columns.values())))
    return {"user": ["u"] * row_count, "item": range(row_count), "step": range(row_count)} | feedback_columns


@pytest.mark.parametrize(
    ("item_id", "expected_index"),
    [
        *[(value, 1) for value in ("59", 59, 59.0, "59.0", " 59.00 ", b"59", np.float32(59), np.array(59.0))],
        (pa.scalar(59.0), 1),
        (" 007\t", 2),
        ("1e+05", 3),
        (1.5, 4),
        ("'=a", 5),
        ("3.0", 6),
        *[(value, PADDING_INDEX) for value in (7, 7.0, "059", 59.5, None, float("nan"), "", "other")],
    ],
)
def test_id_is_normalized_independently_of_other_ids(item_id, expected_index):
    assert VOCABULARY.encode_items([item_id]).tolist() == [expected_index]
    assert VOCABULARY.encode_items(iter(["unknown", item_id, 59.0])).tolist() == [PADDING_INDEX, expected_index, 1]


@pytest.mark.parametrize("item_id", [2.0**53, np.float32(2**24)])
def test_float_id_beyond_its_precision_is_rejected(item_id):
    with pytest.raises(InputError, match="every digit"):
        VOCABULARY.encode_items([item_id])


def test_encode_accepts_generators():
    histories = (zip(items, ["click", "skip"], strict=False) for items in ([59, "007"], [], [1.5]))
    encoded = VOCABULARY.encode(histories)
    assert encoded.offsets.tolist() == [0, 2, 2, 3]
    assert encoded.item.tolist() == [1, 2, 4]
    assert encoded.feedback.tolist() == [1, 0, 1]


@pytest.mark.parametrize("histories", [[("59", "no")], [[59]], [None], None])
def test_encode_rejects_other_structures(histories):
    with pytest.raises(InputError, match="list of histories"):
        VOCABULARY.encode(histories)


@pytest.mark.parametrize(
    ("column", "options", "values", "expected"),
    [
        ({"event": ["Skip", "Click", "Buy"]}, {}, ["Click", " SKIP", "purchase", "tap"], [1, 0, 2, 1]),
        ({"clicked": [0, 1]}, {}, [1, "1", True, np.True_, 1.0, "Yes", 0, False, "click"], [1] * 6 + [0, 0, 1]),
        ({"skipped": [False, True]}, {"feedback": "skipped"}, [True, 1, 0], [0, 0, 1]),
        ({"rating": [1, 5]}, {}, [4, "3,5", 4.5, 1, "like"], [1, 0, 1, 0, 1]),
        ({"action": [0, 4, 1]}, {"reward": "0=0,1=1,4=-1"}, [4, 0.0, "1"], [0, 1, 2]),
        ({"Is_Click": [0, 1], "Is_Like": [0, 0]}, {"feedback": "Is_Click,Is_Like"}, ["Is_Like", "skip"], [2, 0]),
    ],
)
def test_feedback_accepts_training_log_values(column, options, values, expected):
    log = read_log(build_log(**column), **options)
    saved_schema = LogSchema.model_validate_json(log.reading.model_dump_json())
    assert Vocabulary.from_log(log, pa.array(["0", "1", "new"])).encode_feedback(values).tolist() == expected
    assert Vocabulary(log.item_ids, log.classes, saved_schema).encode_feedback(values).tolist() == expected


@pytest.mark.parametrize("value", ["like", 1, None])
def test_feedback_absent_from_training_log_is_rejected(value):
    with pytest.raises(InputError, match=f"Unknown feedback '{value or 'null'}': expected one of skip, click"):
        Vocabulary.from_log(read_log(build_log(event=["skip", "click"]))).encode_feedback([value])


def test_later_file_with_opposite_flag_keeps_its_polarity():
    schema = read_log(build_log(clicked=[0, 1])).reading
    assert read_log(build_log(skipped=[1, 0]), feedback="skipped", reference_schema=schema).feedback.tolist() == [0, 1]


def test_read_id_list_handles_quotes_bom_and_crlf(tmp_path):
    path = tmp_path / "ids.txt"
    path.write_bytes('\ufeff"59"\r\n\r\n 007 \r\n"say ""hi"""\r\na,b\r\n "c,d" '.encode())
    assert read_id_list(path) == ["59", "007", 'say "hi"', "a,b", "c,d"]


@pytest.mark.parametrize(("content", "message"), [(b'1\n"2\n3"\n', "Line 2 .* quote"), (b"caf\xe9", "UTF-8")])
def test_read_id_list_rejects_malformed_file(tmp_path, content, message):
    (tmp_path / "ids.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_id_list(tmp_path / "ids.txt")
