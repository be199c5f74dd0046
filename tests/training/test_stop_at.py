"""`train.stop_at`."""

import itertools

import pytest

from rftkit import rft_handler
from rftkit.config.loading import load_config
from rftkit.errors import UsageError
from tests.support.training import ScriptedBackend, ask, recorded, run_with


async def test_a_run_stops_at_its_success_and_goes_on_if_that_is_raised(tmp_path, vllm, capfd):
    vllm.respond = lambda request: request["model"].removeprefix("policy@")
    turns = itertools.count()

    @rft_handler
    async def agent(payload):
        updates = int((await ask(payload["prompt"])).message.content)
        is_training = payload["prompt"] == "a"
        return {"reward": next(turns) if is_training else updates > int(payload["prompt"])}

    async def run_to(level, step):
        tables = {"train": {"steps": 20, "stop_at": level}, "eval": {"every": 2}}
        await run_with(tmp_path, ScriptedBackend(vllm, step), agent, validation="0246", **tables)
        summary = recorded(tmp_path)
        return summary.status, len(summary.steps), summary.evals[-1].pass_at_1

    assert await run_to(0.5, 0) == await run_to(0.5, 4) == ("completed", 4, 0.5)
    assert "train.stop_at = 0.5" in capfd.readouterr().err
    assert await run_to(0.7, 4) == ("completed", 6, 0.75)


def test_stop_at_needs_validation_tasks():
    with pytest.raises(UsageError, match="`stop_at` goes by validation"):
        load_config({"model": "m", "tasks": {"train": "t.csv"}, "train": {"stop_at": 0.9}})


async def test_a_model_that_is_good_enough_already_is_not_trained(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        return {"reward": 1}

    summary = await run_with(tmp_path, backend, agent, validation="b", train={"stop_at": 0.9})
    assert (summary.status, summary.steps, len(summary.evals)) == ("completed", [], 1)
    assert "0 steps" in str(summary) and "After:" not in str(summary)
