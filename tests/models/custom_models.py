"""Response models from outside the package, for the tests of the extension point."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from scripts import load_example
from torch import nn

from recsimu.models.registry import MODELS, register_model
from recsimu.models.response_model import ResponseModel

CUSTOM_MODEL_NAMES = ("attention", "adversarial_mlp")


@contextmanager
def register_custom_models():
    """Register the example and a model with dropout and an adversarial head. Yield the example's module."""

    # A local class is pickled by value, so a worker does not have to import this file.
    class AdversarialMLP(ResponseModel):
        has_adversarial_head = True

        def __init__(self, dimensions, config):
            super().__init__(dimensions, config)
            self.user_layer = nn.Linear(dimensions.profile_dim, dimensions.item_dim)
            self.head = nn.Sequential(
                nn.Linear(dimensions.item_dim + dimensions.cross_feature_dim, 32),
                nn.ReLU(),
                nn.Dropout(0.1),
                nn.Linear(32, dimensions.output_dim),
            )

        def forward(self, inputs):
            match = self.user_layer(inputs.profile)[:, None] * inputs.candidate_items
            return self.head(torch.cat([match, inputs.cross_features], 2))

    with patch.dict(MODELS._entries):
        register_model("adversarial_mlp", AdversarialMLP)
        yield load_example("attention_model")
