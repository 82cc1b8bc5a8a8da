"""The loss functions, each for every event of a batch. Docstrings use the paper's symbols.

Discriminator losses are `(members, users)`, and generator losses are `(users,)`.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from recsimu.data.log import SESSION_CENSORED, SESSION_ENDED


class DiscriminatorOutput(NamedTuple):
    real: Tensor
    """log p(real k | s, a), as `(members, classes, users)`."""
    fake: Tensor
    """log p(fake k | s, a), as `(members, fake classes, users)`."""


def discriminator_unsupervised_loss(logged: DiscriminatorOutput, generated: DiscriminatorOutput) -> Tensor:
    """L_D_unsup = -log real(s, a) - log fake(s, G(s))"""
    return -logged.real.logsumexp(1) - generated.fake.logsumexp(1)


def discriminator_supervised_loss(
    logged: DiscriminatorOutput, generated: DiscriminatorOutput, y: Tensor, lam: float
) -> Tensor:
    """L_D_sup = -log p(real y | s, a) - λ log p(fake y | s, G(s))"""
    return -gather_class(logged.real, y) - lam * gather_class(generated.fake, y)


def discriminator_loss(unsupervised: Tensor, supervised: Tensor, alpha: float) -> Tensor:
    """L_D = L_D_unsup + α L_D_sup"""
    return unsupervised + alpha * supervised


def generator_unsupervised_loss(generated: DiscriminatorOutput, log_probability: Tensor | None) -> Tensor:
    """L_G_unsup = log fake(s, G(s))

    A sampled item is not differentiable. Given its `log_probability`, the result is the surrogate loss of the
    score-function estimator (REINFORCE), with the batch mean as the baseline.
    """
    log_fake = generated.fake.logsumexp(1).mean(0)
    if log_probability is None:
        return log_fake
    return (log_fake - log_fake.mean()).detach() * log_probability


def generator_loss(unsupervised: Tensor, supervised: Tensor, beta: float) -> Tensor:
    """L_G = L_G_unsup + β L_G_sup, where L_G_sup is `GeneratorOutput.supervised_loss`."""
    return unsupervised + beta * supervised


def feedback_loss(probabilities: Tensor, y: Tensor) -> Tensor:
    """-log p(y | s, a, real), from `(members, classes, users)` probabilities."""
    return -gather_class(probabilities, y).add(1e-7).log()


def session_end_loss(logits: Tensor, y: Tensor, session_ended: Tensor) -> Tensor:
    """The cross-entropy of the session end, from `(members, classes, users)` logits. It is 0 for censored events."""
    logits = gather_class(logits, y)
    targets = (session_ended == SESSION_ENDED).float().expand_as(logits)
    loss = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return loss.masked_fill(session_ended == SESSION_CENSORED, 0.0)


def gather_class(values: Tensor, y: Tensor) -> Tensor:
    """Map `(members, classes, users)` to the `(members, users)` values of class `y`, or of the only class."""
    if values.shape[1] == 1:
        return values[:, 0]
    return values.gather(1, y.expand(len(values), 1, -1))[:, 0]
