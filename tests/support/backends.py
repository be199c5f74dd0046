"""An embedded backend in the test's own process, and plain PEFT to compare it with."""

from collections import deque
from contextlib import asynccontextmanager

import aiohttp
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.backends.embedded.backend import EmbeddedBackend
from rftkit.backends.embedded.driver import EmbeddedDriver
from rftkit.backends.embedded.sampling.engine_sampler import EngineSampler
from rftkit.backends.serving.sampler import Drawn
from rftkit.records import SupervisedTurn, Turn


class Served:
    def __init__(self, backend, driver, serving, session):
        self.backend, self.driver, self.serving, self._session = backend, driver, serving, session
        self.policy = serving.policy

    async def post(self, body, headers=None):
        async with self._session.post(
            f"{self.serving.base_url}/chat/completions",
            json=body,
            headers={"Authorization": f"Bearer {self.serving.api_key}", **(headers or {})},
        ) as reply:
            return reply.status, await reply.json()

    async def turn(self, messages, *, key=None, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = {"model": self.policy.model, "messages": messages, "max_tokens": 8, **fields}
        status, reply = await self.post(request, key and {"X-Rftkit-Sample-Key": key})
        assert status == 200, reply
        choice = reply["choices"][0]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        ids = reply["prompt_token_ids"], choice["token_ids"]
        return Turn(request, reply, *ids, logprobs, self.policy.step, 1e9, 1e9)

    async def train(self, groups, learning_rate=0.01):
        update = await self.driver.train(groups, learning_rate)
        self.policy = update.policy
        return update


@asynccontextmanager
async def served(model, run_dir, learner=None, **settings):
    learner = learner or LearnerSettings()
    settings = BackendSettings(**{"threads": 1, "device": "cpu", **settings})
    backend = EmbeddedBackend(run_dir, settings, learner)
    driver = EmbeddedDriver(backend, model, learner, run_dir, settings.capabilities)
    try:
        async with aiohttp.ClientSession() as session:
            yield Served(backend, driver, await driver.start(), session)
    finally:
        await driver.close()


def scripted_engine(monkeypatch):
    """Returns a function that takes the token ids of the embedded engine's next reply."""
    script, draw = deque(), EngineSampler.draw

    async def scripted(sampler, job):
        if not script:
            return await draw(sampler, job)
        tokens = script.popleft()[: job.max_tokens]
        return Drawn(tokens, [0.0] * len(tokens))

    monkeypatch.setattr(EngineSampler, "draw", scripted)
    return script.append


def plain_peft(model, adapter):
    base = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    return PeftModel.from_pretrained(base, adapter, is_trainable=True, torch_device="cpu").eval()


def save_adapter(model, folder, **options):
    """An adapter as PEFT makes it, by default on q and v alone, with weights that are not zero."""
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, turn):
    tokens = torch.tensor([turn.prompt_token_ids + turn.token_ids])
    logits = model(tokens, use_cache=False).logits[0, len(turn.prompt_token_ids) - 1 : -1]
    logprobs = (logits / (turn.request.get("temperature") or 1)).log_softmax(-1)
    return logprobs[range(len(logits)), turn.token_ids]


def reply_of(turn):
    return turn.response["choices"][0]["message"]


def supervised_turns(*prompts):
    """Both replies of a short conversation for each prompt, all under one system message."""
    turns = []
    for prompt in prompts:
        texts = {"system": "Be brief.", "user": prompt, "assistant": "Four."}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        messages += [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes."}]
        turns += [SupervisedTurn(messages[:at], None, {}, messages[at]) for at in (2, 4)]
    return turns
