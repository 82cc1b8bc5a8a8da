"""The report of a run."""

import re
from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from private_worlds import get_private_log, get_private_simulator

import recsimu
from recsimu.app.report import Findings, render
from recsimu.app.report.plots import use_plot_style
from recsimu.app.report.policy_sections import build_sessions_section
from recsimu.app.report.search_section import build_search_section, estimate_effects, read_hyperparameters
from recsimu.data import splits
from recsimu.evaluation.accuracy import Accuracy, accuracy
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.doubly_robust import doubly_robust
from recsimu.evaluation.fidelity import fidelity
from recsimu.evaluation.replay import replay_policies
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.sensitivity import describe_sensitivity
from recsimu.evaluation.verdict import build_verdict
from recsimu.models.registry import resolve_model_config
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy, Popular
from recsimu.policies.registry import AGENTS
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.table import table_of
from recsimu.worlds.truth import true_values

EPISODES = 40
HORIZON = 15
SPECIAL_CHARACTER_NAMES = ("<script>x</script>", "$x^$ or $y$", "=1+1", '_推荐"&')
SECTION_IDS = [
    "policies",
    "basis",
    "selection-bias",
    "learning",
    "search",
    "calibration",
    "fidelity",
    "generalization",
    "diagnostics",
    "off-policy",
    "sessions",
    "log",
]


class ParsedReport(HTMLParser):
    """Collects a report's tags and links, its text by section id, and the text of its plots."""

    def __init__(self, findings):
        super().__init__()
        self.tags = set()
        self.links = []
        self.section_ids = []
        self.header_class = None
        self.text = defaultdict(str)
        self.plot_text = ""
        self._current_section = None
        self._current_tag = None
        self.html = render(findings)
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]
        self._current_tag = tag
        if tag == "header":
            self._current_section = "header"
            self.header_class = dict(attrs)["class"]
        elif tag == "section":
            self._current_section = dict(attrs)["id"]
            self.section_ids.append(self._current_section)

    def handle_data(self, data):
        if self._current_section is not None:
            self.text[self._current_section] += f" {data.strip()}"
        if self._current_tag == "text":
            self.plot_text += f" {data.strip()}"


def build_format_1_trials(trial_count):
    """Return trials whose loss depends only on λ, except that early stopping at a low α adds a constant."""
    rng = np.random.default_rng(0)
    rows = []
    for trial in range(trial_count):
        point = {
            "alpha": 10 ** rng.uniform(-1, 2),
            "beta": 10 ** rng.uniform(-1, 2),
            "lambda": rng.random(),
            "n": int(rng.choice([5, 10, 20, 40])),
        }
        if trial <= 2:
            point = {"alpha": 10.0, "beta": 10.0, "lambda": 0.3, "n": 20}
        loss = 0.6 + 0.02 * point["lambda"] + rng.normal(0, 0.0005)
        if point["alpha"] < 2:
            result = {"objective": loss + 0.01, "status": "stopped", "rounds": 5}
        else:
            result = {"objective": loss, "status": "complete", "rounds": 10}
        rows.append({"trial": trial, "repeat": trial in (1, 2), **point, **result})
    return pa.Table.from_pylist(rows)


def build_custom_trials(trial_count=30):
    """Return trials over the learning rate and two model options. The default trial has no value for the options."""
    rng = np.random.default_rng(0)
    activation_losses = {"gelu": 0.01, "relu": 0.0, "tanh": 0.03}
    fixed_columns = {"alpha": 10.0, "repeat": False, "status": "complete", "rounds": 10}
    rows = [{"trial": 0, "learning_rate": 0.01, "objective": 0.6, **fixed_columns}]
    for trial, log_rate in enumerate(np.linspace(-4, -2, trial_count), start=1):
        activation = str(rng.choice(list(activation_losses)))
        point = {"learning_rate": 10**log_rate, "model_options.activation": activation}
        point["model_options.dropout"] = rng.random()
        loss = 0.6 - 0.01 * log_rate + activation_losses[activation] + rng.normal(0, 0.0002)
        rows.append({"trial": trial, "objective": loss, **point, **fixed_columns})

    scales = {"learning_rate": "log", "model_options.activation": "categorical", "model_options.dropout": "linear"}
    fields = [
        field.with_metadata({"role": "hyperparameter", "scale": scales[field.name]}) if field.name in scales else field
        for field in pa.Table.from_pylist(rows[1:]).schema
    ]
    return pa.Table.from_pylist(rows, schema=pa.schema(fields))


