"""The sections on the agents: their learning curves, and their generalization to the evaluation members."""

from itertools import cycle

import numpy as np
from matplotlib.ticker import EngFormatter

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import Cell, LegendEntry, Plot, Section, Table, create_interval_cell, create_number_cell
from recsimu.app.report.plots import REFERENCE_LINE_STYLE, SERIES_COLORS, TEXT_COLOR, create_axes, render_plot
from recsimu.evaluation.comparison import estimate_gain
from recsimu.evaluation.estimate import Z_95

MAX_CURVE_POINTS = 60
MAX_POINTS_WITH_MARKERS = 9
QUARTER_COUNT = 4
TREND_THRESHOLD = 0.03
"""A curve has not converged if its last quarter differs from the preceding one by more than this fraction."""
LEARNING_CAPTION = (
    "An agent is a policy trained by reinforcement learning on simulated users. Its training reward includes "
    "exploration and the penalties for uncertainty and guardrails, so its curve can lie below its final score."
)
GENERALIZATION_CAPTION = (
    "The simulator is an ensemble. Agents train on some of its members, and are scored on the others, the evaluation "
    "members. An agent that exploits errors of its training members scores lower on the evaluation members. The two "
    "sides also have different users, so each side's gain is relative to the logged reward of its own users."
)


def build_learning_section(findings: Findings) -> Section | None:
    curves = {}
    for name, points in (findings.curves or {}).items():
        if finite_points := [point for point in points if np.isfinite(point).all()]:
            curves[name] = np.array(finite_points, dtype=float)
    if not curves:
        return None
    caption = LEARNING_CAPTION
    if findings.per_session:
        caption += " Agents maximize reward per session, and may accept less reward per step for longer sessions."
    return Section(
        name="Learning",
        title="Did the agents learn?",
        summary=[_describe_curve(name, curve) for name, curve in curves.items()],
        caption=caption,
        plots=[_plot_curves(curves, findings.verdict.logged_per_step)],
    )


def _plot_curves(curves: dict[str, np.ndarray], logged_reward: float) -> Plot:
    """Each curve is a `(points, 2)` array of training steps and rewards."""
    axes = create_axes("training steps", "reward per step")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend = []
    for (name, curve), color in zip(curves.items(), cycle(SERIES_COLORS)):
        segments = np.array_split(curve, min(MAX_CURVE_POINTS, len(curve)))
        steps, rewards = np.transpose([segment.mean(0) for segment in segments])
        axes.plot(steps, rewards, "o-" if len(steps) <= MAX_POINTS_WITH_MARKERS else "-", color=color)
        legend.append(LegendEntry(name, color, "line"))
    axes.axhline(logged_reward, **REFERENCE_LINE_STYLE)
    return render_plot("Learning curves", axes, [*legend, LegendEntry("your log", TEXT_COLOR, "dash")])


def _describe_curve(name: str, curve: np.ndarray) -> str:
    steps, rewards = curve.T
    step_count = steps[-1]
    if len(curve) < QUARTER_COUNT:
        return f"{name} earned {rewards[-1]:.3f} per step after {step_count:,.0f} steps, too few to show a trend."

    initial_reward = rewards[0]
    *_, previous_mean, final_mean = (quarter.mean() for quarter in np.array_split(rewards, QUARTER_COUNT))
    tolerance = TREND_THRESHOLD * abs(previous_mean)
    if final_mean - previous_mean > tolerance:
        trend = "It was still rising, so more training may help."
    elif previous_mean - final_mean > tolerance:
        trend = "It was falling at the end."
    elif final_mean - initial_reward <= TREND_THRESHOLD * abs(initial_reward):
        trend = "It did not improve on its initial reward."
    else:
        trend = "It had reached a plateau by the end."
    return (
        f"{name} started at {initial_reward:.3f} per step, and averaged {final_mean:.3f} over the last quarter of its "
        f"{step_count:,.0f} steps. {trend}"
    )


def build_generalization_section(findings: Findings) -> Section | None:
    simulator = findings.simulator
    rows = []
    summary = []
    for name, train_rollout in (findings.train_rollouts or {}).items():
        if name not in findings.rollouts:
            continue
        train_gain = estimate_gain(simulator, train_rollout)
        test_gain = findings.log_gains.get(name) or estimate_gain(simulator, findings.rollouts[name])
        gap = train_gain.value - test_gain.value
        # The two sides have different users, so their sampling errors are independent.
        margin_of_error = Z_95 * float(np.linalg.norm(np.concatenate([train_gain.user_errors, test_gain.user_errors])))
        rows.append(
            [
                Cell(name),
                create_number_cell(train_gain.value, "+.3f"),
                create_number_cell(test_gain.value, "+.3f"),
                create_interval_cell((gap, gap - margin_of_error, gap + margin_of_error), "+.3f"),
            ]
        )
        if gap > margin_of_error:
            summary.append(
                f"{name} overfits its training members, where it gains {gap:.3f} more per {findings.unit}. The "
                "verdict uses its score on the evaluation members."
            )
        else:
            summary.append(f"{name} shows no significant overfitting to its training members: the gap is {gap:+.3f}.")
    if not rows:
        return None
    if simulator.get_member_slice("train") == simulator.get_member_slice("test"):
        summary = [
            "The simulator is a single model, so only the users differ, and overfitting to it cannot be detected."
        ]
    return Section(
        name="Generalization",
        title="Do the agents' gains hold on the evaluation members?",
        summary=summary,
        caption=GENERALIZATION_CAPTION,
        table=Table(headers=["Agent", "Gain on training members", "Gain on evaluation members", "Gap"], rows=rows),
    )
