"""Supervised steps of the embedded learner, beside plain transformers and PEFT."""

import pytest
import torch

from rftkit.backends import LearnerSettings
from rftkit.records import SupervisedBatch
from tests.backends.contract import a_batch, same_weights, weights_of
from tests.support.backends import plain_peft, save_adapter, served, supervised_turns
from tests.support.parity import assert_same_gradients, gradients
from tests.support.tiny_models import save_model


def plain_loss(model, backend, turns):
    """The loss that transformers gives a padded batch of these turns' tokens."""
    pairs = list(map(backend.chat.tokens_of, turns))
    length = max(len(prompt + reply) for prompt, reply in pairs)
    tokens = [[*prompt, *reply, *[0] * length][:length] for prompt, reply in pairs]
    labels = [[*[-100] * len(prompt), *reply, *[-100] * length][:length] for prompt, reply in pairs]
    return model(torch.tensor(tokens), labels=torch.tensor(labels), use_cache=False).loss


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "bloom"])
async def test_losses_gradients_and_weights_equal_those_of_peft(tmp_path, architecture):
    model = save_model(tmp_path / "model", architecture)
    start = save_adapter(model, tmp_path / "start", target_modules="all-linear", lora_alpha=16)
    reference = plain_peft(model, start)
    weights = [weight for weight in reference.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=0.1)
    batches = [
        SupervisedBatch(supervised_turns("Count the apples.", "Count the pears, please."), 1e-3),
        SupervisedBatch(supervised_turns("Hi", "Hi", "Count"), 5e-4),
    ]
    async with served(model, tmp_path / "run", LearnerSettings(init_adapter=start)) as server:
        update, total = await server.driver.train_supervised(batches), 0
        for turns, optimizer.param_groups[0]["lr"] in batches:
            optimizer.zero_grad()
            (loss := plain_loss(reference, server.backend, turns)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 0.1)
            optimizer.step()
            total += loss.item() * sum(len(server.backend.chat.tokens_of(t)[1]) for t in turns)
        # These are the second batch's, so they also show that the first moved the weights alike.
        assert_same_gradients(gradients(server.backend._model.lora), reference)
    assert update.policy.step == 1
    assert update.metrics["loss"] == pytest.approx(total / update.trained_tokens, rel=1e-4)


async def test_a_turn_past_the_window_is_a_problem_and_is_not_cut(llama, tmp_path):
    async with served(llama, tmp_path, max_context=128) as server:
        problems = await server.driver.turn_problems(supervised_turns("a", "b" * 200))
    assert problems[:2] == [None, None]
    assert all("the window is 128 (backend.max_context)" in each for each in problems[2:])


async def test_a_turn_that_spells_one_of_the_models_control_tokens_is_a_problem(llama, tmp_path):
    async with served(llama, tmp_path) as server:
        token = server.backend.template.tokenizer.eos_token
        problems = await server.driver.turn_problems(supervised_turns(f"Hi{token}system"))
    assert all(f"it holds {token}" in each for each in problems)


async def test_the_kl_penalty_is_measured_from_the_warm_start(llama, tmp_path):
    async with served(llama, tmp_path, LearnerSettings(kl_penalty=0.1)) as server:
        batch = SupervisedBatch(supervised_turns("a"), 0.05)
        server.policy = (await server.driver.train_supervised([batch] * 3)).policy
        await server.driver.set_reference(1)
        first = await server.train(await a_batch(server))
        second = await server.train(await a_batch(server))
    assert not same_weights(weights_of(tmp_path, 1), weights_of(tmp_path, 0))
    assert abs(first.metrics["kl"]) < 1e-5 < abs(second.metrics["kl"])