def estimate_table_effects(trials):
    return estimate_effects(read_hyperparameters(trials), trials.to_pylist())


def build_findings(log, world=None, policy_names=("dqn", "popular", "logger")):
    """The first policy takes the role of an agent."""
    simulator = recsimu.fit(splits.select_training_events(log), members=2, passes=1)
    held_out_mask = splits.get_held_out_mask(log, splits.compute_training_lengths(log))
    policy_classes = (Greedy, Popular, BehaviorCloningPolicy, Popular)
    policies = {name: policy_classes[index](simulator.fitted) for index, name in enumerate(policy_names)}
    rollouts = {name: run_rollout(simulator, policy, EPISODES, HORIZON) for name, policy in policies.items()}
    agent = policy_names[0]
    return Findings(
        simulator=simulator,
        table=Comparison(simulator, rollouts).build_table(),
        verdict=build_verdict(Comparison(simulator, rollouts)),
        rollouts=rollouts,
        train_rollouts={agent: run_rollout(simulator, policies[agent], EPISODES, HORIZON, users="train")},
        trials=build_format_1_trials(18),
        seed_noise=0.0005,
        curves={agent: [(1000 * step, 0.02 * step) for step in range(1, 21)]},
        accuracy=accuracy(simulator, log, held_out_mask),
        fidelity=fidelity(simulator, log, held_out_mask),
        doubly_robust=doubly_robust(simulator, log, held_out_mask, policies),
        replay=replay_policies(simulator, log, policies),
        truths=true_values(world, policies, episodes=20, horizon=HORIZON) if world else None,
    )


def add_step_reward(rollout, reward):
    return replace(
        rollout, returns=rollout.returns + reward * rollout.horizon, matched_rewards=rollout.matched_rewards + reward
    )


def drop_optional_fields(findings):
    return Findings(findings.simulator, findings.table, findings.verdict, findings.rollouts)


@pytest.fixture(scope="module")
def findings(world):
    return build_findings(recsimu.read_log(table_of(world.log(120, steps=40))), world)


@pytest.fixture(scope="module")
def report(findings):
    return ParsedReport(findings)


def test_report_has_the_verdict_and_every_section(findings, report):
    for line in [findings.verdict.sentence, *findings.verdict.warnings]:
        assert line in report.text["header"]
    for line in [findings.verdict.basis, *findings.verdict.notes]:
        assert line in report.text["header"] + report.text["basis"]
    assert report.section_ids == SECTION_IDS
    assert f"{findings.verdict.logged_per_step:.3f}" in report.text["policies"]
    assert f"{findings.truths['oracle'].reward_per_step:.3f}" in report.text["policies"]
    assert "The response model is “gan”, as an ensemble of 2 members." in report.text["log"]
    for line in findings.simulator.fitted.reading.describe():
        assert line in report.text["log"]
    assert not re.search(r"\b(nan|None|inf)\b", " ".join(report.text.values()))


def test_sample_sessions_omit_the_empty_positions(findings):
    rollout = findings.rollouts["popular"]
    is_empty = np.zeros(rollout.items.shape, bool)
    is_empty[1] = True
    rollouts = {"popular": replace(rollout, items=rollout.items * ~is_empty, is_empty=is_empty)}
    section = build_sessions_section(replace(findings, rollouts=rollouts))
    assert [len(step) for step in section.sessions["popular"][0].steps[:3]] == [1, 0, 1]


