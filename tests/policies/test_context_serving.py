"""Serving with context and user features: in Python, as ONNX and from the command line."""

from itertools import product

import numpy as np
import pyarrow.csv
import pytest
from context_logs import (
    SEGMENTS,
    USER_COUNT,
    create_event_table,
    create_user_table,
    get_context_log,
    get_context_simulator,
    get_preferred_topic,
    get_topic,
)
from safetensors.numpy import load_file
from scripts import load_example
from simulators import build_histories, create_policy, get_simulator

import recsimu
from recsimu.app.cli import run_command
from recsimu.features.requests import embed_user_rows
from recsimu.policies.export import export

CASES = list(product(SEGMENTS, ("home", "search")))


def test_user_without_history_gets_the_topic_of_their_features_and_context():
    policy = create_policy("greedy", get_context_simulator())
    slates = policy.recommend(
        [[]] * len(CASES),
        k=3,
        user_features=[{"segment": segment} for segment, _ in CASES],
        context=[{"tab": tab} for _, tab in CASES],
    )
    assert [set(map(get_topic, slate)) for slate in slates] == [{get_preferred_topic(*case)} for case in CASES]
    assert policy.recommend([[]], k=3, user_features=[None], context={}) == policy.recommend([[]], k=3)


def test_inputs_follow_their_histories_through_per_history_filters():
    policy = create_policy("greedy", get_context_simulator())
    allowed = [[f"i{item}" for item in range(start, start + 8)] for start in (0, 8, 0, 8)]
    slates = policy.recommend(
        [[]] * len(CASES),
        allowed=allowed,
        user_features=[{"segment": segment} for segment, _ in CASES],
        context=[{"tab": tab} for _, tab in CASES],
    )
    assert [get_topic(slate[0]) for slate in slates] == [get_preferred_topic(*case) for case in CASES]


def test_requests_and_tables_give_the_same_user_vectors():
    vocabulary = get_context_simulator().fitted.vocabulary
    log = get_context_log()
    rows = {row["user_id"]: row for row in create_user_table().to_pylist()}
    with pytest.warns(recsimu.UnknownValueWarning, match="ignored. It used: age, segment"):
        vectors = embed_user_rows(vocabulary.user_embedding, [rows[user] for user in log.user_ids.to_pylist()])
    np.testing.assert_allclose(vectors, vocabulary.encode_log(log).user_features, atol=1e-6)
    with pytest.warns(recsimu.UnknownValueWarning, match="'segment' has values"):
        assert not embed_user_rows(vocabulary.user_embedding, [{"segment": "Students", "age": None}]).any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"context": [{}, {}]}, "context must map column names.*1 histories"),
        ({"context": "home"}, "context must map column names"),
        ({"context": {"surface": "home"}}, "'surface', but the fit had only: tab, battery"),
        ({"user_features": 7}, "user_features must map column names"),
        ({"history_context": {"tab": "home"}}, "one list for each of the 1 histories"),
        ({"history_context": [[{}, {}]]}, r"history_context\[0\] must.*1 events"),
    ],
)
def test_malformed_inputs_are_refused(keywords, message):
    with pytest.raises(recsimu.InputError, match=message):
        create_policy("greedy", get_context_simulator()).recommend([[("i1", "click")]], **keywords)


@pytest.mark.parametrize("name", ["context", "user_features"])
def test_fit_without_the_input_refuses_it(name):
    with pytest.raises(recsimu.InputError, match="the fit had none"):
        create_policy("greedy", get_simulator("repeats")).recommend([[]], **{name: {"tab": "home"}})


@pytest.mark.filterwarnings("ignore:.*item ids are not in")
@pytest.mark.parametrize("kind", ["dqn", "popular"])
def test_onnx_graph_matches_recommend_with_and_without_the_inputs(kind, tmp_path):
    simulator = get_context_simulator()
    policy = create_policy(kind, simulator)
    export(policy, tmp_path / "served", k=3)
    server = load_example("serve_onnx").Server(tmp_path / "served")
    for history, (segment, tab) in product(build_histories(simulator)[::2], CASES[1:3]):
        history_context = [{"tab": ("home", "search", "ads")[index % 3]} for index in range(len(history))]
        inputs = {"user_features": {"segment": segment, "age": 19}, "context": {"tab": tab, "battery": 0.5}}
        assert [server.recommend(history)] == policy.recommend([history], k=3)
        assert [server.recommend(history, **inputs)] == policy.recommend([history], k=3, **inputs)
        # The graph may be given the context of only the most recent events.
        for known_count in (len(history), len(history) // 2):
            recent_context = history_context[len(history) - known_count :]
            padded_context = [None] * (len(history) - known_count) + recent_context
            expected = policy.recommend([history], k=3, history_context=[padded_context], **inputs)
            assert [server.recommend(history, history_context=recent_context, **inputs)] == expected


def test_saved_policy_holds_nothing_about_a_user(tmp_path):
    create_policy("dqn", get_context_simulator()).save(tmp_path / "dqn")
    for key, array in load_file(tmp_path / "dqn" / "arrays.safetensors").items():
        assert not key.startswith("users.") and USER_COUNT not in array.shape
    metadata = (tmp_path / "dqn" / "policy.json").read_text()
    assert "member1" not in metadata and "secret" not in metadata


def test_commands_read_both_inputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    events = create_event_table()
    pyarrow.csv.write_csv(events, "events.csv")
    pyarrow.csv.write_csv(events.slice(0, 80), "two.csv")
    pyarrow.csv.write_csv(events.slice(0, 80).drop_columns(["tab", "battery"]), "plain.csv")
    pyarrow.csv.write_csv(create_user_table(), "users.csv")
    pyarrow.csv.write_csv(create_user_table().slice(0, 4), "four.csv")
    (tmp_path / "small.toml").write_text("[simulator]\nmembers = 1\npasses = 4\n")

    def run_cli(command):
        return run_command(command.split())

    assert run_cli("fit events.csv --context tab,battery --user-features users.csv --config small.toml --out sim") == 0
    simulator = recsimu.load_simulator("sim")
    assert run_cli("predict sim two.csv --user-features four.csv --out predictions.csv") == 0
    expected = simulator.predict_proba(get_context_log().select_users(np.arange(2)))[:, 1]
    np.testing.assert_allclose(pyarrow.csv.read_csv("predictions.csv")["p_click"], expected, atol=1e-5)
    assert run_cli("predict sim plain.csv --out predictions.csv") == 0
    stderr = capsys.readouterr().err
    assert "Warning: The log lacks context columns" in stderr and "Warning: The fit had user features" in stderr

    create_policy("greedy", simulator).save("greedy")
    assert (
        run_cli("recommend greedy two.csv --user-features four.csv --next-context tab=search -k 1 --out next.csv") == 0
    )
    rows = pyarrow.csv.read_csv("next.csv").to_pylist()
    assert {row["user"]: get_topic(row["item"]) for row in rows} == {f"member{user}": 2 + user % 2 for user in range(4)}

    get_simulator("repeats").save("plain")
    for command, message in [
        ("recommend greedy two.csv --next-context search --out next.csv", "COLUMN=VALUE"),
        ("predict plain two.csv --user-features four.csv --out p.csv", "the fit had no user features"),
        ("predict plain two.csv --context tab --out p.csv", "did not have that context column"),
        ("predict sim two.csv --user-features four.csv --out four.csv", "four.csv"),
        ("reproduce events.csv --context tab --out paper", "Omit --user-features, --context and --outcomes"),
    ]:
        assert run_cli(command) == 2
        assert message in capsys.readouterr().err.partition("Error: ")[2]
