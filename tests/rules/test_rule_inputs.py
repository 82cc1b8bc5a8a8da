"""Stating rules: validation, category tables, and the flags of the serving commands."""

import json

import pyarrow as pa
import pyarrow.csv
import pytest
from simulators import create_policy, get_simulator

import recsimu
from recsimu import Cap, InputError, Rules
from recsimu.app.cli import run_command

GENRES = {"genre": {"i1": ["a", "b"], "i2": "a"}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("genre:2", Cap("genre", 2)),
        (" genre:3/10", Cap("genre", 3, window=10)),
        ("class:token_seq=a:b/c:0", Cap("class:token_seq", 0, category="a:b/c")),
    ],
)
def test_a_cap_round_trips_through_its_text(text, expected):
    assert Cap.from_text(text) == expected
    assert str(expected) == text.strip()


@pytest.mark.parametrize(
    ("create_rules", "message"),
    [
        (lambda: Cap.from_text("genre=2"), "COLUMN"),
        (lambda: Cap("genre", 0), "limit must be an integer of at least 1"),
        (lambda: Cap("genre", 1.5), "limit must be an integer"),
        (lambda: Cap("genre", 10, window=3), "window of a cap with limit 10 must be an integer of at least 11"),
        (lambda: Cap("genre", 1, window=10**6), "at most 10,000"),
        (lambda: Rules(allowed="i1"), "collection of item ids"),
        (lambda: Rules(allowed=[["i1"], ["i2"]]), "collection of item ids"),
        (lambda: Rules(repeat_after=0), "repeat_after"),
        (lambda: Rules(repeat_after=True), "repeat_after"),
        (lambda: Rules(repeat_after="always"), "repeat_after"),
        (lambda: Rules(caps=Cap("genre", 1)), "list of recsimu.Cap"),
        (lambda: Rules(caps=[Cap("brand", 1)], categories=GENRES), "read_categories"),
        (lambda: Rules(caps=[Cap("genre", 1, category="c")], categories=GENRES), "no item has"),
        (lambda: Rules(allowed=[]), "allow no item"),
        (lambda: Rules(caps=[Cap("genre", 1)], categories={"genre": {"sku": "a"}}), "No item of the catalog"),
        (lambda: {"allowed": ["i1"]}, "must be a recsimu.Rules"),
    ],
)
def test_invalid_rules_are_an_input_error(create_rules, message):
    with pytest.raises(InputError, match=message):
        create_policy("popular", get_simulator("repeats")).with_rules(create_rules())


def test_an_intersection_has_the_stricter_part_of_each_rule():
    first = Rules(allowed=["i1", "i2"], repeat_after=3, caps=[Cap("genre", 1)], categories=GENRES)
    second = Rules(allowed=["i2", "i3"], repeat_after=9, caps=[Cap("genre", 2, 5)], categories={"genre": {"i2": "c"}})
    categories = {"genre": {"i1": ["a", "b"], "i2": ["a", "c"]}}
    assert first.intersect_rules(second) == Rules(["i2"], 9, [Cap("genre", 1), Cap("genre", 2, 5)], categories)
    assert first.intersect_rules(Rules(repeat_after="never")).repeat_after == "never"
    assert Rules().intersect_rules(first) == first


def test_every_value_of_a_category_column_is_read(tmp_path):
    rows = "".join(f"{item},x,{item}.0\n" for item in range(10, 30))
    (tmp_path / "items.csv").write_text(f'item_id,Genre,shop\n1,"a|b",7\n2,,7\n1,c,\n,d,8\n{rows}')
    categories = recsimu.read_categories(tmp_path / "items.csv", "genre", "shop")
    assert categories["genre"] == {"1": ["a", "b", "c"]} | {str(item): ["x"] for item in range(10, 30)}
    assert categories["shop"] == {"1": ["7"], "2": ["7"]} | {str(item): [str(item)] for item in range(10, 30)}
    table = pa.table({"item_id": [1, 2], "tags": [["a", "b"], []]})
    assert recsimu.read_categories(table, "tags") == {"tags": {"1": ["a", "b"]}}
    with pytest.raises(InputError, match="--cap names 'brand'"):
        recsimu.read_categories(table, "brand")


def test_the_commands_give_scores_and_propensities(tmp_path):
    simulator = get_simulator("repeats")
    create_policy("popular", simulator).with_rules(Rules(allowed=["i1", "i2", "i3", "i4"])).save(tmp_path / "policy")
    (tmp_path / "log.csv").write_text("user_id,item_id,feedback\n" + "".join(f"u{u},i9,skip\n" for u in range(200)))
    arguments = ["recommend", tmp_path / "policy", tmp_path / "log.csv", "-k", 1, "--out", tmp_path / "next.csv"]
    assert run_command([*map(str, arguments), "--exploration-rate", "0.5", "--seed", "0"]) == 0
    rows = pyarrow.csv.read_csv(tmp_path / "next.csv").to_pylist()
    outcomes = {(row["propensity"], row["is_random"], row["score"] is None) for row in rows}
    assert outcomes == {(0.625, False, False), (0.625, True, False), (0.125, True, True)}
    assert {row["item"] for row in rows} == {"i1", "i2", "i3", "i4"}

    assert run_command(["export", str(tmp_path / "policy"), "--out", str(tmp_path / "served"), "--scores"]) == 0
    metadata = json.loads((tmp_path / "served" / "export.json").read_text())
    assert (metadata["exploration_rate"], metadata["rules"]) == (0, ["only 4 allowed items"])
