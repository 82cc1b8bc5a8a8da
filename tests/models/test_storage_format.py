"""The keys of format 2. Changing one needs a new format and a migration, not an edit of these lists."""

import json
from dataclasses import fields

import numpy as np
import pytest
import safetensors.numpy

import recsimu
from recsimu.data.log import FeedbackLabels
from recsimu.data.log_statistics import LogStatistics
from recsimu.features.config import EncoderConfig
from recsimu.models.bundle import FEEDBACK_LABEL_KEYS, LOG_STATISTICS_KEYS
from recsimu.models.config import GeneratorConfig, SessionEndConfig
from recsimu.models.discriminator import GANConfig
from recsimu.models.gate_clipper import GateClipperConfig
from recsimu.models.gru_gan import GRUGANConfig
from recsimu.storage import migrations
from recsimu.worlds.catalog import WORLDS


def add_prefixes(prefixes, keys):
    return {f"{prefix}.{key}" for prefix in prefixes.split() for key in keys}


LINEAR = {"weight", "bias"}
TOWER = add_prefixes("input_layer output_layer", LINEAR)
GRU_ENCODER = add_prefixes("encoder.feedback_layer", LINEAR) | add_prefixes(
    "encoder.gru", {"weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"}
)
DISCRIMINATOR_KEYS = {
    "gan": add_prefixes("user_tower item_tower", TOWER)
    | add_prefixes("drift_layer exposure_layer state_layer cross_feature_layer base_probability_layer", LINEAR)
    | add_prefixes("gate_head adversarial_head", LINEAR)
    | {"logit_scale", "position_bias", "gate_clipper.gate_statistics", "gate_clipper.repeat_threshold"},
    "gru_gan": GRU_ENCODER | add_prefixes("action_encoder.0 head.0 head.2", LINEAR),
}
GENERATOR_KEYS = {
    "gan": add_prefixes("user_tower item_tower", TOWER) | {"exploration"},
    "gru_gan": GRU_ENCODER | add_prefixes("decoder.0 decoder.2", LINEAR),
}
SESSION_END_KEYS = add_prefixes("network", TOWER) | {"input_moments"}
METADATA_KEYS = {"model", "encoder", "settings", "classes", "log_statistics", "reading", "titles", "item_feature_names"}
METADATA_KEYS |= {"context", "user_feature_names"}
SELECTION_KEYS = {
    "gan": add_prefixes("selection.simulation selection.serving", {"coefficients", "uncertainty"})
    | {"selection.sample_uncertainty"},
    "gru_gan": set(),
}
# Format 2 has the hyperparameter keys that the migration writes.
MIGRATED_MODELS = {"gan": migrations.FORMAT_1_DEFAULT_MODEL, "gru_gan": migrations.FORMAT_1_PAPER_MODEL}


def list_nested_keys(mapping):
    return {key: list_nested_keys(value) if isinstance(value, dict) else None for key, value in mapping.items()}


@pytest.fixture(scope="module")
def session_log():
    return WORLDS["leaving"](seed=0, items=50).log(60, steps=30)


@pytest.mark.parametrize("model", ["gan", "gru_gan"])
def test_stored_keys_are_stable(session_log, tmp_path, model):
    recsimu.fit(session_log, model=model, members=1, n=3, passes=0.1).save(tmp_path)
    arrays = safetensors.numpy.load_file(tmp_path / "arrays.safetensors")
    assert {key for key in arrays if not key.startswith("users.")} == (
        {"items.embeddings", "items.counts", "items.reward_totals", "exposure.users", "exposure.items"}
        | add_prefixes("model.discriminator", DISCRIMINATOR_KEYS[model])
        | add_prefixes("model.generator", GENERATOR_KEYS[model])
        | add_prefixes("model.session_end", SESSION_END_KEYS)
        | SELECTION_KEYS[model]
    )
    metadata = json.loads((tmp_path / "simulator.json").read_text())
    assert metadata.keys() == METADATA_KEYS | {
        "outcomes",
        "outcome_model",
        "selection",
        "error_model",
        "format",
        "examples",
        "sha256",
    }
    assert metadata["error_model"].keys() == migrations.FORMAT_1_ERROR_MODEL.keys()
    assert (metadata["format"], metadata["model"]["name"]) == (2, model)
    assert list_nested_keys(metadata["model"]) == list_nested_keys(MIGRATED_MODELS[model])
    assert metadata["encoder"].keys() == migrations.FORMAT_1_ENCODER.keys()
    assert metadata["classes"].keys() == {"names", "rewards", "negative"}
    assert metadata["log_statistics"].keys() == {
        *migrations.FORMAT_1_STATISTICS_KEYS.values(),
        *migrations.FORMAT_1_STATISTICS_DEFAULTS,
    }


@pytest.mark.parametrize(
    ("record_class", "storage_keys"), [(FeedbackLabels, FEEDBACK_LABEL_KEYS), (LogStatistics, LOG_STATISTICS_KEYS)]
)
def test_key_tables_cover_every_field(record_class, storage_keys):
    assert storage_keys.keys() == {field.name for field in fields(record_class)}


@pytest.fixture
def change_defaults():
    """Yield a function that changes the defaults of a config class until the end of the test."""
    originals = []

    def set_defaults(config_class, **defaults):
        originals.append((config_class, {name: config_class.model_fields[name].default for name in defaults}))
        for name, default in defaults.items():
            config_class.model_fields[name].default = default
        config_class.model_rebuild(force=True)

    yield set_defaults
    for config_class, defaults in list(originals):
        set_defaults(config_class, **defaults)


@pytest.mark.parametrize("model", ["gan", "gru_gan"])
def test_changed_defaults_do_not_affect_a_saved_model(session_log, tmp_path, change_defaults, model):
    def fit_simulator():
        return recsimu.fit(session_log, model=model, members=1, n=3, passes=0.5, device="cpu")

    original = fit_simulator()
    original.save(tmp_path)
    expected_probabilities = original.predict_proba(session_log)
    expected_sample = recsimu.sample(original, users=50, steps=10)

    change_defaults(EncoderConfig, decays=(0.1, 0.5), prior_event_count=3.0)
    change_defaults(GANConfig, rank=4, generator=GeneratorConfig(logit_offset=0.0, decays=(0.1, 0.2, 0.3)))
    change_defaults(GANConfig, gate_clipper=GateClipperConfig(bin_count=3))
    change_defaults(GRUGANConfig, hidden_dim=8, session_end=SessionEndConfig(logit_offset=0.0))
    assert not np.allclose(fit_simulator().predict_proba(session_log), expected_probabilities, atol=1e-3)

    loaded = recsimu.load_simulator(tmp_path)
    np.testing.assert_array_equal(loaded.predict_proba(session_log), expected_probabilities)
    assert recsimu.sample(loaded, users=50, steps=10) == expected_sample


def test_model_options_set_the_layer_sizes_of_a_loaded_model(session_log, tmp_path):
    options = {"rank": 24, "generator": {"rank": 5}, "session_end": {"hidden_dim": 7}}
    recsimu.fit(session_log, members=1, passes=0.1, model_options=options).save(tmp_path)
    model = recsimu.load_simulator(tmp_path).fitted.model
    assert model.discriminator.item_tower.output_dim == 24 + len(session_log.classes) - 1
    assert model.generator.item_tower.output_dim == 5 + 1
    assert model.session_end.network.hidden_dim == 7
