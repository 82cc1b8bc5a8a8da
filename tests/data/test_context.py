"""Context values and user features become the same tokens, whatever their type or their table."""

import numpy as np
import pyarrow as pa
import pytest

import recsimu
from recsimu.data import context as context_module
from recsimu.data.context import UNKNOWN_TOKEN, ContextVocabulary, UnknownValueWarning
from recsimu.data.user_embedding import build_user_tokens
from recsimu.errors import InputError
from recsimu.features.user_regression import select_user_tokens

EVENT_COUNT = 400
EVENTS = np.arange(EVENT_COUNT)


def create_log(**context):
    columns = {"user": EVENTS // 20, "item": EVENTS % 23, "click": EVENTS % 2}
    return recsimu.read_log(columns | context, context=list(context))


def test_categories_do_not_depend_on_the_type():
    vocabulary = ContextVocabulary.from_log(create_log(tab=EVENTS % 3, wifi=EVENTS % 2 == 0))
    requests = [{"tab": 2, "wifi": True}, {"tab": "2", "wifi": "TRUE"}, {"tab": 2.0, "wifi": np.True_}]
    tokens = vocabulary.encode_requests([*requests, {"wifi": False}, None])
    assert vocabulary.decode_tokens(tokens) == [{"tab": "2", "wifi": "true"}] * 3 + [{"wifi": "false"}, {}]
    text_log = create_log(tab=[f"{event % 3}.0" for event in EVENTS], wifi=[str(event % 2 == 0) for event in EVENTS])
    assert ContextVocabulary.from_log(text_log) == vocabulary


def test_numbers_are_binned_unless_the_name_is_that_of_an_id():
    vocabulary = ContextVocabulary.from_log(create_log(load=EVENTS))
    assert vocabulary.columns[0].edges == tuple(range(0, EVENT_COUNT, 50))
    tokens = vocabulary.encode_requests([{"load": value} for value in (-5, 49.5, "50", 1e9)])
    assert vocabulary.decode_tokens(tokens) == [{"load": edge} for edge in (0, 0, 50, 350)]
    assert vocabulary.columns[0].labels[:2] == ["under 50", "50 to under 100"]
    (column,) = ContextVocabulary.from_log(create_log(page_id=np.where(EVENTS % 2, EVENTS, 0))).columns
    assert (column.categories, column.has_other) == (("0",), True)


def test_rare_private_and_blank_values_share_one_token(monkeypatch):
    pages = np.where(EVENTS < 60, "three users", np.array(["a", "a", "b", "a", "c"])[EVENTS % 5]).tolist()
    pages[-1] = None
    log = create_log(page=pages)
    vocabulary = ContextVocabulary.from_log(log)
    assert vocabulary.columns[0].categories == ("a", "b", "c")
    tokens = vocabulary.encode_requests([{"page": value} for value in ("three users", "unseen", None, float("nan"))])
    assert vocabulary.decode_tokens(tokens) == [{"page": None}] * 4
    monkeypatch.setattr(context_module, "MAX_CATEGORIES", 1)
    assert ContextVocabulary.from_log(log).columns[0].categories == ("a",)


def test_unseen_value_and_missing_column_are_unknown_with_a_warning():
    vocabulary = ContextVocabulary.from_log(create_log(tab=EVENTS % 3))
    with pytest.warns(UnknownValueWarning, match="'tab' has values.*0, 1, 2"):
        assert vocabulary.encode_requests([{"tab": 7}]).tolist() == [[UNKNOWN_TOKEN]]
    with pytest.warns(UnknownValueWarning, match="lacks context columns.*tab"):
        assert (vocabulary.encode_log(create_log()) == UNKNOWN_TOKEN).all()
    with pytest.raises(InputError, match="'tabs', but the fit had only: tab"):
        vocabulary.encode_requests([{"tabs": 1}])


def test_unusable_context_is_refused():
    with pytest.raises(InputError, match="--context names 'cookie', but none of its values"):
        ContextVocabulary.from_log(create_log(cookie=[f"c{event // 20}" for event in EVENTS]))
    with pytest.raises(InputError, match="at most 16 columns"):
        ContextVocabulary.from_log(create_log(**{f"x{index}": EVENTS % 2 for index in range(17)}))
    with pytest.raises(InputError, match="'colour' varies within 100% of the slates"):
        columns = {"user": EVENTS // 20, "item": EVENTS % 23, "click": EVENTS % 2, "colour": EVENTS % 2}
        slates = {"step": EVENTS // 4, "position": EVENTS % 4}
        ContextVocabulary.from_log(recsimu.read_log(columns | slates, slate="step", context="colour"))


def test_another_user_table_gets_the_tokens_of_the_fit():
    names = recsimu.read_users({"user": np.arange(80), "age": np.arange(80), "plan": ["free", "paid"] * 40}).names
    later_table = recsimu.read_users({"user": ["x", "y"], "age": [25, 99], "plan": ["paid", "trial"]})
    tokens = build_user_tokens(later_table, pa.array(["y", "absent", "x"]), names).toarray()
    assert [list(np.array(names)[row > 0]) for row in tokens] == [["age>=70.0"], [], ["age>=20.0", "plan=paid"]]


def test_user_tokens_need_ten_users_of_the_log():
    log = create_log()
    cities = ["big"] * 11 + ["small"] * 29
    assert select_user_tokens(recsimu.read_users({"user": np.arange(40), "city": cities}), log) == ["city=big"]
    with pytest.raises(InputError, match="shared by 10 users"):
        select_user_tokens(recsimu.read_users({"user": np.arange(20), "city": list("abcd") * 5}), log)
    with pytest.raises(InputError, match="at most 256 feature columns, but has 257"):
        columns = {f"x>={index}": np.arange(20) % 2 for index in range(257)}
        select_user_tokens(recsimu.read_users({"user": np.arange(20)} | columns), log)
    with pytest.raises(InputError, match="No id of the user table"):
        select_user_tokens(recsimu.read_users({"user": ["p", "q"], "city": ["a", "a"]}), log)
