"""Item ids and filters in requests, and the agreement of `evaluate` with `recommend`."""

from dataclasses import replace
from functools import cache
from unittest.mock import create_autospec

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
from simulators import create_policy, get_log, get_simulator

import recsimu
from recsimu.app.cli import run_command
from recsimu.errors import InputError
from recsimu.evaluation.rollouts import run_rollout
from recsimu.models.candidate_index import CandidateIndex
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy, Popular
from recsimu.policies.export import export
from recsimu.simulation.unknown_items import UnknownItemWarning
from recsimu.worlds.table import table_of


@cache
def get_numeric_table():
    table = table_of(get_log("repeats"))
    ids = pc.utf8_slice_codeunits(table["item_id"].cast(pa.string()), 1).cast(pa.int64())
    return table.drop_columns("item_id").append_column("item_id", ids)


@pytest.fixture(scope="module")
def numeric_simulator():
    return recsimu.fit(recsimu.read_log(get_numeric_table()), members=1, passes=0.2)


@pytest.fixture
def policy(numeric_simulator):
    return create_policy("popular", numeric_simulator)


class Delegate:
    def __init__(self, policy):
        self.recommend = policy.recommend


class Constant:
    def __init__(self, item):
        self.item = item

    def recommend(self, histories, k):
        return [[self.item] for _ in histories]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("convert", [list, tuple, set, iter, np.array, pa.array])
@pytest.mark.parametrize("id_type", [str, int, float])
def test_ids_match_in_any_type_and_container(policy, id_type, convert):
    histories = (history for history in ([], []))
    exclude = convert([id_type(59)])
    allowed = convert([id_type(7), id_type(59)])
    assert policy.recommend(histories, k=3, exclude=exclude, allowed=allowed) == [["7"], ["7"]]


@pytest.mark.filterwarnings("error")
def test_allowed_and_exclude_may_differ_by_history(policy):
    allowed = ((1, 2), {3}, iter([1, 2]), [])
    exclude = ([1], [], [2], [])
    assert policy.recommend([[]] * 4, k=2, allowed=allowed, exclude=exclude) == [["2"], ["3"], ["1"], []]


@pytest.mark.parametrize("name", ["exclude", "allowed"])
@pytest.mark.parametrize("ids", [59, b"59", [[1], 2], [[1]], [[[1]], [2]]])
def test_a_malformed_filter_is_an_input_error(policy, name, ids):
    with pytest.raises(InputError, match=name):
        policy.recommend([[], []], **{name: ids})


def test_unknown_ids_are_counted_in_a_warning_at_the_caller(policy):
    with pytest.warns(UnknownItemWarning) as caught:
        slates = policy.recommend([[("new", "click"), (3, "skip")]], k=2, exclude=[7, "x", "y"], allowed=[7, 8, "x"])
    assert slates == [["8"]]
    assert {warning.filename for warning in caught} == {__file__}
    assert [str(warning.message).split(" item")[0] for warning in caught] == [
        "histories: 1 of 2",
        "exclude: 2 of 3",
        "allowed: 1 of 3",
    ]


def test_the_command_reads_quoted_ids_and_counts_unknown_ones(policy, tmp_path, capsys):
    policy.save(tmp_path / "policy")
    events = get_numeric_table().slice(0, 2).to_pylist()
    pyarrow.csv.write_csv(pa.Table.from_pylist([event | {"item_id": 777} for event in events]), tmp_path / "log.csv")
    (tmp_path / "exclude.txt").write_text('"item_id"\n"59"\n')
    (tmp_path / "allowed.txt").write_text("59\n7.0\nx\ny\n")
    arguments = ["recommend", tmp_path / "policy", tmp_path / "log.csv", "--out", tmp_path / "next.csv"]
    arguments += ["--exclude", tmp_path / "exclude.txt", "--allowed", tmp_path / "allowed.txt"]
    assert run_command(list(map(str, arguments))) == 0
    assert pyarrow.csv.read_csv(tmp_path / "next.csv")["item"].to_pylist() == [7]
    stderr = capsys.readouterr().err
    assert all(text in stderr for text in ("exclude.txt: 1 of 2", "allowed.txt: 2 of 4", "log.csv: 2 of 2"))


