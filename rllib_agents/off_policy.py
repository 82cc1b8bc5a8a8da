"""The config and the training loop that DQN and DDPG share."""

import tempfile
from typing import Any, ClassVar, Self

import numpy as np
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS

from recsimu.policies.agents import Agent
from recsimu.runtime import ensure_ray, ray_internals
from rllib_agents.learner import AgentLearner, AgentModule
from rllib_agents.pretraining import extract_policy
from rllib_agents.registration import TRAINING_ENV_CONFIG
from rllib_agents.runner import ArrayRunner
from rllib_agents.worker import RoundReport, RoundRequest, Worker, average_weight_changes, run_remote_round

HEALTH_PROBE_TIMEOUT_SECONDS = 0.05


class OffPolicyConfig(AlgorithmConfig):
    """In addition to RLlib's settings, `training()` accepts:

    n_step           the number of observed rewards in each TD target
    tau              the Polyak coefficient of the target network, applied after each gradient step
    epsilon          the probability that a step ranks the candidates randomly
    action_noise     the standard deviation of the noise on an action in embedding space
    replay_ratio     the number of transitions trained on per transition sampled
    replay_capacity  the number of rows in each worker's replay buffer

    The driver and each remote env runner are workers that sample and learn. `num_learners` is therefore another way
    to ask for remote workers: the larger count applies. `num_gpus_per_learner` moves the driver's worker to a GPU, and
    `num_gpus_per_env_runner` the remote ones.

    `rl_module(model_config=...)` is the policy's config, such as `{"hidden_dims": [64, 32]}`.
    """

    agent_class: ClassVar[type[Agent]]
    module_class: ClassVar[type[AgentModule]]
    learner_type: ClassVar[type[AgentLearner]]
    EXTRA_TRAINING_KEYS = ("n_step", "tau", "epsilon", "action_noise", "replay_ratio", "replay_capacity")

    def __init__(self, algo_class: type[Algorithm]) -> None:
        super().__init__(algo_class=algo_class)
        self.n_step = 3
        self.tau = 0.05
        self.epsilon = 0.1
        self.action_noise = 0.0
        self.replay_ratio = 4.0
        self.replay_capacity = 65_536
        self.training(gamma=0.9, lr=0.002, train_batch_size_per_learner=512)
        self.environment(env_config=dict(TRAINING_ENV_CONFIG), normalize_actions=False, disable_env_checking=True)
        self.env_runners(
            env_runner_cls=ArrayRunner,
            num_env_runners=0,
            merge_env_runner_states=False,
            create_env_on_local_worker=True,
            validate_env_runners_after_construction=False,
            num_envs_per_env_runner=256,
            rollout_fragment_length=17,
            # The second request keeps an env runner busy until the driver has merged its report.
            max_requests_in_flight_per_env_runner=2,
            gym_env_vectorize_mode="vector_entry_point",
            add_default_connectors_to_env_to_module_pipeline=False,
            add_default_connectors_to_module_to_env_pipeline=False,
        )
        self.learners(add_default_connectors_to_learner_pipeline=False)
        self.fault_tolerance(
            restart_failed_env_runners=True,
            delay_between_env_runner_restarts_s=1.0,
            env_runner_health_probe_timeout_s=HEALTH_PROBE_TIMEOUT_SECONDS,
        )
        # `ArrayRunner` has no connector state.
        ray_internals.disable_env_runner_state_sync(self)

    def training(self, **settings: Any) -> Self:
        for name in self.EXTRA_TRAINING_KEYS:
            if name in settings:
                setattr(self, name, settings.pop(name))
        return super().training(**settings)

    def validate(self) -> None:
        if self.num_learners:
            self.env_runners(
                num_env_runners=max(self.num_env_runners, self.num_learners),
                num_gpus_per_env_runner=self.num_gpus_per_env_runner or self.num_gpus_per_learner,
            )
            self.learners(num_learners=0, num_gpus_per_learner=0)
        super().validate()

    def build_algo(self, *args: Any, **kwargs: Any) -> Any:
        ensure_ray()
        return super().build_algo(*args, **kwargs)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=self.module_class)

    def get_default_learner_class(self) -> type[AgentLearner]:
        return self.learner_type


