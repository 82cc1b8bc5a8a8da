"""examples/serve_ray.py, in a network namespace of its own."""

import json

import numpy as np
import pytest
from scripts import ROOT
from simulators import create_policy, get_simulator
from traced_programs import requires_tracing, run_program

import recsimu

CLIENT_PROGRAM = """
import json, os, pathlib, urllib.error, urllib.request
from scripts import load_example

directory = pathlib.Path(os.environ["DIRECTORY"])
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

def post_json(path, **body):
    try:
        return json.load(opener.open(url + path, json.dumps(body).encode()))
    except urllib.error.HTTPError as error:
        return {"status": error.code} | json.load(error)

histories = {f"u{index}": [] for index in range(4)}
with load_example("serve_ray").run_server(directory / "policy", directory / "served.csv", 0.3) as url:
    for user_id, history in 5 * list(histories.items()):
        first, second = post_json("/recommend", user_id=user_id, history=history, k=2)["items"]
        post_json("/feedback", user_id=user_id, item_id=second, feedback="click")
        history += [[first, "skip"], [second, "click"]]
    error = post_json("/feedback", user_id="u0", item_id="i1", feedback="adored")
(directory / "result.json").write_text(json.dumps([histories, error]))
"""


@requires_tracing
def test_the_server_uses_only_loopback_and_its_log_needs_no_flags(tmp_path):
    simulator = get_simulator("repeats")
    rules = recsimu.Rules(allowed=simulator.item_ids[:30], repeat_after="never")
    create_policy("greedy", simulator).with_rules(rules).save(tmp_path / "policy")
    result = run_program(CLIENT_PROGRAM, is_traced=True, DIRECTORY=str(tmp_path), PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    assert " 0 went beyond loopback; 0 processes left; exit status 0" in result.stdout, result.stderr

    histories, error = json.loads((tmp_path / "result.json").read_text())
    assert error["status"] == 400 and "Unknown feedback 'adored'" in error["error"]
    log = recsimu.read_log(tmp_path / "served.csv")
    events = [event for user_id in log.user_ids.to_pylist() for event in histories[user_id]]
    assert log.item_ids.take(log.item).to_pylist() == [item_id for item_id, _ in events]
    assert log.feedback.tolist() == [0, 1] * 20
    uniform_probabilities = 0.3 / (30 - log.get_event_positions())
    is_best = log.propensity > 0.5
    assert log.propensity == pytest.approx(uniform_probabilities + 0.7 * is_best)
    # The server is not seeded. No draw in 40 has a probability below 1e-6.
    assert np.all(log.is_random | is_best) and log.is_random.any()
