"""A direct implementation of the paper: float32, `nn.GRU` over each window, and none of recsimu's networks."""

import gymnasium
import numpy as np
import torch
from scipy import sparse
from scoring import get_positive_mask
from sklearn.decomposition import TruncatedSVD
from torch import nn
from torch.nn.functional import nll_loss
from workloads import HORIZON

WINDOW_LENGTH = 20
ITEM_DIM = 20
FEEDBACK_DIM = 10
HIDDEN_DIM = 128
BATCH_SIZE = 500
LEARNING_RATE = 0.001
ALPHA = 1.0
BETA = 1.0
LAMBDA = 0.3

# The discriminator's classes are real negative, real positive, fake negative and fake positive.
LABEL_COUNT = 2
REAL_CLASSES = slice(LABEL_COUNT)
FAKE_CLASSES = slice(LABEL_COUNT, None)
POSITIVE_LABEL = 1


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.feedback_layer = nn.Linear(LABEL_COUNT, FEEDBACK_DIM)
        self.gru = nn.GRU(ITEM_DIM + FEEDBACK_DIM, HIDDEN_DIM, batch_first=True)

    def forward(self, state):
        """`state` holds `(users, steps, ITEM_DIM)` embeddings and `(users, steps, LABEL_COUNT)` one-hot labels."""
        embeddings, feedback = state
        _, hidden = self.gru(torch.cat([embeddings, self.feedback_layer(feedback).tanh()], dim=2))
        return hidden.squeeze(0)


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.action_layer = nn.Sequential(nn.Linear(ITEM_DIM, HIDDEN_DIM), nn.ReLU())
        self.head = nn.Sequential(
            nn.Linear(2 * HIDDEN_DIM, HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, 2 * LABEL_COUNT)
        )

    def forward(self, encoded_state, action):
        """Return `(users, classes)` log-probabilities."""
        return self.head(torch.cat([encoded_state, self.action_layer(action)], dim=1)).log_softmax(1)


class ReferenceGAN:
    def __init__(self, log, training_mask):
        torch.manual_seed(0)
        self.rng = np.random.default_rng(0)
        is_positive = get_positive_mask(log)
        self.event_items = torch.tensor(log.item).long()
        self.event_labels = torch.tensor(is_positive).long()
        self.event_positions = torch.tensor(log.get_event_positions())
        self.events_by_label = [np.flatnonzero(training_mask & mask) for mask in (~is_positive, is_positive)]

        ratings = np.where(is_positive, 1.0, -0.3)[training_mask]
        coordinates = log.item[training_mask], log.get_event_users()[training_mask]
        matrix = sparse.csr_array((ratings, coordinates), shape=(len(log.item_ids), log.users))
        factors = TruncatedSVD(ITEM_DIM, random_state=0).fit_transform(matrix)
        self.item_embeddings = torch.tensor(np.tanh(0.5 * factors / factors.std(0)), dtype=torch.float32)

        self.discriminator = Discriminator()
        self.generator = nn.Sequential(
            Encoder(), nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, ITEM_DIM), nn.Tanh()
        )
        self.discriminator_optimizer = torch.optim.Adam(self.discriminator.parameters(), LEARNING_RATE)
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters(), LEARNING_RATE)

    def build_examples(self, events):
        """Return the state before each event, its item embedding and its label. Short histories are zero-padded."""
        events = torch.as_tensor(events)
        lags = torch.arange(WINDOW_LENGTH, 0, -1)
        window_events = (events[:, None] - lags).clamp(min=0)
        is_padding = (lags > self.event_positions[events, None])[:, :, None]
        embeddings = self.item_embeddings[self.event_items[window_events]].masked_fill_(is_padding, 0.0)
        feedback = torch.eye(LABEL_COUNT)[self.event_labels[window_events]].masked_fill_(is_padding, 0.0)
        return (embeddings, feedback), self.item_embeddings[self.event_items[events]], self.event_labels[events]

    def step(self, phase="adversarial"):
        """Train on one class-balanced batch. `phase` is "generator", "discriminator" or "adversarial"."""
        events = [self.rng.choice(label_events, BATCH_SIZE // LABEL_COUNT) for label_events in self.events_by_label]
        state, action, label = self.build_examples(np.concatenate(events))
        is_adversarial = phase == "adversarial"
        with torch.set_grad_enabled(phase != "discriminator"):
            fake_action = self.generator(state)
        if phase != "generator":
            self._update_discriminator(state, action, label, fake_action.detach(), is_adversarial)
        if phase != "discriminator":
            self._update_generator(state, action, fake_action, is_adversarial)
        return BATCH_SIZE

    def _update_discriminator(self, state, action, label, fake_action, is_adversarial):
        encoded_state = self.discriminator.encoder(state)
        real_output = self.discriminator(encoded_state, action)
        fake_output = self.discriminator(encoded_state, fake_action)
        loss = ALPHA * (nll_loss(real_output, label) + LAMBDA * nll_loss(fake_output, label + LABEL_COUNT))
        if is_adversarial:
            loss = loss - real_output[:, REAL_CLASSES].logsumexp(1).mean()
            loss = loss - fake_output[:, FAKE_CLASSES].logsumexp(1).mean()
        apply_gradients(self.discriminator_optimizer, loss)

    def _update_generator(self, state, action, fake_action, is_adversarial):
        loss = BETA * (action - fake_action).square().sum(1).mean()
        if is_adversarial:
            with torch.no_grad():
                encoded_state = self.discriminator.encoder(state)
            loss = loss + self.discriminator(encoded_state, fake_action)[:, FAKE_CLASSES].logsumexp(1).mean()
        apply_gradients(self.generator_optimizer, loss)

    @torch.inference_mode()
    def predict_proba(self, state, action):
        """Return `(users,)` probabilities of a positive, conditional on the example being real."""
        output = self.discriminator(self.discriminator.encoder(state), action)
        return output[:, REAL_CLASSES].softmax(1)[:, POSITIVE_LABEL]


def apply_gradients(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class ReferenceEnv(gymnasium.Env):
    """A single-user environment whose observation is the window of recent events."""

    def __init__(self, gan):
        self.gan = gan
        self.action_space = gymnasium.spaces.Discrete(len(gan.item_embeddings))
        self.observation_space = gymnasium.spaces.Box(-1, 1, (WINDOW_LENGTH, ITEM_DIM + LABEL_COUNT))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, _, _ = self.gan.build_examples([self.np_random.integers(len(self.gan.event_items))])
        self.step_count = 0
        return self._get_observation(), {}

    def step(self, action):
        embedding = self.gan.item_embeddings[None, action]
        label = int(self.np_random.random() < self.gan.predict_proba(self.state, embedding).item())
        event = embedding, torch.eye(LABEL_COUNT)[None, label]
        self.state = [
            torch.cat([window[:, 1:], newest[:, None]], dim=1) for window, newest in zip(self.state, event, strict=True)
        ]
        self.step_count += 1
        return self._get_observation(), float(label), False, self.step_count == HORIZON, {}

    def _get_observation(self):
        return torch.cat(self.state, dim=2)[0].numpy()
