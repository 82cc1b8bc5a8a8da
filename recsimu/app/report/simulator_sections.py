"""The sections on the simulator: its calibration, its multi-step fidelity, and its model and training data."""

import math

import numpy as np
from scipy.stats import binomtest, entropy

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import Cell, LegendEntry, Plot, Section, Table, create_number_cell, join_names
from recsimu.app.report.plots import BLUE, TEXT_COLOR, create_axes, format_as_percent, plot_reliability, render_plot
from recsimu.evaluation.accuracy import (
    MAX_CONTEXT_VALUES,
    MAX_EVENTS,
    Accuracy,
    CalibrationBin,
    DailyAccuracy,
    compute_calibration_error,
)
from recsimu.evaluation.estimate import Z_95
from recsimu.evaluation.fidelity import BehaviorStatistics, Fidelity
from recsimu.simulation.simulator import Simulator

MAX_RELIABILITY_PLOTS = 6
WEAK_AUC = 0.6
CALIBRATION_TOLERANCE = 0.1
"""A class is miscalibrated if its error exceeds twice the sampling noise by this fraction of its frequency."""
CALIBRATION_TITLE = "Does the simulator predict real feedback?"
CALIBRATION_CAPTION = (
    "A plot sorts them by the predicted probability of one "
    "feedback class, into ten bins of equal size. For a calibrated model, the bins lie on the diagonal. The table "
    "scores positive feedback against the rest."
)

BACKTEST_CAPTION = (
    "The simulator was trained on the events before --test-from. It predicts each later event from that user's earlier "
    "ones, new users and new items included. Days are in UTC. An error that grows with the days shows how soon the "
    f"simulator needs a new fit. Above {MAX_EVENTS:,} held-out events, a sample of users is scored."
)
MAX_DAY_LABELS = 4

CONTEXT_CAPTION = (
    "The mean predicted probability of a positive and the real positive rate, on the held-out events with each value "
    f"of a context column. A column lists its {MAX_CONTEXT_VALUES} most frequent values. The range under a real rate "
    "is its 95% interval for independent events."
)

SIMILARITY_TOLERANCE = 0.15
"""A simulated statistic within this fraction of the real one is described as similar."""
MAX_STEPS_WITH_MARKERS = 14
BAR_WIDTH = 0.36
BAR_OFFSET = 0.19
FIDELITY_TITLE = "Do simulated users behave like real ones?"
FIDELITY_CAPTION = (
    "From the end of each user's training events, the simulator ran in closed loop: a clone of your logging policy "
    "selected the items, and the response model produced the feedback. Unlike in one-step prediction, errors can "
    "accumulate. The clone lacks any information that your recommender had beyond the log, so its reward can be "
    "lower. Only users with long logs contribute to the later steps."
)


def build_calibration_section(findings: Findings) -> Section | None:
    accuracy = findings.accuracy
    if accuracy is None:
        return None
    if not accuracy.calibration:
        summary = f"Too few events were held out to measure this: {accuracy.events}."
        return Section(name="Calibration", title=CALIBRATION_TITLE, summary=[summary])

    names_by_frequency = sorted(accuracy.calibration, key=lambda name: -_get_frequency(accuracy.calibration[name]))
    plots = [
        plot_reliability(f"Feedback: {name}", {"held-out events": [(bin_.predicted, bin_.observed) for bin_ in bins]})
        for name, bins in accuracy.calibration.items()
        if name in names_by_frequency[:MAX_RELIABILITY_PLOTS]
    ]
    held_out_events = "The events from --test-from on" if accuracy.by_day else "Each user's last events"
    caption = f"{held_out_events} were held out of training. {CALIBRATION_CAPTION}"
    if len(plots) < len(accuracy.calibration):
        caption += f" The {MAX_RELIABILITY_PLOTS} most frequent classes are plotted."
    return Section(
        name="Calibration",
        title=CALIBRATION_TITLE,
        summary=[_describe_auc(accuracy), _describe_calibration(accuracy)],
        caption=caption,
        plots=plots,
        table=_build_accuracy_table(accuracy),
    )


