"""The Python names, import paths and keywords that the docs of release 0.1.0 show still resolve."""

import dataclasses
import inspect
import pkgutil
import re
from operator import attrgetter
from typing import get_type_hints

import gymnasium
import pytest
from scripts import load_example
from simulators import get_log, get_simulator

import recsimu
import rllib_agents
import tune
from recsimu.policies.baselines import Greedy
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values

# In a call pattern, a bare name is a positional argument and `name=` is a keyword. All other parameters need defaults.
CALL_PATTERN = re.compile(r"(?P<name>[\w.:]+)\((?P<arguments>.*)\)")
LIBRARY_CALLS = [
    "recsimu:evaluate(simulator, policies, episodes=, horizon=, seed=)",
    "recsimu:fit(log, items=)",
    "recsimu:load_policy(directory)",
    "recsimu:load_simulator(directory)",
    "recsimu:read_items(source)",
    "recsimu:read_log(source)",
    "recsimu:LiveEnv(policy)",
    "recsimu:LiveEnv.meet(self)",
    "recsimu:LiveEnv.show(self, items)",
    "recsimu:Observer.observe(self, histories)",
    "recsimu:Simulator.with_items(self, source)",
    "recsimu.app.cli:main()",
    "recsimu.app.report:render(findings)",
    "recsimu.app.report:Findings(simulator=, table=, verdict=, rollouts=)",
    "recsimu.app.report:Findings(simulator, table, verdict, rollouts, train_rollouts=, trials=, seed_noise=, curves=)",
    "recsimu.app.report:Findings(simulator, table, verdict, rollouts, accuracy=, fidelity=, doubly_robust=, truths=)",
    "recsimu.evaluation.accuracy:accuracy(simulator=, log=, held_out_mask=)",
    "recsimu.evaluation.doubly_robust:doubly_robust(simulator=, log=, held_out_mask=, policies=)",
    "recsimu.evaluation.fidelity:fidelity(simulator=, log=, held_out_mask=, seed=)",
    "recsimu.policies.baselines:Greedy(fitted)",
    "recsimu.policies.baselines:Greedy.recommend(self, histories, k=, exclude=, allowed=)",
    "recsimu.policies.baselines:Greedy.save(self, directory)",
    "recsimu.policies.baselines:Greedy.with_items(self, source)",
    "recsimu.policies.export:export(policy, out, k=)",
    "recsimu.runtime:ray_session()",
    "recsimu.worlds.logger:Logger()",
    "recsimu.worlds.mechanisms:Mechanism.advance(self, state, items, shown, clicked, rng)",
    "recsimu.worlds.mechanisms:Mechanism.cost(self, state, items, shown)",
    "recsimu.worlds.mechanisms:Mechanism.hazard(self, items, shown, clicked)",
    "recsimu.worlds.mechanisms:Mechanism.scale(self, state)",
    "recsimu.worlds.mechanisms:Mechanism.shift(self, state, items, shown)",
    "recsimu.worlds.mechanisms:Mechanism.start(self, count, items)",
    "recsimu.worlds.outsiders:outside_policies(world, log)",
    "recsimu.worlds.paper_shape:paper_shaped(scale=)",
    "recsimu.worlds.table:table_of(log)",
    "recsimu.worlds.truth:true_values(world, policies, episodes=, horizon=, insiders=)",
    "recsimu.worlds.world:World.log(self, users=, steps=)",
    "rllib_agents:DDPGConfig()",
    "rllib_agents:DQNConfig()",
    "rllib_agents:register_env(simulator, name=)",
    "tune:search(log, trials=, settings=, budget=, folder=, on_trial=, refit=, items=)",
]
EXAMPLE_CALLS = [
    "go_live:LiveSite(policy=)",
    "go_live:Site.arrive(self, rng=, steps=)",
    "go_live:Site.show(self, item=)",
    "go_live:logged(users=)",
    "go_live:main(users=, iterations=, live_steps=)",
    "go_live:pretrain(simulator=, iterations=, checkpoint=)",
    "go_live:train_live(config=, steps=, checkpoint=)",
    "own_ray_program:main(log=, out=, trials=, iterations=, settings=)",
    "own_ray_program:score.remote(simulator, policy)",
    "rllib_ppo:main(simulator=, iterations=, batch=)",
    "sb3_ppo:AsPolicy(model=, simulator=)",
    "sb3_ppo:main(run=, steps=)",
    "serve_onnx:Server(folder=)",
    "serve_onnx:Server.look_up(self, items=)",
    "serve_onnx:Server.recommend(self, history=, exclude=, allowed=)",
    "your_recommender:BuyItAgain(picks=)",
    "your_recommender:main(run=)",
    "your_recommender:ours.recommend(histories=, k=)",
]
NAMES = [
    "recsimu:InputError",
    "recsimu.evaluation.accuracy:Accuracy",
    "recsimu.evaluation.doubly_robust:CrossCheck",
    "recsimu.evaluation.fidelity:Fidelity",
    "recsimu.settings:SEARCH_SPACE",
    "recsimu.settings:WINDOWS",
    "recsimu.worlds.figures",
    "recsimu.worlds.items",
    "recsimu.worlds.tastes",
]
SETTINGS = {
    "alpha": 2.0,
    "beta": 3.0,
    "lambda": 0.5,
    "n": 5,
    "members": 2,
    "passes": 1.5,
    "game_share": 0.5,
    "batch_size": 64,
    "learning_rate": 0.02,
    "rounds": 4,
    "fake_classes": "one",
    "unsupervised": False,
    "paper": False,
    "seed": 7,
    "device": "cpu",
}
READ_LOG_KEYWORDS = """
anonymous columns dates encoding feedback funnel item negative order position positive_from propensity reward
sample_users session session_gap slate time user where
"""
EVALUATE_COLUMNS = """
policy reward_per_step low high reward_per_session session_low session_high gain gain_low gain_high behind_best
behind_low behind_high session_length stray coverage repeats unknown
"""


