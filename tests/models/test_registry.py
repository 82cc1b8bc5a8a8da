"""Registration, option validation, and the defaults that a custom response model gets."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from custom_models import register_custom_models
from torch import nn

import recsimu
from recsimu.errors import InputError
from recsimu.models.registry import register_model
from recsimu.models.response_model import ResponseModel


@pytest.fixture
def attention_example():
    with register_custom_models() as module:
        yield module


@pytest.fixture
def small_log(log):
    return log.select_users(np.arange(40))


def test_the_attention_example_predicts_held_out_events(attention_example, log):
    assert attention_example.main(log, members=1, passes=3) > 0.7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "transformer"}, "No response model is registered as 'transformer'.*gan, gru_gan"),
        ({"model_options": {"ranks": 4}}, r"model_options\.ranks: extra inputs"),
        ({"model_options": {"generator": {"rank": 0}}}, r"model_options\.generator\.rank: input should be greater"),
        ({"paper": True, "model_options": {"rank": 4}}, r"'gru_gan'.*model_options\.rank"),
    ],
)
def test_an_unknown_model_or_invalid_option_is_rejected(small_log, settings, message):
    with pytest.raises(InputError, match=message):
        recsimu.fit(small_log, **settings)


def test_a_plain_torch_module_cannot_be_registered():
    with pytest.raises(InputError, match="subclass of ResponseModel"):
        register_model("linear", nn.Linear)


@pytest.mark.usefixtures("attention_example")
def test_a_wrong_output_shape_is_reported(small_log):
    class WrongShape(ResponseModel):
        def forward(self, inputs):
            return inputs.profile

    register_model("wrong_shape", WrongShape)
    with pytest.raises(
        InputError, match=r"WrongShape\.forward returned the shape .* \(users, candidates, output_dim\)"
    ):
        recsimu.fit(small_log, model="wrong_shape", passes=0.1)


def test_loading_an_unregistered_model_explains_how_to_register_it(small_log, tmp_path):
    with register_custom_models():
        recsimu.fit(small_log, model="attention", members=1, passes=0.1).save(tmp_path)
    with pytest.raises(InputError, match=r"registered as 'attention'.*--plugin"):
        recsimu.load_simulator(tmp_path)


@pytest.mark.usefixtures("attention_example")
def test_a_pickled_bundle_registers_its_model_in_a_new_process(small_log):
    from ray import cloudpickle

    bundle = recsimu.fit(small_log, model="attention", model_options={"dim": 5}, members=1, passes=0.1).fitted
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).model.config.dim)"
    result = subprocess.run(
        [sys.executable, "-c", program], input=cloudpickle.dumps(bundle), capture_output=True, timeout=120
    )
    assert result.stdout.split() == [b"5"], result.stderr.decode()


@pytest.mark.usefixtures("attention_example")
def test_model_inputs_list_the_history_newest_first_and_simulation_caps_positives(small_log):
    simulator = recsimu.fit(small_log, model="attention", members=1, passes=1, n=4, device="cpu")
    vocabulary = simulator.fitted.vocabulary
    discriminator = simulator.fitted.model.discriminator
    history = [
        (vocabulary.ids[0].as_py(), vocabulary.classes.names[0]),
        (vocabulary.ids[1].as_py(), vocabulary.classes.names[2]),
    ]
    state_batch = simulator.observer.observe(vocabulary.encode([history]))
    context = discriminator.build_context(state_batch)
    candidates = state_batch.compute_candidate_features(torch.tensor([[3]]))
    recorded_inputs = []
    discriminator.networks[0].register_forward_pre_hook(lambda _, arguments: recorded_inputs.extend(arguments))

    discriminator.positive_limit.fill_(1e-4)
    probabilities = discriminator.predict_proba(replace(context, simulated=True), candidates)
    assert probabilities[0, 1:].sum().item() == pytest.approx(1e-4, rel=0.01)
    [inputs] = recorded_inputs
    table = simulator.observer.item_embeddings
    assert inputs.history_mask.tolist() == [[True, True, False, False]]
    assert inputs.history_feedback[0].nonzero().tolist() == [[0, 2], [1, 0]]
    torch.testing.assert_close(inputs.history_items[0], torch.cat([table[[2, 1]], torch.zeros_like(table[:2])]))
    torch.testing.assert_close(inputs.candidate_items[0], table[[3]])