def test_a_policy_may_return_numeric_ids_and_unknown_ids_warn_once(numeric_simulator):
    rollout = run_rollout(numeric_simulator, Constant(59.0), episodes=4, horizon=3)
    assert set(numeric_simulator.fitted.vocabulary.decode_items(rollout.items.ravel())) == {"59"}
    with pytest.warns(UnknownItemWarning, match=r"Constant.recommend \(such as 'sku-59'\): 4 of 4") as caught:
        run_rollout(numeric_simulator, Constant("sku-59"), episodes=4, horizon=3)
    assert len(caught) == 1
    with pytest.raises(InputError, match="item id"):
        run_rollout(numeric_simulator, Constant(("59", 0.9)), episodes=4, horizon=3)


@pytest.mark.parametrize("parent", [Popular, Greedy, BehaviorCloningPolicy])
@pytest.mark.parametrize("override", ["method", "attribute"])
def test_an_overridden_recommend_is_scored_and_not_exported(numeric_simulator, parent, override, tmp_path):
    if override == "method":
        subclass = type("Subclass", (parent,), {"recommend": Constant.recommend, "item": "7"})
        policy = subclass(numeric_simulator.fitted)
    else:
        policy = parent(numeric_simulator.fitted)
        policy.recommend = Constant("7").recommend
    rollout = run_rollout(numeric_simulator, policy, episodes=4, horizon=3)
    assert set(numeric_simulator.fitted.vocabulary.decode_items(rollout.items.ravel())) == {"7"}
    with pytest.raises(InputError, match="overrides recommend"):
        export(policy, tmp_path)


@pytest.mark.parametrize("case", ["same fit", "other repeat limits", "exhausted index"])
@pytest.mark.parametrize("policy_class", [Popular, Greedy])
def test_a_rollout_matches_recommend(policy_class, case):
    simulator = get_simulator("no repeats" if case == "exhausted index" else "repeats")
    fitted = simulator.fitted
    if case == "other repeat limits":
        fitted = replace(fitted, log_statistics=replace(fitted.log_statistics, has_repeats=False))
    policy = policy_class(fitted, config={"max_indexed_items": 32} if case == "exhausted index" else None)
    direct, served = (run_rollout(simulator, caller, episodes=6, horizon=25) for caller in (policy, Delegate(policy)))
    np.testing.assert_array_equal(direct.items, served.items)


def test_alternating_allowed_sets_build_each_index_once(numeric_simulator, monkeypatch):
    policy = Greedy(numeric_simulator.fitted, config={"max_indexed_items": 40})
    restrict_spy = create_autospec(CandidateIndex.prioritize_items, side_effect=CandidateIndex.prioritize_items)
    monkeypatch.setattr(CandidateIndex, "prioritize_items", restrict_spy)
    for excluded in range(3):
        for allowed in (range(50), range(50, 100)):
            (slate,) = policy.recommend([[]], k=3, allowed=allowed, exclude=[allowed[excluded]])
            assert len(set(map(int, slate)) & set(allowed) - {allowed[excluded]}) == 3
    assert restrict_spy.call_count == 2


def test_a_loaded_policy_reads_the_feedback_values_of_its_log(tmp_path):
    table = get_numeric_table()
    ratings = pc.if_else(pc.equal(table["feedback"].cast(pa.string()), "skip"), 1, 5)
    log = recsimu.read_log(table.drop_columns("feedback").append_column("rating", ratings))
    policy = Greedy(recsimu.fit(log, members=1, passes=0.1).fitted)
    policy.save(tmp_path)
    expected = policy.recommend([[(3, log.classes.names[-1])]], k=5)
    assert recsimu.load_policy(tmp_path).recommend([[(3, 5)]], k=5) == expected


@pytest.mark.parametrize("config_name", ["DQNConfig", "DDPGConfig"])
def test_agents_reject_embedding_actions(ray_running, numeric_simulator, config_name):
    import rllib_agents

    rllib_agents.register_env(numeric_simulator, "embedding", action="embedding")
    with pytest.raises(InputError, match=f"{config_name}.*needs action='item'"):
        getattr(rllib_agents, config_name)().environment("embedding").build_algo()