def _build_accuracy_table(accuracy: Accuracy) -> Table:
    positive_rate = accuracy.positive_rate or 0.0
    constant_log_loss = entropy([positive_rate, 1 - positive_rate])
    metrics = [
        (Cell("AUC", "0.5 is random, 1 is perfect"), accuracy.auc),
        (Cell("F1", "higher is better"), accuracy.f1),
        (Cell("Log loss", f"a constant prediction gives {constant_log_loss:.3f}"), accuracy.log_loss),
        (Cell("Gain from items", "log loss saved over a model without items"), accuracy.item_gain),
        (Cell("Calibration error", "0 is perfect"), accuracy.calibration_error),
    ]
    return Table(headers=["Metric", "Value"], rows=[[label, create_number_cell(value)] for label, value in metrics])


def _describe_auc(accuracy: Accuracy) -> str:
    if accuracy.auc is None:
        return f"The AUC is undefined, because all or none of the {accuracy.events:,} held-out events are positive."
    description = (
        f"On {accuracy.events:,} held-out events, the simulator ranks a random positive above a random other event "
        f"{accuracy.auc:.0%} of the time."
    )
    if accuracy.auc < WEAK_AUC:
        description += " That is little better than random, so treat the policies' scores with caution."
    return description


def _describe_calibration(accuracy: Accuracy) -> str:
    mean_error = 100 * (accuracy.calibration_error or 0)
    description = f"Its probability of a positive is off by {mean_error:.1f} percentage points on average."
    miscalibrated_classes = [
        f"{name} ({100 * compute_calibration_error(bins):.1f} points, at a frequency of {_get_frequency(bins):.1%})"
        for name, bins in accuracy.calibration.items()
        if _is_miscalibrated(bins)
    ]
    if miscalibrated_classes:
        return f"{description} It is miscalibrated for {join_names(miscalibrated_classes)}."
    return f"{description} No feedback class is clearly miscalibrated."


def _get_frequency(bins: list[CalibrationBin]) -> float:
    return float(np.mean([bin_.observed for bin_ in bins]))


def _is_miscalibrated(bins: list[CalibrationBin]) -> bool:
    variances = np.array([max(bin_.predicted * (1 - bin_.predicted), 0) / bin_.events for bin_ in bins])
    # The expected calibration error of exact probabilities: the mean of a half-normal distribution.
    sampling_noise = np.sqrt(2 / np.pi * variances).mean()
    frequency = _get_frequency(bins)
    tolerance = CALIBRATION_TOLERANCE * min(frequency, 1 - frequency)
    return bool(compute_calibration_error(bins) > 2 * sampling_noise + tolerance)


def build_backtest_section(findings: Findings) -> Section | None:
    if findings.accuracy is None or not findings.accuracy.by_day:
        return None
    entries = findings.accuracy.by_day
    rows = [
        [
            Cell(entry.day),
            create_number_cell(entry.events, ","),
            create_number_cell(entry.predicted, ".1%"),
            create_number_cell(entry.observed, ".1%"),
            create_number_cell(entry.auc),
        ]
        for entry in entries
    ]
    mean_error = 100 * compute_calibration_error(list(entries))
    return Section(
        name="Backtest",
        title="Does it predict the days after its training?",
        summary=[
            f"From {entries[0].day} to {entries[-1].day}, a day's predicted positive rate is off by {mean_error:.1f} "
            "percentage points on average."
        ],
        caption=BACKTEST_CAPTION,
        plots=[_plot_rate_by_day(entries)],
        table=Table(headers=["Day", "Events", "Predicted", "Real", "AUC"], rows=rows),
    )


def _plot_rate_by_day(entries: list[DailyAccuracy]) -> Plot:
    axes = create_axes("month and day", "positive rate")
    days = np.array([entry.day for entry in entries], "datetime64[D]").astype(np.int64)
    line_style = "o-" if len(entries) <= MAX_STEPS_WITH_MARKERS else "-"
    axes.plot(days, [entry.observed for entry in entries], line_style, color=TEXT_COLOR)
    axes.plot(days, [entry.predicted for entry in entries], line_style, color=BLUE)
    labeled = slice(None, None, math.ceil(len(entries) / MAX_DAY_LABELS))
    axes.set_xticks(days[labeled], [entry.day.partition("-")[2] for entry in entries[labeled]])
    axes.set_ylim(0, 1.15 * max(max(entry.observed, entry.predicted) for entry in entries))
    format_as_percent(axes.yaxis)
    legend = [LegendEntry("real", TEXT_COLOR, "line"), LegendEntry("predicted", BLUE, "line")]
    return render_plot("Positive rate by day", axes, legend)


