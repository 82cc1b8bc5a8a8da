"""Tokens, ids and messages of an item table."""

import pyarrow as pa
import pytest
from log_tables import format_csv, list_item_tokens, write_file

from recsimu.data.vocabulary import Vocabulary
from recsimu.errors import InputError
from recsimu.ingest.item_features import read_items, read_users
from recsimu.ingest.reader import read_log


def test_tokens_come_from_tags_numbers_and_title_years(tmp_path):
    header = ("movieId", "title", "genres", "tag", "minutes", "studio_id")
    rows = [
        (index, f"Film, The ({1980 + index % 20})", "Drama|War" if index % 2 else "", "39,68", 80 + index, index)
        for index in range(40)
    ]
    features = read_items(write_file(tmp_path, format_csv([header, *rows])))
    tokens = list_item_tokens(features)
    assert tokens[0] == ["decade=1980s", "minutes>=-inf", "tag=39", "tag=68"]
    assert tokens[39] == ["decade=1990s", "genres=Drama", "genres=War", "minutes>=115.0", "tag=39", "tag=68"]
    assert features.titles[1].as_py() == "Film, The (1981)"

    new_features = read_items({"movieId": [99], "genres": [["War", "Noir"]], "minutes": [300]}, names=features.names)
    assert new_features.names == features.names
    assert list_item_tokens(new_features) == [["genres=War", "minutes>=115.0"]]


@pytest.mark.parametrize(
    ("columns", "message"), [({"colour": ["red"]}, "one id column"), ({"item_id": [1]}, "only the column")]
)
def test_item_table_requires_an_id_and_a_feature(columns, message):
    with pytest.raises(InputError, match=message):
        read_items(columns)


def test_unused_columns_and_rows_without_id_are_reported(tmp_path):
    path = write_file(tmp_path, "item_id,kind,url\n1,a,x\n\n2,a,y\n,a,z\n3,A,w\n")
    assert read_items(path).notes == (
        "Rows of the item table dropped for having no id: 1, first at line 5.",
        "Item columns whose values were all dropped because too few items have them: url.",
        "Item values dropped because too few items have them: 1 of 2 in kind.",
    )


def test_item_ids_are_compared_with_the_log():
    log = read_log({"user": ["u"] * 4, "item": [2, 3, 4, 9], "clicked": [0, 1, 0, 1]})
    _, *coverage_messages = read_items({"item_id": range(5), "kind": ["a"] * 5}).describe(log)
    assert coverage_messages == [
        "Items of the log that the item table lacks: 1 of 4, such as '9'.",
        "Items of the item table that the log lacks: 2 of 5, such as '0'.",
    ]
    with pytest.warns(UserWarning, match="3 of 4"):
        Vocabulary.from_log(log, pa.array(["2"]))
    with pytest.raises(InputError, match=r"No id of the item table.*'SKU2'"):
        Vocabulary.from_log(log, pa.array(["SKU2"]))


def test_user_table_is_read_like_an_item_table():
    users = read_users({"UserID": [1, 2, 3, 4], "item": list("aabb"), "name": list("wxyz")})
    assert list_item_tokens(users) == [["item=a"], ["item=a"], ["item=b"], ["item=b"]]
    assert users.titles is None
    log = read_log({"user": [1, 9], "item": ["a", "b"], "click": [0, 1]})
    assert "Users of the log that the user table lacks: 1 of 2, such as '9'." in users.describe(log)
    assert read_users({"member_no": [1, 2], "age": [7, 7]}, user="member_no").names == ["age=7"]


def test_item_table_without_a_header_takes_column_names(tmp_path):
    path = write_file(tmp_path, "1::Up, The (2009)::Comedy|Drama\n2::It (2001)::Comedy|Drama\n", "movies.dat")
    with pytest.raises(InputError, match="--item-columns"):
        read_items(path, item="movieId")
    items = read_items(path, item="movieId", columns="item,title,genres")
    assert items.titles.to_pylist() == ["Up, The (2009)", "It (2001)"]
    assert list_item_tokens(items)[0] == ["decade=2000s", "genres=Comedy", "genres=Drama"]
    later_path = write_file(tmp_path, "genres,item\nDrama,3\n")
    later_items = read_items(later_path, columns="item,title,genres", names=items.names, delimiter="::")
    assert list_item_tokens(later_items) == [["genres=Drama"]]


def test_total_row_and_infinite_value_are_reported(tmp_path):
    rows = [("item", "price"), *[(index, index) for index in range(20)], (20, "inf"), ("Total", 190)]
    items = read_items(write_file(tmp_path, format_csv(rows)))
    assert items.ids.to_pylist() == [str(index) for index in range(21)]
    assert "Skipped the last row of the item table, 'Total' at line 23." in items.notes
    assert any("first 'inf' at line 22" in note for note in items.notes)


@pytest.mark.parametrize("read_table", [read_items, read_users])
def test_na_is_a_category_among_words_and_a_null_among_numbers(tmp_path, read_table):
    rows = [("NA", "NA", "NA", "N/A"), ("ZA", "NA", "NA", "N/A"), ("US", "EU", 7, "x"), ("DE", "EU", 7, "x")]
    features = read_table(write_file(tmp_path, format_csv([("id", "region", "shop_id", "plan"), *rows])))
    tokens = dict(zip(features.ids.to_pylist(), list_item_tokens(features), strict=True))
    assert tokens["NA"] == ["region=NA"]
    assert tokens["US"] == ["plan=x", "region=EU", "shop_id=7"]


@pytest.mark.parametrize(("column", "first_serial_row"), [("release_date", 0), ("createdAt", 0), ("window", 20)])
def test_serial_dates_give_the_tokens_of_the_same_dates(column, first_serial_row):
    ids = list(range(30))
    dates = [f"2024-01-{index + 1:02}" for index in ids]
    serial_dates = [str(45292 + index) for index in ids]
    expected = read_items({"id": ids, column: dates})
    table = {"id": ids, column: dates[:first_serial_row] + serial_dates[first_serial_row:]}
    assert list_item_tokens(read_items(table)) == list_item_tokens(expected)
    assert list_item_tokens(read_items(table, names=expected.names)) == list_item_tokens(expected)
    assert "price>=45296.0" in read_items({"id": ids, "price": serial_dates}).names