@pytest.mark.parametrize("world_name", ["private", "private_explored"])
def test_report_states_its_basis_first_and_has_the_evidence_for_it(world_name):
    simulator = get_private_simulator(world_name)
    policies = {"popular": Popular(simulator.fitted)}
    rollouts = {"popular": run_rollout(simulator, policies["popular"], EPISODES, HORIZON)}
    replay = replay_policies(simulator, get_private_log(world_name), policies)
    verdict = build_verdict(Comparison(simulator, rollouts), replay=replay)
    text = ParsedReport(
        Findings(simulator, Comparison(simulator, rollouts).build_table(), verdict, rollouts, replay=replay)
    ).text

    assert text["header"].index(verdict.basis.partition(". ")[0]) < text["header"].index(verdict.sentence)
    evidence = simulator.fitted.selection.evidence
    if world_name == "private":
        assert "rests on an assumption" in verdict.basis
        assert f"Assumed strength {evidence.strength:.2f}" in " ".join(text["selection-bias"].split())
        assert describe_sensitivity(verdict.sensitivity) in text["selection-bias"]
    else:
        assert f"rests on {evidence.sample_size:,} random impressions" in verdict.basis
        estimate = replay.estimates["popular"]
        assert f"{estimate.reward:.3f}" in text["selection-bias"]
        assert f"{estimate.simulated:.3f}" in text["selection-bias"]


def test_report_has_no_external_resource_and_no_user_id(report):
    assert report.links
    assert all(link.startswith("#") for link in report.links)
    assert "http" not in report.html.replace("http-equiv", "")
    assert not re.search(r"\bu\d+\b", " ".join(report.text.values()))


def test_summaries_follow_the_data(findings, report):
    assert "still rising" in report.text["learning"]
    assert ". λ had a significant effect." in report.text["search"]

    test_rollout = findings.rollouts["dqn"]
    modified_findings = replace(
        findings,
        curves={"dqn": [(0, float("nan")), *((step, 0.4) for step in range(1, 9))]},
        seed_noise=0.1,
        train_rollouts={"dqn": add_step_reward(test_rollout, 2)},
        accuracy=Accuracy(events=3),
        fidelity=None,
    )
    text = ParsedReport(modified_findings).text
    assert "did not improve" in text["learning"]
    assert "No hyperparameter had a significant effect" in text["search"]
    assert "dqn overfits its training members, where it gains 2.000 more per step" in text["generalization"]
    assert "Too few events" in text["calibration"]


@pytest.mark.parametrize(
    ("recommended", "failed_checks", "expected_class", "expected_label"),
    [
        ("dqn", (), "recommendation", "A/B test recommended"),
        (None, (), "neutral", "No change recommended"),
        (None, ("the reason",), "warning", "Inconclusive"),
    ],
)
def test_header_distinguishes_the_three_verdicts(findings, recommended, failed_checks, expected_class, expected_label):
    verdict = replace(findings.verdict, recommended=recommended, failed_checks=failed_checks)
    report = ParsedReport(replace(drop_optional_fields(findings), verdict=verdict))
    assert report.header_class == expected_class
    assert expected_label in report.text["header"]
    assert ("do not rely on these estimates" in report.text["policies"]) == bool(failed_checks)


def test_plugin_agent_is_reported_like_a_built_in_agent(findings, monkeypatch):
    monkeypatch.setitem(AGENTS._entries, "plugin", replace(AGENTS["dqn"], description="a plugin's description"))
    rollouts = {"plugin": findings.rollouts["dqn"], "greedy": findings.rollouts["popular"]}
    plugin_findings = Findings(
        simulator=findings.simulator,
        table=Comparison(findings.simulator, rollouts).build_table(),
        verdict=build_verdict(Comparison(findings.simulator, rollouts)),
        rollouts=rollouts,
        train_rollouts={"plugin": add_step_reward(rollouts["plugin"], 0.01)},
        curves={"plugin": findings.curves["dqn"]},
    )
    text = ParsedReport(plugin_findings).text
    assert re.search("Reinforcement learning.*plugin", text["basis"])
    assert "plugin a plugin's description" in text["policies"]
    assert "plugin started at 0.020 per step" in text["learning"]
    assert (
        "plugin shows no significant overfitting to its training members: the gap is +0.010" in text["generalization"]
    )


