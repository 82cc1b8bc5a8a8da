"""A plugin for prove.py: DQN pauses once every node has sampled, so that a failure is injected at a known step."""

import time
from collections import Counter
from pathlib import Path

from recsimu.policies.agents import DQNAgent
from recsimu.policies.registry import register_agent

NODE_COUNT = 3
PAUSE_FILE = Path("paused")
"""It holds the step count. Training continues when it is deleted."""
STARTUP_DELAY_SECONDS = 5
"""After each iteration until the pause. Otherwise the first workers could finish before the last one has started."""

steps_by_node = Counter()


def pause_training(*, result, **kwargs):
    from rllib_agents.pretraining import SamplingProgress

    if len(steps_by_node) == NODE_COUNT:
        return
    steps_by_node.update(SamplingProgress.from_result(result).steps_by_node)
    if len(steps_by_node) < NODE_COUNT:
        time.sleep(STARTUP_DELAY_SECONDS)
        return
    PAUSE_FILE.write_text(str(steps_by_node.total()))
    while PAUSE_FILE.exists():
        time.sleep(0.1)


def create_config():
    from rllib_agents import DQNConfig

    return DQNConfig().callbacks(on_train_result=pause_training)


register_agent("dqn", description="plans ahead (DQN)", policy_class=DQNAgent, config_factory=create_config)
