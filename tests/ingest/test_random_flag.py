import numpy as np
import pytest
from log_tables import FUNNEL_COLUMNS, START_TIME, build_user_columns, get_description

from recsimu import InputError, read_log
from recsimu.data.schema import LogSchema

CLICKS = [0, 1, 0, 1]
EXPECTED = [True, False, False, True]


@pytest.mark.parametrize(
    "flags", [[1, 0, 0, 1], [1.0, 0.0, np.nan, 1.0], EXPECTED, ["Yes", " no", "", "TRUE"], ["1.0", "NULL", None, "1"]]
)
def test_standard_name_is_used_and_reported(flags):
    log = read_log(build_user_columns(click=CLICKS, is_rand=flags))
    assert log.is_random.tolist() == EXPECTED
    assert "is_rand marks as drawn uniformly at random: 2." in get_description(log)
    assert log.select_users(np.array([0]), np.array([2])).is_random.tolist() == EXPECTED[:2]


def test_flag_that_is_never_set_gives_none():
    assert read_log(build_user_columns(click=CLICKS, is_rand=[0] * 4)).is_random is None
    assert read_log(build_user_columns(click=CLICKS, explore=[0] * 4)).is_random is None
    assert read_log(build_user_columns(click=CLICKS, is_rand=[1, 1, 0, 0]), where="is_rand=0").is_random is None


def test_ambiguous_name_requires_the_option():
    columns = build_user_columns(click=CLICKS, is_exploration=EXPECTED)
    with pytest.raises(InputError, match=r"2 of 4 rows.*--random is_exploration.*--random ''"):
        read_log(columns)
    assert read_log(columns, random="is_exploration").is_random.tolist() == EXPECTED
    assert read_log(columns, random="").reading.unused == ("is_exploration",)
    assert read_log(build_user_columns(click=CLICKS, random=[0.3, 1, 0.9, 0.2])).is_random is None


def test_other_values_are_refused():
    columns = build_user_columns(click=CLICKS, is_random=[0, 1, 2, 0])
    with pytest.raises(InputError, match="'is_random' has 2 at row 3"):
        read_log(columns)
    with pytest.raises(InputError, match="already the user, item, time or feedback"):
        read_log(columns, feedback="click", random="click")


@pytest.mark.parametrize("step", [1, -1])
def test_duplicates_are_random_unless_one_is_unset(step):
    columns = {
        "user": ["u"] * 6,
        "item": list("aabbcc"),
        "time": [START_TIME + second for second in (1, 1, 2, 2, 3, 3)],
        "click": [1, 0, 1, 0, 0, 0],
        "is_rand": [1, 0, None, 1, 1, 1],
    }
    log = read_log({name: values[::step] for name, values in columns.items()})
    assert log.is_random.tolist() == [False, True, True]
    assert "disagree on --random, taken as not random: 1." in get_description(log)


def test_funnel_uses_the_flag_of_the_impression():
    log = read_log(FUNNEL_COLUMNS | {"is_rand": [0, 0, 1, 0, None, 1, 1, None, 1]})
    assert log.is_random.tolist() == [False, False, True, True]
    assert "blank" not in get_description(log)


def test_flags_follow_their_items_in_a_slate():
    columns = build_user_columns(click=CLICKS, step=[0, 0, 1, 1], position=[2, 1, 1, 2], is_rand=EXPECTED)
    assert read_log(columns, slate="step").is_random.tolist() == [False, True, False, True]


def test_later_file_inherits_the_choice():
    columns = build_user_columns(click=CLICKS, drawn=EXPECTED, is_rand=[1] * 4)
    schema = LogSchema.model_validate_json(read_log(columns, random="drawn").reading.model_dump_json())
    assert read_log(columns, reference_schema=schema).is_random.tolist() == EXPECTED
    assert read_log(build_user_columns(click=CLICKS), reference_schema=schema).is_random is None
    assert read_log(columns, reference_schema=read_log(columns, random="").reading).is_random is None
