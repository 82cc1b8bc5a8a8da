"""A custom response model: each candidate attends to the user's recent events.

    python examples/attention_model.py events.csv
    recsimu run events.csv --plugin examples.attention_model --config attention.toml

The second command needs `model = "attention"` under `[simulator]` in attention.toml.
"""

import sys

import numpy as np
import torch
from pydantic import PositiveInt
from sklearn.metrics import roc_auc_score
from torch import nn

import recsimu
from recsimu.models.config import ModelConfig
from recsimu.models.registry import register_model
from recsimu.models.response_model import ResponseModel

MASKED_SCORE = -1e4


class AttentionConfig(ModelConfig):
    dim: PositiveInt = 16
    hidden_dim: PositiveInt = 32


class AttentionModel(ResponseModel):
    config_class = AttentionConfig

    def __init__(self, dimensions, config):
        super().__init__(dimensions, config)
        self.event_layer = nn.Linear(dimensions.item_dim + dimensions.class_count, config.dim)
        self.lag_embeddings = nn.Parameter(torch.zeros(dimensions.step_count, config.dim))
        self.item_layer = nn.Linear(dimensions.item_dim, config.dim)
        self.user_layer = nn.Linear(dimensions.profile_dim, config.dim)
        self.head = nn.Sequential(
            nn.Linear(2 * config.dim + dimensions.cross_feature_dim, config.hidden_dim),
            nn.ReLU(),
            nn.Linear(config.hidden_dim, dimensions.output_dim),
        )

    def forward(self, inputs):
        # (users, steps, dim)
        events = self.event_layer(torch.cat([inputs.history_items, inputs.history_feedback], 2)) + self.lag_embeddings
        # (users, candidates, dim)
        items = self.item_layer(inputs.candidate_items)
        # (users, candidates, steps)
        scores = items @ events.transpose(1, 2) / self.config.dim**0.5
        is_padding = ~inputs.history_mask[:, None]
        attention = scores.masked_fill(is_padding, MASKED_SCORE).softmax(2).masked_fill(is_padding, 0.0)

        short_term_match = (attention @ events) * items
        long_term_match = self.user_layer(inputs.profile)[:, None] * items
        return self.head(torch.cat([short_term_match, long_term_match, inputs.cross_features], 2))


register_model("attention", AttentionModel)


def main(log, **settings):
    """Fit on the first 80% of each user's events, and return the AUC of positives on the rest."""
    training_lengths = np.ceil(0.8 * np.diff(log.offsets)).astype(int)
    simulator = recsimu.fit(log.select_users(np.arange(log.users), training_lengths), model="attention", **settings)
    is_held_out = log.get_event_positions() >= training_lengths[log.get_event_users()]
    positive_probabilities = simulator.predict_proba(log, is_held_out)[:, log.classes.negative + 1 :].sum(1)
    return roc_auc_score(log.feedback[is_held_out] > log.classes.negative, positive_probabilities)


if __name__ == "__main__":
    print(f"Held-out AUC: {main(recsimu.read_log(sys.argv[1])):.3f}")
