"""Running out of memory while sampling or learning."""

import asyncio

import pytest
import torch

from rftkit import rft_handler
from rftkit.backends.embedded import runners
from rftkit.backends.embedded.model.tree_model import TreeModel
from rftkit.backends.embedded.sampling.distribution import LogProbs
from rftkit.backends.embedded.sampling.engine import Engine
from rftkit.errors import RunError
from rftkit.records import Member
from rftkit.training.run import run
from tests.backends.contract import same_weights, weights_of
from tests.support.backends import served
from tests.support.parity import collect
from tests.support.shipping import in_this_process
from tests.support.training import ask, config_for


async def test_running_out_of_memory_says_what_to_lower(llama, tmp_path, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    async with served(llama, tmp_path) as server:
        group = [Member([await server.turn("Hi")], reward) for reward in (0, 1)]
        monkeypatch.setattr(TreeModel, "states", exhausted)
        with pytest.raises(RunError, match=r"update ran out of memory\. Lower backend\.memory_gb"):
            await server.train([group])
        request = {"model": "policy@0", "messages": [{"role": "user", "content": "Ho"}]}
        status, reply = await server.post(request)
    assert status == 500
    assert "Sampling ran out of memory. Lower backend.memory_gb" in reply["error"]["message"]


def with_room_for(monkeypatch, most):
    """Passes over more tokens run out of memory, but only once a few have added their gradients."""
    states, sizes = TreeModel.states, []

    def cramped(model, batch, *rest):
        sizes.append(len(batch.tokens))
        if sizes[-1] > most and len(sizes) > 1:
            raise torch.OutOfMemoryError
        return states(model, batch, *rest)

    monkeypatch.setattr(TreeModel, "states", cramped)
    return sizes


async def test_an_update_that_runs_out_of_memory_is_repeated_in_smaller_chunks(
    llama, tmp_path, monkeypatch, caplog
):
    async with served(llama, tmp_path / "roomy") as server:
        groups = await collect(server)
        expected = (await server.train(groups)).metrics
    async with served(llama, tmp_path / "cramped") as server:
        sizes = with_room_for(monkeypatch, 60)
        found = (await server.train(groups)).metrics

    assert max(sizes) > 60
    assert "Trying chunks of 60 tokens" in caplog.text
    assert found == pytest.approx(expected, abs=1e-4)
    assert same_weights(*(weights_of(tmp_path / run, 1) for run in ("roomy", "cramped")), 1e-3)


async def test_sampling_that_runs_out_of_memory_gives_the_same_replies(
    llama, tmp_path, monkeypatch, caplog
):
    async def replies(server):
        calls = (server.turn(f"Task {n}, at some length", key=str(n)) for n in range(40))
        return [turn.token_ids for turn in await asyncio.gather(*calls)]

    def cramped(logprobs, tokens):
        if len(tokens) > 30:  # after their random numbers have been used once
            raise torch.OutOfMemoryError
        return of(logprobs, tokens)

    def together(engine, generation):
        # On a busy machine, early requests would be finished before the last had arrived.
        arrived.append(generation)
        if len(arrived) == 40:
            engine.call(lambda: [generate(engine, each) for each in arrived])

    arrived, generate = [], Engine.generate
    async with served(llama, tmp_path) as server:
        expected, of = await replies(server), LogProbs.of
        monkeypatch.setattr(LogProbs, "of", cramped)
        monkeypatch.setattr(Engine, "generate", together)
        assert await replies(server) == expected
    assert "Sampling ran out of memory. Trying passes of 30 tokens" in caplog.text


async def test_a_step_that_cannot_fit_keeps_its_rollouts(llama, tmp_path, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        calls.append(payload)
        return {"reward": len(calls)}

    calls, folder = [], tmp_path / "run"
    config = config_for(
        tmp_path,
        model=llama,
        train={"steps": 1},
        sampling={"max_tokens": 4},
        backend={"device": "cpu"},
    )
    with monkeypatch.context() as patch:
        patch.setattr(runners, "backpropagate_tree", exhausted)
        with pytest.raises(RunError, match="rollouts are kept"):
            await run(config, folder, in_this_process(config, folder), agent)
    before = len(calls)
    summary = await run(config, folder, in_this_process(config, folder), agent)
    assert summary.steps[0].policy_step == 1
    assert len(calls) == before == config.train.group_size
