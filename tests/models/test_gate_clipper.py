"""In simulation, the gate stays within its range on logged events."""

import pytest
import torch

from recsimu.features.config import EncoderConfig
from recsimu.features.state_batch import CandidateFeatures
from recsimu.models.gate_clipper import GateClipper, GateClipperConfig
from recsimu.models.layers import ALL_MEMBERS

EXAMPLE_COUNT = 20_000


@pytest.fixture
def clipper():
    """Fitted to a gate that is uniform from 0.2 to 0.6, in a log that repeats an item at most once."""
    clipper = GateClipper(member_count=1, level_count=1, first_positive_level=0, config=GateClipperConfig())
    base_probability, uniform_noise = torch.rand(2, 1, 1, EXAMPLE_COUNT, generator=torch.Generator().manual_seed(0))
    repeat_counts = (torch.arange(EXAMPLE_COUNT) % 10 == 0).float()
    clipper.fit(base_probability, 0.2 + 0.4 * uniform_noise, repeat_counts)
    return clipper


def build_candidates(impressions, positives):
    """Both are `(repeat decays, users)`."""
    return CandidateFeatures(None, None, None, torch.cat([impressions, positives])[:, None])


def clip_gate(clipper, gate, impressions=0.0, positives=0.0, base_probability=0.5, examination_probability=1.0):
    candidates = build_candidates(torch.full((3, 1), float(impressions)), torch.full((3, 1), float(positives)))
    inputs = torch.tensor([base_probability, base_probability * examination_probability, gate]).view(3, 1, 1, 1, 1)
    return clipper(*inputs, candidates, ALL_MEMBERS).item()


@pytest.mark.parametrize("base_probability", [0.0, 0.31, 1.0])
def test_the_gate_has_an_upper_limit_and_no_lower_limit(clipper, base_probability):
    assert clip_gate(clipper, 0.99, base_probability=base_probability) == pytest.approx(0.6, abs=0.01)
    assert clip_gate(clipper, 0.5, base_probability=base_probability) == 0.5
    assert clip_gate(clipper, 0.01, impressions=30, base_probability=base_probability) == pytest.approx(0.01)


def test_beyond_the_repeat_threshold_the_limit_is_the_observed_positive_rate(clipper):
    def get_limit(positives):
        return clip_gate(clipper, 0.99, impressions=30, positives=positives, base_probability=0.2)

    assert get_limit(positives=0) < 0.05
    assert 0.2 * get_limit(positives=2) == pytest.approx(2 / 30, abs=0.02)
    assert get_limit(positives=30) == pytest.approx(0.6, abs=0.01)


def test_sampled_positives_on_a_repeated_item_do_not_raise_its_mean_probability(clipper):
    user_count = 4000
    mean_gate = 0.15
    random = torch.Generator().manual_seed(0)
    clipper.gate_statistics[0] = mean_gate
    clipper.gate_statistics[1] = 0.9
    base_probability = torch.full((1, 1, 1, user_count), 0.2)
    decays = torch.tensor(EncoderConfig().repeat_decays)[:, None]
    impressions, positives = torch.zeros(2, len(decays), user_count)
    probability = torch.full((user_count,), 0.2 * mean_gate)
    for _ in range(50):
        impressions = impressions * decays + 1
        positives = positives * decays + (torch.rand(user_count, generator=random) < probability)
        candidates = build_candidates(impressions, positives)
        gate = clipper(base_probability, base_probability, torch.ones_like(base_probability), candidates, ALL_MEMBERS)
        probability = (base_probability * gate).flatten()
    assert probability.mean() < 0.2 * mean_gate


def test_a_low_observed_rate_does_not_limit_an_item_with_a_high_base_probability(clipper):
    assert clip_gate(clipper, 0.55, impressions=30, positives=3, base_probability=0.98) == pytest.approx(0.55)


def test_position_bias_is_not_applied_twice_to_the_observed_rate(clipper):
    gate = clip_gate(clipper, 0.99, impressions=30, positives=1, base_probability=0.2, examination_probability=0.5)
    assert 0.2 * 0.5 * gate == pytest.approx(1 / 30, abs=0.01)
