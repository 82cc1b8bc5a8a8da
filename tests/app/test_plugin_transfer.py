"""A plugin from the working directory reaches a node that lacks its file."""

import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
SENDER_PROGRAM = """
import sys

import ray.cloudpickle

import recsimu
from recsimu.app.cli.plugins import load_plugins
from recsimu.policies.registry import get_policy_class
from recsimu.worlds.catalog import WORLDS

load_plugins(["attention_model", "ppo_agent", "streak_feature"], for_ray_workers=True)
log = WORLDS["shop"](items=30).log(30, steps=30)
simulator = recsimu.fit(log, model="attention", features=["skip_streak"], members=1, passes=0.2)
ray.cloudpickle.dump(get_policy_class("ppo")(simulator.fitted), sys.stdout.buffer)
"""
RECEIVER_PROGRAM = """
import pickle
import sys

policy = pickle.load(sys.stdin.buffer)
print(policy.kind, policy.fitted.settings.model, len(policy.recommend([[]], k=2)[0]))
"""


def run_program(program, directory, stdin=b""):
    process = subprocess.run([sys.executable, "-c", program], cwd=directory, input=stdin, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


def test_plugins_are_unpickled_without_their_files(tmp_path):
    sender_directory = shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "sender")
    payload = run_program(SENDER_PROGRAM, sender_directory)
    assert run_program(RECEIVER_PROGRAM, tmp_path, payload).split() == [b"ppo", b"attention", b"2"]
