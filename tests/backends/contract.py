"""What every backend must do, for each capability that it declares.

Subclass `Contract` as `TestSomething`, set `kind`, and give it a fixture `create`: a function of
`(run_dir, learner)` that returns a new `Backend` for the `llama` model. Whatever stands in for a
server must outlive each backend, since the tests restart them. Its fixture `say` is a function that
takes the token ids of the model's next reply.
"""

import asyncio
import random
from contextlib import asynccontextmanager
from dataclasses import replace
from types import MappingProxyType

import aiohttp
import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rftkit import rft_handler
from rftkit.backends import Checkpoints, LearnerSettings
from rftkit.backends.kinds import KINDS
from rftkit.chat.formats import AUTO
from rftkit.chat.templates import chat_template_for
from rftkit.errors import RunError
from rftkit.records import Member
from rftkit.store import Store
from rftkit.training.run import run
from tests.backends import replies
from tests.support.backends import Served, plain_logprobs, plain_peft
from tests.support.real_templates import ONE_OF_EACH_FAMILY, real_model
from tests.support.training import ask, config_for

RATE = 0.01
HELLO = [{"role": "user", "content": "Hi"}]


@asynccontextmanager
async def started(backend, chat_format=AUTO):
    try:
        async with aiohttp.ClientSession() as session:
            yield Served(None, backend, await backend.start(chat_format), session)
    finally:
        await backend.close()


async def a_batch(server):
    """Two groups of replies of unequal lengths, none of which is at its group's mean."""

    async def group(prompt):
        calls = (server.turn(prompt, max_tokens=size, logprobs=True) for size in (3, 5, 8))
        turns = await asyncio.gather(*calls)
        return [Member([turn], reward) for turn, reward in zip(turns, (0, 1, 3), strict=True)]

    return [await group("Hi"), await group("Name a colour")]


async def fingerprint(server, step):
    """The logprobs of a greedy reply, which tell one step's weights from another's."""
    policy = await server.driver.policy(step)
    return (await server.turn(HELLO, model=policy.model, temperature=0)).logprobs


def weights_of(run_dir, step):
    return load_file(Checkpoints(run_dir).open(step) / "adapter_model.safetensors")


def same_weights(ours, theirs, tolerance=1e-6):
    assert ours, "no weights to compare"
    return ours.keys() == theirs.keys() and all(
        (ours[name] - theirs[name]).abs().max() <= tolerance for name in ours
    )


@rft_handler
async def noisy(payload):
    await ask(payload["prompt"])
    return {"reward": random.random()}


