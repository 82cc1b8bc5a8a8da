"""Checkpoints of release 0.1.0 are pickles. Resuming from one never executes it."""

import os
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from scripts import ROOT

import recsimu
from recsimu.app.pipeline.agent_checkpoint import FORMAT_1_MODULE_FILE, load_checkpoint
from recsimu.app.pipeline.run_directory import open_run
from recsimu.policies.agents import DQNAgent


class CreateDirectoryOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def run_directory(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, [member for member in archive if member.name.startswith("runs/finished/")])
    with open_run(str(tmp_path / "runs/finished")) as run_directory:
        yield run_directory


def load_dqn_checkpoint(run_directory):
    return load_checkpoint(run_directory, "dqn", run_directory.get_checkpoint_path("dqn"), seed=0)


def replace_module_pickle(run_directory, marker_path):
    module_file = run_directory.get_checkpoint_path("dqn") / FORMAT_1_MODULE_FILE
    module_file.write_bytes(pickle.dumps(CreateDirectoryOnUnpickle(marker_path)))


def test_local_pickle_may_hold_only_arrays(run_directory, tmp_path):
    assert load_dqn_checkpoint(run_directory).module_state["network.head.3.bias"].shape == (1,)
    replace_module_pickle(run_directory, tmp_path / "marker")
    with pytest.raises(recsimu.InputError, match="is damaged"):
        load_dqn_checkpoint(run_directory)
    assert not (tmp_path / "marker").exists()


def test_run_in_a_bucket_resumes_from_its_policy_or_from_scratch(run_directory, tmp_path):
    replace_module_pickle(run_directory, tmp_path / "marker")
    run_directory.storage = replace(run_directory.storage, uri="s3://bucket/run")
    checkpoint = load_dqn_checkpoint(run_directory)
    policy = recsimu.load_policy(run_directory.get_policy_path("dqn"))
    restored = DQNAgent.from_module_state(policy.fitted, checkpoint.module_state)
    np.testing.assert_equal(restored.get_weights(), policy.get_weights())
    assert checkpoint.progress.steps == 4352

    run_directory.get_policy_path("dqn").rename(tmp_path / "removed_policy")
    assert load_dqn_checkpoint(run_directory).progress.steps == 0
    assert not (tmp_path / "marker").exists()