def build_context_section(findings: Findings) -> Section | None:
    if findings.accuracy is None or not findings.accuracy.by_context:
        return None
    entries = findings.accuracy.by_context
    rows = []
    for entry in entries:
        low, high = binomtest(round(entry.observed * entry.events), entry.events).proportion_ci(method="wilson")
        rows.append(
            [
                Cell(f"{entry.column}: {entry.value}"),
                create_number_cell(entry.events, ","),
                create_number_cell(entry.predicted, ".1%"),
                Cell(f"{entry.observed:.1%}", f"{low:.1%} to {high:.1%}"),
            ]
        )
    mean_error = 100 * compute_calibration_error(list(entries))
    return Section(
        name="Context",
        title="Does it predict the feedback in each context?",
        summary=[
            f"Within a context, the predicted positive rate is off by {mean_error:.1f} percentage points on average."
        ],
        caption=CONTEXT_CAPTION,
        table=Table(headers=["Context", "Events", "Predicted", "Real"], rows=rows),
    )


def build_fidelity_section(findings: Findings) -> Section | None:
    fidelity = findings.fidelity
    if fidelity is None:
        return None
    real = fidelity.real
    simulated = fidelity.simulated
    if real is None or simulated is None:
        summary = f"Too few users have held-out events to measure this: {fidelity.users}."
        return Section(name="Fidelity", title=FIDELITY_TITLE, summary=[summary])

    statistics = [
        *zip(map(Cell, fidelity.classes), real.class_frequencies, simulated.class_frequencies, strict=True),
        (Cell("Positive after a positive"), real.after_positive, simulated.after_positive),
        (Cell("Variation between users", "standard deviation of rates"), real.user_rate_std, simulated.user_rate_std),
    ]
    rows = [
        [label, create_number_cell(real_value, ".1%"), create_number_cell(simulated_value, ".1%")]
        for label, real_value, simulated_value in statistics
    ]
    return Section(
        name="Fidelity",
        title=FIDELITY_TITLE,
        summary=_summarize_fidelity(fidelity, real, simulated),
        caption=FIDELITY_CAPTION,
        plots=[_plot_rate_by_step(real, simulated, fidelity.negative), *_plot_distributions(real, simulated)],
        table=Table(headers=["Feedback", "Real", "Simulated"], rows=rows),
    )


def _summarize_fidelity(fidelity: Fidelity, real: BehaviorStatistics, simulated: BehaviorStatistics) -> list[str]:
    is_significant = abs(simulated.positive_rate - real.positive_rate) > Z_95 * (fidelity.rate_error or 0)
    rates = (
        f"Over {fidelity.events:,} events of {fidelity.users:,} users, {simulated.positive_rate:.1%} of simulated "
        f"feedback is positive, and {real.positive_rate:.1%} of real feedback. The difference is "
        f"{'significant' if is_significant else 'within sampling error'}."
    )
    if real.after_positive is None or simulated.after_positive is None:
        streaks = "There are too few positives to compare streaks."
    else:
        relation = _describe_relation(simulated.after_positive, real.after_positive)
        streaks = f"The simulated rate of a positive after a positive is {relation} the real one."
    relation = _describe_relation(simulated.user_rate_std, real.user_rate_std)
    return [rates, f"{streaks} The variation between simulated users is {relation} that between real users."]


def _describe_relation(simulated_value: float, real_value: float) -> str:
    if abs(simulated_value - real_value) <= SIMILARITY_TOLERANCE * real_value:
        return "similar to"
    return "higher than" if simulated_value > real_value else "lower than"


