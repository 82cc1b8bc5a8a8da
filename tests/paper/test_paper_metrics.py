"""Ranking metrics, bootstrap intervals, and the verdict on a finding."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, ndcg_score, roc_auc_score

from recsimu.evaluation.estimate import Interval
from recsimu.paper.bootstrap import RESAMPLE_COUNT, Bootstrap, compute_interval
from recsimu.paper.findings import classify_differences
from recsimu.paper.scoring import compute_ranking_metrics


def test_ranking_metrics_match_a_worked_example():
    # The ranked relevance is (0, 1, 1) for user 3, and (1, 0) for user 7.
    average_precision, ndcg = compute_ranking_metrics(
        users=np.array([3, 3, 3, 7, 7]),
        is_relevant=np.array([True, False, True, False, True]),
        scores=np.array([0.1, 0.9, 0.5, 0.2, 0.3]),
    )
    assert average_precision == pytest.approx([(1 / 2 + 2 / 3) / 2, 1])
    assert ndcg == pytest.approx([(1 / np.log2(3) + 1 / 2) / (1 + 1 / np.log2(3)), 1])


def test_ranking_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    is_relevant = rng.random((50, 6)) < 0.3
    is_relevant[:, 0] = True
    scores = rng.random((50, 6))
    average_precision, ndcg = compute_ranking_metrics(np.repeat(np.arange(50), 6), is_relevant.ravel(), scores.ravel())
    assert average_precision.mean() == pytest.approx(average_precision_score(is_relevant, scores, average="samples"))
    assert ndcg.mean() == pytest.approx(ndcg_score(is_relevant, scores))


def test_tied_scores_are_ranked_at_random():
    users, positions = np.divmod(np.arange(6000), 6)
    average_precision, _ = compute_ranking_metrics(users, is_relevant=positions == 0, scores=np.zeros(len(users)))
    assert average_precision.mean() == pytest.approx(np.mean(1 / np.arange(1, 7)), abs=0.03)


def test_replicates_match_scikit_learn_with_user_weights():
    rng = np.random.default_rng(0)
    bootstrap = Bootstrap(30)
    users = rng.integers(30, size=200)
    labels = rng.random(200) < 0.4
    scores = rng.random(200).round(1)
    auc_replicates = bootstrap.resample_auc(users, labels, scores)
    f1_replicates = bootstrap.resample_f1(users, labels, scores > 0.5)
    assert auc_replicates[0] == pytest.approx(roc_auc_score(labels, scores))
    for index in (0, 1, RESAMPLE_COUNT):
        weights = bootstrap.user_weights[index, users].astype(float)
        assert auc_replicates[index] == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights))
        assert f1_replicates[index] == pytest.approx(f1_score(labels, scores > 0.5, sample_weight=weights))


def test_interval_covers_the_sampling_error_of_users():
    values = np.random.default_rng(0).normal(size=400)
    replicates = Bootstrap(400).resample_mean(np.arange(400), values)
    interval = compute_interval(np.tile(replicates, (3, 1)))
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * values.std() / np.sqrt(400), rel=0.15)


def test_interval_covers_the_sampling_error_of_seeds():
    replicates = np.repeat([[1.0], [2.0], [3.0]], 1 + RESAMPLE_COUNT, axis=1)
    # 4.303 is the 97.5% quantile of Student's t with 2 degrees of freedom.
    margin_of_error = 4.303 / np.sqrt(3)
    assert compute_interval(replicates) == pytest.approx((2, 2 - margin_of_error, 2 + margin_of_error), abs=0.1)


@pytest.mark.parametrize(
    ("second_interval", "expected"),
    [
        (Interval(2, 1, 3), "confirmed"),
        (Interval(1, -1, 3), "within noise"),
        (Interval(-2, -3, -1), "contradicted"),
        (Interval(np.nan, np.nan, np.nan), "not measurable"),
    ],
)
def test_verdict_depends_on_every_difference(second_interval, expected):
    assert classify_differences([Interval(2, 1, 3), second_interval]) == expected
