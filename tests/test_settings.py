"""The precedence of explicit settings, the paper's defaults and the ordinary defaults."""

import pickle

import pytest

from recsimu.errors import InputError
from recsimu.settings import PAPER_DEFAULTS, Settings, apply_overrides


@pytest.mark.parametrize("explicit", [{}, {"alpha": 5.0}, {"members": 1}])
@pytest.mark.parametrize("paper", [False, True])
def test_switching_paper_replaces_the_defaults_and_keeps_explicit_values(paper, explicit):
    base = pickle.loads(pickle.dumps(Settings(paper=not paper, **explicit)))
    expected = Settings().model_dump() | (PAPER_DEFAULTS if paper else {}) | explicit | {"paper": paper}
    assert apply_overrides(Settings, base, {"paper": paper}).model_dump() == expected


def test_an_unrelated_override_keeps_the_paper_defaults():
    settings = apply_overrides(Settings, Settings(paper=True), {"seed": 1})
    assert settings.model_dump(include=set(PAPER_DEFAULTS)) == PAPER_DEFAULTS


def test_paper_as_the_string_false_uses_the_ordinary_defaults():
    assert Settings(paper="false").model_dump() == Settings().model_dump()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "gan"),
        ({"paper": True}, "gru_gan"),
        ({"paper": True, "model": "gan"}, "gru_gan"),
        ({"paper": True, "model": "custom"}, "custom"),
    ],
)
def test_paper_replaces_only_the_default_model(values, expected):
    assert Settings(**values).model_name == expected


def test_an_invalid_value_raises_an_input_error_that_names_the_field():
    with pytest.raises(InputError, match="members: input should be greater than or equal to 1"):
        apply_overrides(Settings, None, {"members": 0})