def _plot_rate_by_step(real: BehaviorStatistics, simulated: BehaviorStatistics, highest_negative_class: int) -> Plot:
    axes = create_axes("step", "positive rate")
    max_rate = 0.01
    legend = []
    for label, statistics, color in (("real", real, TEXT_COLOR), ("simulated", simulated, BLUE)):
        rates = np.array(statistics.by_step)[:, highest_negative_class + 1 :].sum(1)
        steps = np.arange(1, len(rates) + 1)
        axes.plot(steps, rates, "o-" if len(rates) <= MAX_STEPS_WITH_MARKERS else "-", color=color)
        legend.append(LegendEntry(label, color, "line"))
        max_rate = max(max_rate, rates.max())
    axes.set_ylim(0, 1.15 * max_rate)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    format_as_percent(axes.yaxis)
    return render_plot("Positive rate by step", axes, legend)


def _plot_distributions(real: BehaviorStatistics, simulated: BehaviorStatistics) -> list[Plot]:
    max_streak = len(real.streaks)
    bin_count = len(real.user_rates)
    return [
        _plot_paired_bars(
            title="Streak lengths",
            x_label="consecutive positives",
            y_label="fraction of streaks",
            categories=[*map(str, range(1, max_streak)), f"{max_streak}+"],
            real_fractions=real.streaks,
            simulated_fractions=simulated.streaks,
        ),
        _plot_paired_bars(
            title="Positive rate by user",
            x_label="positive rate (%)",
            y_label="fraction of users",
            categories=[f"{100 * index // bin_count}–{100 * (index + 1) // bin_count}" for index in range(bin_count)],
            real_fractions=real.user_rates,
            simulated_fractions=simulated.user_rates,
        ),
    ]


def _plot_paired_bars(
    *,
    title: str,
    x_label: str,
    y_label: str,
    categories: list[str],
    real_fractions: list[float],
    simulated_fractions: list[float],
) -> Plot:
    axes = create_axes(x_label, y_label)
    positions = np.arange(len(categories))
    axes.bar(positions - BAR_OFFSET, real_fractions, BAR_WIDTH, color=TEXT_COLOR)
    axes.bar(positions + BAR_OFFSET, simulated_fractions, BAR_WIDTH, color=BLUE)
    axes.set_xticks(positions, categories)
    axes.xaxis.grid(False)
    format_as_percent(axes.yaxis)
    return render_plot(title, axes, [LegendEntry("real", TEXT_COLOR), LegendEntry("simulated", BLUE)])


def _describe_slates(simulator: Simulator) -> list[str]:
    sizes = simulator.initial_states.step_sizes
    choice = simulator.fitted.slate_choice
    sentences = []
    if simulator.initial_states.has_varying_sizes:
        sentences.append(
            f"The log's slates have {sizes.min()} to {sizes.max()} items. Policies and the log are compared at "
            f"{simulator.fitted.log_statistics.slate_size}, which --slate-size changes."
        )
    if choice is not None:
        sentences.append(
            f"The items of a slate compete: {max(float(choice.diversion_ratio), 0):.0%} of the positives that a better "
            "item gains are lost by the others."
        )
    elif sizes.max() > 1:
        sentences.append("The items of a slate are simulated as independent.")
    return sentences


def build_log_section(findings: Findings) -> Section:
    bundle = findings.simulator.fitted
    histories = findings.simulator.initial_states.histories
    member_count = bundle.settings.members
    ensemble = "a single model" if member_count == 1 else f"an ensemble of {member_count} members"
    summary = [
        f"The response model is “{bundle.settings.model_name}”, as {ensemble}. It was trained on "
        f"{len(histories.item):,} events of {len(histories):,} users, and knows {len(bundle.vocabulary.ids):,} items."
    ]
    if (context := bundle.vocabulary.context) is not None:
        summary.append(f"Its context is {join_names(context.names)}, which episodes replay from each user's log.")
    if (user_embedding := bundle.vocabulary.user_embedding) is not None:
        summary.append(f"Its user features are {join_names(user_embedding.columns)}.")
    summary += _describe_slates(findings.simulator)
    title = "What was the simulator trained on?"
    if bundle.reading is None:
        return Section(
            name="Log", title=title, summary=[*summary, "The log was built in memory, not read from a file."]
        )
    return Section(
        name="Log",
        title=title,
        summary=summary,
        caption="If a column or the order of the feedback classes is wrong here, so is every result above.",
        list_items=bundle.reading.describe(),
    )
