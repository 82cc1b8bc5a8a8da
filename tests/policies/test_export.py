import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scripts import ROOT, load_example
from simulators import build_histories, create_policy, get_simulator

import recsimu
from recsimu.errors import InputError
from recsimu.policies.export import export

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")

Server = load_example("serve_onnx").Server
CASES = [(kind, log_type, 5) for kind in ("popular", "greedy", "dqn", "ddpg") for log_type in ("repeats", "no repeats")]


@pytest.mark.parametrize(
    ("kind", "log_type", "k"), [*CASES, ("dqn", "paper", 5), ("ddpg", "repeats", 1), ("greedy", "no repeats", 500)]
)
def test_the_exported_graph_matches_the_loaded_policy(kind, log_type, k, tmp_path):
    simulator = get_simulator(log_type)
    create_policy(kind, simulator).save(tmp_path / "policy")
    policy = recsimu.load_policy(tmp_path / "policy")
    ids = simulator.item_ids
    export(policy, tmp_path / "served", k=k)
    server = Server(tmp_path / "served")
    for filters in (
        {},
        {"exclude": ids[::2]},
        {"allowed": ids[::3], "exclude": ids[:9]},
        {"allowed": ids[:2]},
        {"allowed": []},
    ):
        for history in build_histories(simulator):
            assert server.recommend(history, **filters) == policy.recommend([history], k=k, **filters)[0]


@pytest.mark.parametrize(("k", "expected_k"), [(3, 3), (500, 100)])
def test_the_json_files_describe_the_graph(simulator, k, expected_k, tmp_path):
    export(create_policy("popular", simulator), tmp_path, k=k)
    assert json.loads((tmp_path / "items.json").read_text()) == [None, *simulator.item_ids]
    assert json.loads((tmp_path / "export.json").read_text()) == {
        "format": 1,
        "kind": "popular",
        "k": expected_k,
        "feedback": ["skip", "click", "purchase"],
    }


def test_the_graph_has_the_documented_signature_and_pads_with_row_0(simulator, tmp_path):
    export(create_policy("popular", simulator), tmp_path, k=3)
    onnx.checker.check_model(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [(tensor.name, tensor.type, tensor.shape) for tensor in session.get_inputs()] == [
        ("items", "tensor(int64)", ["events"]),
        ("feedback", "tensor(int64)", ["events"]),
        ("allowed", "tensor(bool)", [101]),
    ]
    empty = np.zeros(0, np.int64)
    inputs = {"items": empty, "feedback": empty, "allowed": np.isin(np.arange(101), [5, 9])}
    (rows,) = session.run(["recommended"], inputs)
    expected = sorted([5, 9], key=lambda row: -simulator.fitted.item_reward_totals[row])
    assert rows.tolist() == [*expected, 0]


def test_a_custom_policy_is_rejected(tmp_path):
    with pytest.raises(InputError, match="built-in policy to be exported, not a dict"):
        export({}, tmp_path)


def test_the_example_serves_without_torch_or_recsimu(simulator, tmp_path):
    policy = create_policy("dqn", simulator)
    export(policy, tmp_path)
    program = (
        "import runpy, sys; sys.modules.update(torch=None, recsimu=None);"
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", program, ROOT / "examples" / "serve_onnx.py", tmp_path, "i17:click", "i4:skip"]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert [stdout.split()] == policy.recommend([[("i17", "click"), ("i4", "skip")]], k=10)


def test_an_export_replaces_an_earlier_one_atomically(simulator, tmp_path, monkeypatch):
    policy = create_policy("popular", simulator)
    out = tmp_path / "served"
    export(policy, out, k=2)
    export(policy, out, k=3)

    def raise_disk_full(*_, **__):
        raise OSError("no space left")

    monkeypatch.setattr(torch.onnx, "export", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        export(policy, out, k=4)
    assert len(Server(out).recommend([])) == 3
    assert list(tmp_path.iterdir()) == [out]


def test_other_files_are_not_overwritten(simulator, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        export(create_policy("popular", simulator), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(("kind", "k", "message"), [("logger", 10, "at random"), ("dqn", 0, "at least 1")])
def test_an_invalid_export_is_rejected(kind, k, message, simulator, tmp_path):
    with pytest.raises(InputError, match=message):
        export(create_policy(kind, simulator), tmp_path / "served", k=k)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["popular", "greedy", "dqn", "ddpg"])
def test_the_exported_graph_retrieves_allowed_items_outside_the_index(kind, tmp_path):
    simulator = get_simulator("repeats")
    policy = create_policy(kind, simulator)
    policy = policy.from_weights(policy.fitted, policy.get_weights(), {"max_indexed_items": 40})
    ids = simulator.item_ids
    unindexed_ids = sorted(set(ids) - set(simulator.fitted.vocabulary.decode_items(policy.index.items.numpy())))
    export(policy, tmp_path, k=3)
    server = Server(tmp_path)
    assert sorted(server.recommend([], allowed=unindexed_ids[:3])) == unindexed_ids[:3]
    for allowed in (None, unindexed_ids, ids[::2]):
        for history in build_histories(simulator)[:2]:
            assert server.recommend(history, allowed=allowed) == policy.recommend([history], k=3, allowed=allowed)[0]


def test_a_large_graph_keeps_its_tensors_in_one_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("recsimu.policies.export.MAX_EMBEDDED_BYTES", 0)
    policy = create_policy("greedy", get_simulator("repeats"))
    for k in (2, 3):
        export(policy, tmp_path, k=k)
    assert {path.name for path in tmp_path.iterdir()} == {
        "policy.onnx",
        "policy.onnx.data",
        "items.json",
        "export.json",
    }
    expected_size = policy.observer.item_embeddings.nbytes + policy.observer.short_term_embeddings.nbytes
    assert (tmp_path / "policy.onnx.data").stat().st_size == expected_size
    assert policy.observer.item_embeddings.numpy().tobytes() not in (tmp_path / "policy.onnx").read_bytes()
    assert Server(tmp_path).recommend([]) == policy.recommend([[]], k=3)[0]