class OffPolicy(Algorithm):
    """An RLlib algorithm whose env runners also learn. The driver is one more worker, and holds the shared weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.temporary_logdir = tempfile.TemporaryDirectory(prefix="recsimu-")
        with ray_internals.redirect_algorithm_logdir(self.temporary_logdir.name):
            super().__init__(*args, **kwargs)

    def setup(self, config: OffPolicyConfig) -> None:
        with ray_internals.use_local_env_runner_spaces():
            super().setup(config)
        (response,) = self.learner_group.foreach_learner(lambda learner: learner)
        self.worker = Worker(self.env_runner, response.get())
        self.round_index = 0
        self.merged_round_counts = np.zeros(self.config.num_env_runners + 1, np.int32)
        self.started_runner_ids: set[int] = set()

    def training_step(self) -> None:
        """Run one round in the driver, and merge it with the remote rounds that have ended in the meantime."""
        runner_ids = self._find_available_runners()
        request = RoundRequest(
            weights=self.worker.learner.get_weight_vector(),
            round_index=self.round_index,
            worker_count=len(runner_ids) + 1,
            merged_round_counts=self.merged_round_counts.copy(),
        )
        if runner_ids:
            self._request_rounds(request, runner_ids)
        reports = [self.worker.run_round(request)]
        reports += [report for _, report in self.env_runner_group.fetch_ready_async_reqs(tags="round")]
        self._merge_reports(request, reports)

    def _find_available_runners(self) -> list[int]:
        """Return the ids of the healthy remote env runners that have started.

        The others are pending actors, for which an autoscaling cluster adds nodes. They join when they answer a ping.
        """
        group = self.env_runner_group
        self.started_runner_ids.update(runner_id for runner_id, _ in group.fetch_ready_async_reqs(tags="ping"))
        healthy_ids = set(group.healthy_env_runner_ids())
        if pending_ids := healthy_ids - self.started_runner_ids:
            group.foreach_env_runner_async(ArrayRunner.ping, tag="ping", remote_worker_ids=sorted(pending_ids))
        return sorted(healthy_ids & self.started_runner_ids)

    def _request_rounds(self, request: RoundRequest, runner_ids: list[int]) -> None:
        """Fill the queue of each env runner. RLlib skips those that have the maximum number of requests."""
        kwargs = {"request": ray.put(request)}
        for _ in range(self.config.max_requests_in_flight_per_env_runner):
            self.env_runner_group.foreach_env_runner_async(
                run_remote_round, tag="round", kwargs=kwargs, remote_worker_ids=runner_ids
            )

    def _merge_reports(self, request: RoundRequest, reports: list[RoundReport]) -> None:
        if len(reports) > 1:
            self.worker.learner.set_weight_vector(request.weights + average_weight_changes(reports, self.round_index))
        self.worker.update_runner_weights()
        self.round_index += 1
        for report in reports:
            self.merged_round_counts[report.worker_index] = report.round_count
        self.metrics.aggregate([report.runner_metrics for report in reports], key=ENV_RUNNER_RESULTS)
        learner_metrics = [metrics for report in reports for metrics in report.learner_metrics]
        self.metrics.aggregate(learner_metrics, key=LEARNER_RESULTS)

    def cleanup(self) -> None:
        ray_internals.kill_remote_env_runners(self)
        super().cleanup()
        self.temporary_logdir.cleanup()

    def as_policy(self) -> Agent:
        """Return a copy of the current agent as a policy that recommends, saves and loads without Ray."""
        return extract_policy(self, self.config.agent_class, self.env_runner.fitted)