def assert_accepts_arguments(function, arguments_text):
    arguments = arguments_text.split(", ") if arguments_text else []
    keywords = [argument.removesuffix("=") for argument in arguments if argument.endswith("=")]
    positional_arguments = [argument for argument in arguments if not argument.endswith("=")]
    signature = inspect.signature(function)
    signature.bind(*positional_arguments, **dict.fromkeys(keywords))
    # `bind` alone would accept any keyword for a function with **kwargs.
    assert set(keywords) <= signature.parameters.keys()


@pytest.mark.parametrize("name", NAMES)
def test_name_resolves(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("call", LIBRARY_CALLS)
def test_library_function_accepts_the_documented_arguments(call):
    match = CALL_PATTERN.fullmatch(call)
    assert_accepts_arguments(pkgutil.resolve_name(match["name"]), match["arguments"])


@pytest.mark.parametrize("call", EXAMPLE_CALLS)
def test_example_function_accepts_the_released_arguments(call):
    match = CALL_PATTERN.fullmatch(call)
    module_name, attribute_path = match["name"].split(":")
    assert_accepts_arguments(attrgetter(attribute_path)(load_example(module_name)), match["arguments"])


def test_settings_accept_the_documented_fields():
    assert recsimu.Settings(**SETTINGS).model_dump(by_alias=True).items() >= SETTINGS.items()


def test_read_log_accepts_the_documented_keywords():
    table = table_of(get_log("repeats"))
    keywords = dict.fromkeys(READ_LOG_KEYWORDS.split()) | {"reward": {"click": 1.5}, "anonymous": [], "where": []}
    log = recsimu.read_log(table, **keywords)
    assert set(log.item_ids.to_pylist()) == set(table["item_id"].to_pylist())
    assert "1.5" in "\n".join(log.reading.describe())


def test_search_result_has_the_documented_attributes():
    result_class = get_type_hints(tune.search)["return"]
    attributes = {field.name for field in dataclasses.fields(result_class)} | set(dir(result_class))
    assert attributes >= {"settings", "simulator", "trials", "noise", "events"}


@pytest.mark.parametrize("config_class", [rllib_agents.DQNConfig, rllib_agents.DDPGConfig])
def test_algorithm_converts_to_a_policy(config_class):
    assert_accepts_arguments(config_class().algo_class.as_policy, "self")


def test_env_accepts_the_documented_keywords():
    simulator = get_simulator("repeats")
    envs = gymnasium.make_vec(
        "recsimu/User-v0",
        num_envs=2,
        simulator=simulator,
        users="test",
        horizon=1,
        action="item",
        expected_reward=True,
        caution=1.0,
        copy=False,
        device="cpu",
    )
    envs.reset(seed=0)
    _, _, _, truncated, info = envs.step([3, 5])
    assert truncated.all()
    assert info["item"].tolist() == [3, 5]
    assert len(info["feedback"]) == 2

    histories = simulator.fitted.vocabulary.encode([[(simulator.item_ids[0], "click")]])
    (observation,) = simulator.observer.observe(histories).state.T.numpy()
    assert observation in envs.single_observation_space


def test_evaluate_returns_the_released_columns():
    simulator = get_simulator("repeats")
    table = recsimu.evaluate(simulator, {"greedy": Greedy(simulator.fitted)}, episodes=10, horizon=2, seed=0)
    assert set(table.column_names) >= set(EVALUATE_COLUMNS.split())


@pytest.mark.parametrize("name", ["shop", "wear", "mood", "drift", "leaving", "slates"])
def test_world_returns_the_documented_ground_truth(name):
    insiders = ("production", "oracle", "myopic")
    values = true_values(WORLDS[name](seed=0, items=20), {}, episodes=2, horizon=1, insiders=insiders)
    assert tuple(values) == insiders
    expected_fields = {"reward_per_step", "standard_error", "reward_per_session", "session_length"}
    assert vars(values["oracle"]).keys() >= expected_fields
