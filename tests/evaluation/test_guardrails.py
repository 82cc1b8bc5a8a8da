"""Guardrails: their syntax, their checks, the verdict, and the penalties that make a policy keep them."""

from dataclasses import replace

import numpy as np
import pytest
from outcome_logs import WORLD, get_video_simulator

import recsimu
from recsimu import InputError
from recsimu.data.guardrail import Guardrail, parse_guardrails
from recsimu.evaluation import guardrail_search
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.guardrail_search import fit_to_guardrails, rebase_guardrails
from recsimu.evaluation.metric_changes import check_guardrails, estimate_metric_changes
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.verdict import build_verdict
from recsimu.policies.baselines import Greedy, Popular
from recsimu.worlds.truth import true_values

HORIZON = 10
HATE_LIMIT = Guardrail("is_hate", "max", 0.05)


@pytest.mark.parametrize(
    ("text", "expected", "description"),
    [
        ("is_hate:max=+5%", HATE_LIMIT, "is_hate may rise by at most 5%"),
        ("a:b:min=-2.5%", Guardrail("a:b", "min", -0.025), "a:b may fall by at most 2.5%"),
        ("is_hate:max=-10%", Guardrail("is_hate", "max", -0.1), "is_hate must fall by 10%"),
        ("click:min=+1%", Guardrail("click", "min", 0.01), "click must rise by 1%"),
        ("click:min=0%", Guardrail("click", "min", 0), "click may fall by at most 0%"),
    ],
)
def test_guardrail_is_parsed(text, expected, description):
    assert Guardrail.from_text(text) == expected
    assert expected.describe() == description


@pytest.mark.parametrize("text", ["is_hate", "is_hate:min=2%", "is_hate:max=+0.05", "is_hate<=+5%", "is_hat:max=+5%"])
def test_ambiguous_or_unknown_guardrail_is_refused(text):
    with pytest.raises(InputError, match="--guardrail"):
        parse_guardrails([text], ["is_hate"])


@pytest.fixture(scope="module")
def rollout():
    simulator = get_video_simulator()
    return run_rollout(simulator, Greedy(simulator.fitted), 200, HORIZON)


def scale_metrics(rollout, **factors):
    scales = np.array([factors.get(name, 1.0) for name in rollout.reward_weights.names])[:, None]
    return replace(
        rollout, metric_returns=scales * rollout.metric_returns, matched_metrics=scales * rollout.matched_metrics
    ).with_reward(rollout.reward_weights)


def compare_with_control(rollout, **rollouts):
    return Comparison(get_video_simulator(), {"ours": rollout, **rollouts}, control="ours")


def test_changes_are_relative_to_the_baseline(rollout):
    comparison = compare_with_control(rollout, other=scale_metrics(rollout, is_hate=1.5, click=0.9))
    changes = {
        metric: by_policy["other"] for metric, by_policy in estimate_metric_changes(comparison, [HATE_LIMIT]).items()
    }
    relative_changes = {metric: change.change / change.baseline for metric, change in changes.items()}
    assert relative_changes == pytest.approx({"skip": 0, "click": -0.1, "watch_seconds": 0, "is_hate": 0.5})
    assert all(change.low < change.change < change.high and change.baseline > 0 for change in changes.values())
    assert check_guardrails(comparison, [HATE_LIMIT])["other"][0].change == changes["is_hate"]


def test_status_follows_the_interval_for_random_limits(rollout):
    rng = np.random.default_rng(0)
    statuses = set()
    for factor, limit, bound in zip(
        rng.uniform(0.5, 1.5, 40), rng.uniform(-0.5, 0.5, 40), ["max", "min"] * 20, strict=True
    ):
        comparison = compare_with_control(rollout, other=scale_metrics(rollout, click=factor))
        [check] = check_guardrails(comparison, [Guardrail("click", bound, limit)])["other"]
        ends = np.array([check.change.low, check.change.change, check.change.high]) / check.change.baseline
        within_count = np.count_nonzero(ends <= limit if bound == "max" else ends >= limit)
        assert check.status == ["broken", "broken", "unproven", "kept"][within_count]
        statuses.add(check.status)
    assert len(statuses) == 3


def test_verdict_recommends_no_policy_that_may_break_a_guardrail(rollout):
    policies = {
        "reckless": scale_metrics(rollout, watch_seconds=4, click=0.4),
        "borderline": scale_metrics(rollout, watch_seconds=3.5, click=0.99),
        "safe": scale_metrics(rollout, watch_seconds=3, click=1.6),
    }

    def build_verdict_for(*names):
        comparison = compare_with_control(rollout, **{name: policies[name] for name in names})
        return build_verdict(comparison, guardrails=[Guardrail("click", "min", -0.02)])

    assert build_verdict(compare_with_control(rollout, **policies)).recommended == "reckless"
    verdict = build_verdict_for(*policies)
    assert verdict.recommended == "safe"
    assert any(note.startswith("reckless earns more, but it breaks a guardrail") for note in verdict.notes)
    verdict = build_verdict_for("reckless", "borderline")
    assert (verdict.recommended, verdict.subject) == (None, "borderline")
    assert "your log is too small to show that it keeps a guardrail" in verdict.sentence
    verdict = build_verdict_for("reckless")
    assert verdict.recommended is None
    assert "click may fall by at most 2%, and it changes by -60.0%" in verdict.sentence


def test_penalties_make_greedy_truly_keep_the_guardrail(monkeypatch):
    def run_training_rollout(*arguments):
        assert arguments[-1] == "train"
        return run_rollout(*arguments)

    monkeypatch.setattr(guardrail_search, "run_rollout", run_training_rollout)
    simulator = get_video_simulator()
    greedy = Greedy(simulator.fitted)
    policies = {"free": greedy, "guarded": fit_to_guardrails(simulator, greedy, [HATE_LIMIT], 200, HORIZON)}
    values = true_values(WORLD, policies, 1000, HORIZON, insiders=["production"])
    free, guarded, production = (value.outcomes_per_step for value in values.values())
    assert guarded["is_hate"] < 1.05 * production["is_hate"] < free["is_hate"]
    assert guarded["watch_seconds"] > 1.2 * production["watch_seconds"]

    loose_limit = Guardrail("is_hate", "max", 100)
    unchanged = fit_to_guardrails(simulator, greedy, [loose_limit], 200, HORIZON)
    assert unchanged.fitted.reward_weights == simulator.fitted.reward_weights


def test_limit_against_a_control_is_converted_to_one_against_the_log(rollout):
    simulator = get_video_simulator()
    [rebased] = rebase_guardrails(simulator, [HATE_LIMIT], rollout)
    hates = Comparison(simulator, {"ours": rollout}).with_reward({"is_hate": 1})
    assert (1 + rebased.limit) * hates.logged_reward == pytest.approx(1.05 * hates.values["ours"].value)


def test_evaluate_has_the_status_and_the_outcomes_of_each_episode():
    simulator = get_video_simulator()
    policies = {"greedy": Greedy(simulator.fitted), "popular": Popular(simulator.fitted)}
    options = {"episodes": 50, "horizon": 3, "control": "greedy"}
    table = recsimu.evaluate(simulator, policies, guardrails=["watch_seconds:min=-1%"], **options)
    assert table["guardrails"].to_pylist() == ["kept", "broken"]
    rows = recsimu.evaluate(simulator, policies, by_episode=True, **options)
    assert np.mean(rows["expected_is_hate"][:50]) / 3 == pytest.approx(table["is_hate_per_step"][0].as_py())