class Contract:
    kind = None
    """A key of `KINDS`, or None for an `art.Backend` of the user's own."""
    lacks = MappingProxyType({})
    """The capabilities of its kind that its settings turn off."""

    @property
    def keeps_adapters(self):
        return bool(self.kind) and KINDS[self.kind].capabilities.keeps_adapters

    @pytest.fixture
    def start(self, create, tmp_path):
        return lambda run="run", **learner: started(
            create(tmp_path / run, LearnerSettings(**learner))
        )

    @pytest.fixture
    def llama(self, request, llama):
        """For a test that takes a `family`, a model with that template takes its place."""
        if "family" in request.fixturenames:
            return request.getfixturevalue("model_of_the_family")
        return llama

    @pytest.fixture
    def model_of_the_family(self, family, tmp_path):
        return real_model(family, tmp_path)

    @pytest.mark.parametrize("family", [*ONE_OF_EACH_FAMILY, "olmo3_think"])
    async def test_the_agent_gets_the_same_message_for_the_same_tokens(
        self, start, say, family, llama, tmp_path
    ):
        template = chat_template_for(AutoTokenizer.from_pretrained(llama))
        async with start() as server, replies.agent_of(server, tmp_path) as ask_with:
            for case in replies.cases_of(family, template):
                say(case.tokens)
                prompt, message = await ask_with(case)
                assert message == case.message, f"{case.name}: {message} for {case.message}"
                assert prompt == case.prompt, f"{case.name}: {template.tokenizer.decode(prompt)!r}"

    async def test_it_registers_and_samples_with_exact_ids(self, start, llama):
        async with start() as server:
            turn = await server.turn(HELLO, logprobs=True, return_token_ids=True)
        assert server.policy.step == 0
        text = AutoTokenizer.from_pretrained(llama).decode(turn.prompt_token_ids)
        assert "Hi" in text
        assert len(turn.logprobs) == len(turn.token_ids) > 0
        expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(llama), turn)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        if self.kind:
            expected = replace(KINDS[self.kind].capabilities, **self.lacks)
            assert server.driver.capabilities == expected

    async def test_it_trains_and_serves_the_new_step(self, start, llama, tmp_path):
        async with start() as server:
            before, batch = await fingerprint(server, 0), await a_batch(server)
            update = await server.train(batch, RATE)
            turn = await server.turn(HELLO)
            assert await fingerprint(server, 1) != pytest.approx(before, abs=0.01)
        assert update.policy.step == 1
        assert update.trained_tokens == sum(len(m.turns[0].token_ids) for g in batch for m in g)
        assert update.metrics.get("optimizer_steps", 1) == 1
        if self.keeps_adapters:
            tuned = plain_peft(llama, Checkpoints(tmp_path / "run").open(1))
            assert turn.logprobs == pytest.approx(plain_logprobs(tuned, turn).tolist(), abs=1e-3)
            # These start at zero, and Adam's first step moves a weight by the learning rate.
            ups = [w for name, w in weights_of(tmp_path / "run", 1).items() if "lora_B" in name]
            assert max(w.abs().max().item() for w in ups) == pytest.approx(RATE, rel=0.01)

    async def test_it_trains_on_stale_turns_while_it_serves_their_step(self, start):
        async with start() as server:
            if not server.driver.capabilities.serves_while_training:
                pytest.skip("It does not say that it serves while it trains.")
            before, stale = await fingerprint(server, 0), await a_batch(server)
            _, during = await asyncio.gather(
                server.train(await a_batch(server), RATE), server.turn(HELLO, temperature=0)
            )
            assert during.logprobs == pytest.approx(before, abs=1e-3)
            update = await server.train([stale[0], (await a_batch(server))[0]], RATE)
            assert await fingerprint(server, 0) == pytest.approx(before, abs=1e-3)
        assert update.policy.step == 2

    async def test_it_resumes(self, start, tmp_path):
        async with start() as server:
            first = await a_batch(server)
            await server.train(first, RATE)
            before = await fingerprint(server, 1)
        async with start() as server:
            assert server.policy.step == 1
            assert await fingerprint(server, 1) == pytest.approx(before, abs=1e-3)
            second = await a_batch(server)
            assert (await server.train(second, RATE)).policy.step == 2
        if self.keeps_adapters and server.driver.capabilities.restores_optimizer:
            async with start("straight") as server:
                await server.train(first, RATE)
                await server.train(second, RATE)
            assert same_weights(*(weights_of(tmp_path / run, 2) for run in ("run", "straight")))

    async def test_it_prunes(self, start, tmp_path):
        async with start() as server:
            updates = [await server.train(await a_batch(server), RATE) for _ in range(3)]
            kept = await fingerprint(server, 1)
            await server.driver.prune({1, 3})
            assert await fingerprint(server, 1) == pytest.approx(kept, abs=1e-3)
            request = {"model": updates[1].policy.model, "messages": HELLO, "max_tokens": 1}
            assert (await server.post(request))[0] >= 400
            assert (await server.train(await a_batch(server), RATE)).policy.step == 4
        if self.keeps_adapters:
            assert Checkpoints(tmp_path / "run").steps() == [1, 3, 4]

    async def test_the_kl_reference_survives_pruning_and_a_restart(self, start):
        async with start(kl_penalty=0.1) as server:
            first = await server.train(await a_batch(server), RATE)
            await server.driver.prune({1})
        async with start(kl_penalty=0.1) as server:
            second = await server.train(await a_batch(server), RATE)
        assert abs(first.metrics["kl"]) < 1e-4 < abs(second.metrics["kl"])

    async def test_it_starts_from_an_adapter(self, start, tmp_path):
        if not self.keeps_adapters:
            pytest.skip("It refuses train.init_adapter.")
        async with start() as server:
            await server.train(await a_batch(server), RATE)
            tuned = await fingerprint(server, 1)
        adapter = str(Checkpoints(tmp_path / "run").path(1))
        async with start("next", init_adapter=adapter, kl_penalty=0.1) as server:
            assert await fingerprint(server, 0) == pytest.approx(tuned, abs=1e-3)
            update = await server.train(await a_batch(server), RATE)
        assert abs(update.metrics["kl"]) < 1e-4

    async def test_a_run_killed_between_an_update_and_its_record_goes_on(
        self, create, llama, tmp_path, monkeypatch
    ):
        train = {"steps": 3, "group_size": 2, "learning_rate": RATE}
        config = config_for(
            tmp_path, "a", "v", model=llama, train=train, sampling={"max_tokens": 4}
        )
        folder, add_step = tmp_path / "run", Store.add_step

        async def dying(store, step, consumed):
            if step.step == 2:
                raise RunError("killed")
            await add_step(store, step, consumed)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "add_step", dying)
            with pytest.raises(RunError, match="killed"):
                await run(config, folder, create(folder, config.train), noisy)
        summary = await run(config, folder, create(folder, config.train), noisy)

        assert [step.policy_step for step in summary.steps] == [1, 2, 3]
        with Store.read(folder) as store:
            assert len(list(store.rollouts(split="train"))) == 6
        if self.keeps_adapters:
            assert (folder / "latest").resolve().name == "0003"
            assert (folder / "best" / "adapter_model.safetensors").is_file()
