"""Each loss against a value computed by hand."""

from math import log

import pytest
import torch

from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED
from recsimu.training import losses


def create_output(real, fake):
    """From the class probabilities of one member and one event."""
    return losses.DiscriminatorOutput(torch.tensor(real).log()[None, :, None], torch.tensor(fake).log()[None, :, None])


LOGGED = create_output(real=[0.5, 0.2], fake=[0.1, 0.2])
GENERATED = create_output(real=[0.1, 0.3], fake=[0.35, 0.25])
POSITIVE = torch.tensor([1])


def test_discriminator_losses_match_the_paper():
    unsupervised = losses.discriminator_unsupervised_loss(LOGGED, GENERATED)
    supervised = losses.discriminator_supervised_loss(LOGGED, GENERATED, POSITIVE, lam=0.3)
    assert unsupervised.item() == pytest.approx(-log(0.7) - log(0.6))
    assert supervised.item() == pytest.approx(-log(0.2) - 0.3 * log(0.25))
    total = losses.discriminator_loss(unsupervised, supervised, alpha=2)
    assert total.item() == pytest.approx(unsupervised.item() + 2 * supervised.item())


def test_generator_losses_match_the_paper():
    unsupervised = losses.generator_unsupervised_loss(GENERATED, None)
    assert unsupervised.item() == pytest.approx(log(0.6))
    assert losses.generator_loss(unsupervised, torch.tensor([0.5]), beta=4).item() == pytest.approx(log(0.6) + 2)


def test_a_single_fake_class_is_used_for_every_label():
    generated = create_output(real=[0.1, 0.3], fake=[0.6])
    loss = losses.discriminator_supervised_loss(LOGGED, generated, POSITIVE, lam=1.0)
    assert loss.item() == pytest.approx(-log(0.2) - log(0.6))


def test_the_score_function_gradient_favors_samples_classified_as_real():
    fake_probabilities = torch.tensor([[[0.9, 0.1]]])
    generated = losses.DiscriminatorOutput((1 - fake_probabilities).log(), fake_probabilities.log())
    log_probability = torch.zeros(2, requires_grad=True)
    losses.generator_unsupervised_loss(generated, log_probability).sum().backward()
    assert log_probability.grad.tolist() == pytest.approx([log(3), -log(3)])


def test_session_end_loss_ignores_censored_events():
    logits = torch.tensor([0.5, 0.2]).logit()[None, :, None].expand(1, 2, 3)
    session_ended = torch.tensor([SESSION_ENDED, SESSION_CONTINUED, SESSION_CENSORED])
    loss = losses.session_end_loss(logits, POSITIVE.expand(3), session_ended)
    assert loss[0].tolist() == pytest.approx([-log(0.2), -log(0.8), 0.0])
