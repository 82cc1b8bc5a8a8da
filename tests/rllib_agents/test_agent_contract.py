"""The contract of a registered agent, checked for the built-in agents and for the plugin examples/ppo_agent.py."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pyarrow.csv
import pytest
from agent_training import train_policy
from scripts import ROOT, load_example
from simulators import build_histories, get_simulator

import recsimu
from recsimu.app.cli import run_command
from recsimu.policies.agents import DQNAgent
from recsimu.policies.baselines import Popular
from recsimu.policies.export import export
from recsimu.policies.registry import AGENTS, get_agent_names, get_policy_names, register_agent
from recsimu.runtime import parallel_map
from recsimu.worlds.table import table_of
from rllib_agents.pretraining import SamplingProgress

AGENT_NAMES = list(dict.fromkeys([*get_agent_names(), "ppo"]))
RUN_CONFIG = """
[simulator]
members = 2
passes = 0.5
[job]
trials = 1
agent_steps = 4000
episodes = 20
horizon = 5
"""

pytestmark = pytest.mark.filterwarnings("ignore:np.append converted:FutureWarning")


@pytest.fixture(scope="module", autouse=True)
def ppo_plugin():
    with patch.dict(AGENTS._entries):
        yield load_example("ppo_agent")


@pytest.fixture(scope="module", params=AGENT_NAMES)
def training(request, ray_running, simulator, tmp_path_factory):
    return train_policy(request.param, simulator, 12, tmp_path_factory.mktemp("logdir"))


@pytest.fixture(scope="module")
def policy(training):
    _, trained_policy, _ = training
    return trained_policy


@pytest.fixture(scope="module")
def histories(simulator):
    """Histories of various lengths, without unknown items."""
    return build_histories(simulator)[:6]


def test_training_improves_the_reward(training, simulator):
    initial_policy, trained_policy, _ = training
    policies = {"trained": trained_policy, "initial": initial_policy, "popular": Popular(simulator.fitted)}
    trained_reward, *other_rewards = recsimu.evaluate(simulator, policies, episodes=200)["reward_per_step"].to_pylist()
    assert trained_reward > 1.1 * max(other_rewards)


def test_progress_counts_the_sampled_steps(training):
    *_, result = training
    assert SamplingProgress.from_result(result).step_count == result["env_runners"]["num_env_steps_sampled"]


def test_saved_policy_has_no_pickle_and_gives_the_same_recommendations(policy, histories, tmp_path):
    policy.save(tmp_path / "policy")
    assert {file.suffix for file in (tmp_path / "policy").iterdir()} == {".json", ".safetensors"}
    loaded = recsimu.load_policy(tmp_path / "policy")
    assert type(loaded) is type(policy)
    assert loaded.recommend(histories, k=5) == policy.recommend(histories, k=5)


def test_recommendations_obey_exclude_and_allowed(policy, simulator, histories):
    slates = policy.recommend(histories, k=5)
    for slate, excluded in zip(policy.recommend(histories, k=5, exclude=slates), slates, strict=True):
        assert len(set(slate) - set(excluded)) == 5
    allowed = list(simulator.item_ids[-3:])
    assert [sorted(slate) for slate in policy.recommend(histories, k=5, allowed=allowed)] == [sorted(allowed)] * 6


def test_exported_graph_gives_the_same_recommendations(policy, histories, tmp_path):
    export(policy, tmp_path / "served", k=3)
    server = load_example("serve_onnx").Server(tmp_path / "served")
    assert [server.recommend(history) for history in histories] == policy.recommend(histories, k=3)


@pytest.mark.parametrize("agent", AGENT_NAMES)
def test_policy_repeats_no_item_if_the_log_has_no_repeats(agent):
    policy = AGENTS[agent].policy_class(get_simulator("no repeats").fitted)
    positive_feedback = policy.fitted.vocabulary.classes.names[-1]
    history = []
    for _ in range(30):
        [[item]] = policy.recommend([history])
        history.append((item, positive_feedback))
    assert len(set(history)) == 30


@pytest.mark.parametrize("log_shape", ["slates", "leaving"])
@pytest.mark.parametrize("agent", AGENT_NAMES)
def test_training_supports_slates_and_sessions(ray_running, agent, log_shape, tmp_path):
    initial_policy, trained_policy, _ = train_policy(agent, get_simulator(log_shape), 1, tmp_path)
    initial_weights = initial_policy.get_weights()
    for name, weights in trained_policy.get_weights().items():
        assert np.isfinite(weights).all()
        if name.endswith("weight"):
            assert not np.array_equal(weights, initial_weights[name])


@pytest.fixture(scope="module")
def run_directory(ray_running, log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    pyarrow.csv.write_csv(table_of(log), directory / "events.csv")
    (directory / "config.toml").write_text(RUN_CONFIG)
    arguments = ["run", directory / "events.csv", "--out", directory / "run", "--config", directory / "config.toml"]
    assert run_command(list(map(str, arguments))) == 0
    return directory / "run"


@pytest.mark.parametrize("agent", AGENT_NAMES)
def test_run_trains_evaluates_and_reports_the_agent(run_directory, agent):
    summary = json.loads((run_directory / "summary.json").read_text())
    assert set(summary["policies"]) == set(get_policy_names())
    assert 4000 <= summary["agent_steps"][agent] < 8000
    assert AGENTS[agent].description in (run_directory / "report.html").read_text()
    # The curve is in the log's reward units, but includes exploration and the uncertainty penalty.
    [(_, training_reward)] = json.loads((run_directory / "state.json").read_text())["agents"][agent]["curve"]
    assert training_reward == pytest.approx(summary["policies"][agent]["reward_per_step"], rel=0.6)


def test_serving_a_plugin_agent_imports_no_ray(run_directory):
    program = f"""