def test_effects_are_not_confounded_by_early_stopping():
    effects = estimate_table_effects(build_format_1_trials(40))
    assert list(effects) == ["alpha", "beta", "lambda", "n"]
    assert effects["lambda"].value == pytest.approx(0.02, abs=0.002)
    assert effects["alpha"].value == pytest.approx(0, abs=0.002)
    assert estimate_table_effects(build_format_1_trials(6)) == {}


def test_search_section_shows_the_hyperparameters_in_the_field_metadata(findings):
    trials = build_custom_trials()
    effects = {column: effect.value for column, effect in estimate_table_effects(trials).items()}
    expected_effects = {"learning_rate": -0.02, "model_options.activation": 0.03, "model_options.dropout": 0}
    assert effects == pytest.approx(expected_effects, abs=0.0005)

    with use_plot_style():
        section = build_search_section(replace(findings, trials=trials))
    assert [(row[0].text, row[1].text) for row in section.table.rows] == [
        ("learning_rate", "0.01"),
        ("activation", "default"),
        ("dropout", "default"),
    ]
    assert "The initial hyperparameters were kept" in section.summary[0]
    assert ". learning_rate and activation had a significant effect." in section.summary[0]
    learning_rate_plot, activation_plot, _ = section.plots
    assert ">0.001<" in learning_rate_plot.svg
    assert ">tanh<" in activation_plot.svg


def test_search_section_shows_the_effective_value_of_a_nested_model_option(findings):
    rank = resolve_model_config(findings.simulator.fitted.settings).generator.rank
    column = pa.field("model_options.generator.rank", pa.int64(), metadata={"role": "hyperparameter", "scale": "log"})
    trials = build_format_1_trials(4).append_column(column, [[2 * rank, 2 * rank, 2 * rank, rank]])
    with use_plot_style():
        section = build_search_section(replace(findings, trials=trials))
    assert [(row[0].text, row[1].text) for row in section.table.rows] == [("generator.rank", str(rank))]
    assert f"to {trials['objective'][3].as_py():.4f}." in section.summary[0]


def test_sections_without_data_are_omitted(findings):
    assert ParsedReport(drop_optional_fields(findings)).section_ids == [
        "policies",
        "basis",
        "diagnostics",
        "sessions",
        "log",
    ]


def test_names_ids_and_titles_are_escaped(world):
    log = world.log(120, steps=40)
    item_ids = pa.array([f"<img src=a>{item_id}" for item_id in log.item_ids.to_pylist()])
    log = replace(log, item_ids=item_ids, classes=replace(log.classes, names=SPECIAL_CHARACTER_NAMES[:3]))
    findings = build_findings(log, policy_names=SPECIAL_CHARACTER_NAMES)
    report = ParsedReport(findings)
    assert not report.tags & {"script", "img"}
    for name in SPECIAL_CHARACTER_NAMES:
        assert name in report.text["policies"]
        assert name[:12] in report.plot_text
    assert "<img src=a>" in report.text["sessions"]

    bundle = replace(findings.simulator.fitted, titles=["<em>A film</em>"] * len(findings.simulator.item_ids))
    titled_findings = replace(drop_optional_fields(findings), simulator=replace(findings.simulator, fitted=bundle))
    sessions_text = ParsedReport(titled_findings).text["sessions"]
    assert "<em>A film</em>" in sessions_text
    assert "<img" not in sessions_text


def test_rewards_are_per_session_if_sessions_can_end():
    findings = build_findings(WORLDS["leaving"](seed=0, items=60).log(120, steps=40))
    text = ParsedReport(findings).text
    assert "Session length" in text["policies"]
    assert f"{findings.verdict.logged_per_session:.3f}" in text["policies"]
    assert "left after step" in text["sessions"]


def test_sample_sessions_show_every_item_of_a_slate():
    report = ParsedReport(build_findings(WORLDS["slates"](seed=0, items=60).log(80, steps=20)))
    policy_count, session_count, step_count, slate_size = 3, 3, 6, 4
    assert f"A step shows {slate_size} items" in report.text["policies"]
    assert "off-policy" not in report.section_ids
    assert report.html.count("<b title=") == policy_count * session_count * step_count * slate_size
