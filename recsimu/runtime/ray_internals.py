"""Every use of a private Ray name, and every patch of a Ray object. Review this module when upgrading Ray.

Each function states why the public API is not enough. Ray is imported inside the functions, so importing this module
is cheap. tests/runtime/test_private_names.py checks that no other module uses a private name.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

# Ray Core


@contextmanager
def disable_uv_runtime_env() -> Iterator[None]:
    """Stop `ray.init` from uploading the working directory, including any logs, when it runs under `uv run`."""
    from ray._private import ray_constants

    with patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
        yield


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make `ray.init` start a single node that listens on, and connects to, only the loopback interface."""
    from ray._private import node, ray_constants

    with (
        # Ray reads the environment variable for this setting only once, on import.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even without a dashboard, the API server queries the cloud providers' metadata addresses.
        patch.object(node.Node, "start_api_server"),
        # A single node needs no autoscaler.
        patch.object(node.Node, "start_monitor"),
    ):
        yield


def reset_auth_token_cache() -> None:
    """Make Ray read `RAY_AUTH_TOKEN` again. It caches the first token for the lifetime of the process."""
    from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def is_token_auth_enabled() -> bool:
    """Return whether Ray requires an authentication token. No public function reports it."""
    from ray._private.authentication import authentication_utils

    return bool(authentication_utils.is_token_auth_enabled())


def has_local_raylet() -> bool:
    """Return whether a Ray node runs on this machine. `ray.init` finds that out only after a long timeout."""
    from ray._private.services import find_node_ids

    return bool(find_node_ids())


@contextmanager
def redirect_worker_output(logger: logging.Logger) -> Iterator[None]:
    """Send the workers' stdout and stderr to `logger`. The public options only print or discard them."""
    from ray._private import worker

    def log_worker_output(data: dict[str, Any], ignore_prefix: bool) -> None:
        for line in data["lines"]:
            logger.info("(%s) %s", data.get("pid"), line)

    with patch.object(worker, "print_to_stdstream", log_worker_output):
        yield


# Serve


def bind_serve_replica_to_loopback() -> None:
    """Call this in a deployment's constructor. Its replica otherwise opens a gRPC port on every interface."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


# Tune


def get_tune_trials(tune_controller: Any) -> list[Any]:
    """Return all trials. `tune_controller` is the wrapper that a `TrialScheduler` receives, which restricts access."""
    return list(tune_controller._tune_controller.get_trials())


def has_started_actor(tune_controller: Any, trial: Any) -> bool:
    """Return whether the actor of `trial` has started. The `tune_controller` wrapper does not expose the actors."""
    controller = tune_controller._tune_controller
    actor = controller._trial_to_actor.get(trial)
    return bool(actor and controller._actor_manager.is_actor_started(actor))


# RLlib


@contextmanager
def redirect_algorithm_logdir(directory: str) -> Iterator[None]:
    """Make an `Algorithm` that is built outside Tune create its log directory in `directory`.

    By default, each one leaves an empty directory in ~/ray_results.
    """
    from ray.tune.trainable import trainable

    with patch.object(trainable, "DEFAULT_STORAGE_PATH", directory):
        yield


@contextmanager
def use_local_env_runner_spaces() -> Iterator[None]:
    """Make `Algorithm.setup` read the spaces from the local env runner, rather than wait for a remote one to start."""
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    with patch.object(EnvRunnerGroup, "get_spaces", lambda group: group.local_env_runner.get_spaces()):
        yield


def disable_env_runner_state_sync(config: Any) -> None:
    """Stop an algorithm from merging its env runners' connector states after each iteration, which blocks on them."""
    config._dont_auto_sync_env_runner_states = True


def get_env_runner_seed(env_runner: Any) -> int | None:
    """Return the seed that RLlib derived for `env_runner` from `config.seed`, its worker index and its role."""
    return env_runner._seed


def kill_remote_env_runners(algorithm: Any) -> None:
    """Kill the remote env runners. `Algorithm.stop` would wait indefinitely for one whose node has failed."""
    algorithm.env_runner_group._worker_manager.clear()