import sys
import ppo_agent, recsimu
print(recsimu.load_policy({str(run_directory / "policies/ppo")!r}).recommend([[]], k=3), "ray" in sys.modules)
"""
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": python_path}, capture_output=True, text=True
    )
    expected_slates = recsimu.load_policy(run_directory / "policies/ppo").recommend([[]], k=3)
    assert result.stdout == f"{expected_slates} False\n", result.stderr


def test_loading_an_unregistered_agent_names_the_plugin_flag(run_directory):
    with patch.dict(AGENTS._entries), pytest.raises(recsimu.InputError, match=r"'ppo'.*--plugin"):
        del AGENTS._entries["ppo"]
        recsimu.load_policy(run_directory / "policies/ppo")


@pytest.mark.parametrize("agent", AGENT_NAMES)
def test_pretrain_resumes_from_the_checkpoint(run_directory, agent, tmp_path):
    run_copy = run_directory.copy(tmp_path / "run")
    saved_weights = recsimu.load_policy(run_copy / "policies" / agent).get_weights()
    saved_steps = json.loads((run_copy / "state.json").read_text())["agents"][agent]["steps"]

    # Without the policy, the stage restores the checkpoint and saves its weights with no further training.
    (run_copy / "policies" / agent).rename(tmp_path / "saved_policy")
    assert run_command(["pretrain", str(run_copy), "--agent", agent]) == 0
    np.testing.assert_equal(recsimu.load_policy(run_copy / "policies" / agent).get_weights(), saved_weights)

    assert run_command(["pretrain", str(run_copy), "--agent", agent, "--agent-steps", str(saved_steps + 1)]) == 0
    progress = json.loads((run_copy / "state.json").read_text())["agents"][agent]
    assert progress["steps"] == pytest.approx(2 * saved_steps, rel=0.05)
    assert sum(progress["nodes"].values()) == progress["steps"]


def test_workers_receive_the_registered_agents(ray_running):
    [(description, _)] = parallel_map(lambda _, name: recsimu.policies.registry.AGENTS[name].description, ["ppo"], None)
    assert description == "plans ahead (PPO)"


def test_policy_names_list_agents_before_baselines():
    assert get_policy_names() == [*AGENT_NAMES, "greedy", "popular", "logger"]


@pytest.mark.parametrize(
    ("name", "message"), [("a/b", "must match"), ("greedy", "reserved"), ("other", "DQNAgent.kind is 'dqn'")]
)
def test_register_agent_rejects_an_invalid_name(name, message):
    with pytest.raises(recsimu.InputError, match=message):
        register_agent(name, description="", policy_class=DQNAgent, config_factory="rllib_agents:DQNConfig")
