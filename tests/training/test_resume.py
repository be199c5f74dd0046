"""The same command on the same folder."""

import asyncio
import json

import pytest

from rftkit import rft_handler
from rftkit.backends import Capabilities, Checkpoints
from rftkit.errors import RunError, UsageError
from tests.support.fake_vllm import Reply
from tests.support.runtime import until
from tests.support.training import (
    CheckpointingBackend,
    ask,
    recorded,
    run_with,
    trajectories,
    varied,
)

PROMPTS = list("abcdef")


@pytest.fixture
def go(tmp_path, vllm):
    """Runs with a new backend, as a new process would. The latest is `go.backend`."""

    async def go(handler=None, prompts=PROMPTS, kind=CheckpointingBackend, tables=None, **train):
        go.backend = kind(vllm, tmp_path / "run")
        train = {"groups_per_step": 2, "group_size": 2, **train}
        handler = handler or varied()
        return await run_with(tmp_path, go.backend, handler, *prompts, train=train, **tables or {})

    return go


async def test_raising_steps_extends_a_run_with_its_weights_and_task_order(go, tmp_path, vllm):
    first = await go(steps=2)
    assert (await go(steps=2)).steps == first.steps
    assert len(vllm.requests) == 8

    extended = await go(steps=4, learning_rate=0.5)
    assert extended.steps[:2] == first.steps
    assert [r["model"] for r in vllm.requests[8:]] == ["policy@2"] * 4 + ["policy@3"] * 4
    assert [t.turns[0].policy_step for t in trajectories(tmp_path)] == sorted([0, 1, 2, 3] * 4)

    resumed = go.backend.weights
    (tmp_path / "run").rename(tmp_path / "earlier")
    await go(steps=4)
    assert resumed == go.backend.weights


@pytest.mark.parametrize("staleness", [0, 2])
async def test_a_run_stopped_while_collecting_reuses_finished_rollouts(go, tmp_path, staleness):
    started = []

    async def hang_after_five(prompt):
        started.append(prompt)
        if len(started) > 5:
            await asyncio.Event().wait()

    def finished():
        return [t.rollout.id for t in trajectories(tmp_path) if t.rollout.rewards]

    run = asyncio.create_task(go(varied(hang_after_five), epochs=1, max_staleness=staleness))
    await until(lambda: len(started) > 5 and len(finished()) == 5)
    run.cancel()
    await asyncio.wait([run])
    assert recorded(tmp_path).status == "stopped"
    assert all(t.rollout.ended_at for t in trajectories(tmp_path) if t.turns)

    await go(epochs=1, max_staleness=staleness)
    assert sorted(go.backend.weights) == PROMPTS
    assert finished() == [t.rollout.id for t in trajectories(tmp_path) if t.rollout.consumed]
    assert len(finished()) == 12


class DiesAfterCheckpoint(CheckpointingBackend):
    async def train(self, groups, learning_rate):
        update = await super().train(groups, learning_rate)
        if self.step == 2:
            raise RunError("gone")
        return update


async def test_a_checkpoint_that_no_step_recorded_is_made_again_from_its_rollouts(go, vllm):
    with pytest.raises(RunError, match="gone"):
        await go(kind=DiesAfterCheckpoint, epochs=1)
    summary = await go(epochs=1)

    assert sorted(go.backend.weights) == PROMPTS
    assert [step.policy_step for step in summary.steps] == [1, 2, 3]
    assert len(vllm.requests) == 12


async def test_rollouts_too_old_for_a_lowered_staleness_are_not_reused(go, tmp_path):
    with pytest.raises(RunError, match="gone"):
        await go(kind=DiesAfterCheckpoint, epochs=1, max_staleness=2)
    await go(epochs=1)

    assert sorted(go.backend.weights) == PROMPTS
    served = [{m.turns[0].policy_step for g in batch for m in g} for batch in go.backend.batches]
    assert served == [{1}, {2}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": {"model": "other"}}, "model was 'scripted' and is now 'other'"),
        ({"prompts": PROMPTS[::-1]}, "the tasks have changed"),
        ({"seed": 1}, "train.seed was 0"),
        ({"lora_rank": 4}, "train.lora_rank was 8"),
    ],
)
async def test_a_changed_model_or_data_is_refused_and_nothing_is_lost(
    go, tmp_path, change, message
):
    before = await go()
    with pytest.raises(UsageError, match=rf"{message}.*--run-dir.*train\.init_adapter"):
        await go(steps=2, **change)
    assert recorded(tmp_path) == before
    assert len((await go(steps=2)).steps) == 2


@rft_handler
async def crashing(payload):
    await ask("hi")
    raise KeyError("answer")


async def test_a_run_that_never_worked_may_change_its_tasks(go):
    with pytest.raises(RunError, match="answer"):
        await go(crashing)
    await go(prompts=["x", "y"])
    assert sorted(go.backend.weights) == ["x", "y"]


async def test_a_run_that_only_ran_out_of_tokens_may_change_its_model(go, vllm):
    vllm.respond = lambda request: Reply("Well, ", finish_reason="length")
    with pytest.raises(RunError, match="out_of_tokens"):
        await go(crashing)
    vllm.respond = lambda request: "Yes."
    (step,) = (await go(tables={"model": "other"})).steps
    assert (step.failures, step.policy_step) == ({}, 1)


async def test_a_newer_checkpoint_format_is_refused_and_left_alone(go, tmp_path):
    await go()
    manifest = tmp_path / "run" / "latest" / "rftkit.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade rftkit"):
        await go(steps=2)
    assert manifest.exists()


async def test_checkpoints_whose_store_is_gone_are_not_deleted(go, tmp_path):
    await go(steps=3)
    for path in (tmp_path / "run").glob("store.db*"):
        path.unlink()
    with pytest.raises(UsageError, match=r"0003\. Put back the store\.db"):
        await go(steps=3)
    assert Checkpoints(tmp_path / "run").steps() == [3]


async def test_missing_weights_are_never_replaced_by_new_ones(go, tmp_path):
    await go()
    Checkpoints(tmp_path / "run").keep_only(())
    for _ in range(2):
        with pytest.raises(UsageError, match=r"has recorded 1 updates|missing or damaged"):
            await go(steps=2)


async def test_only_the_latest_and_the_best_checkpoints_are_kept(go, tmp_path, vllm):
    vllm.respond = lambda request: request["model"]
    learner = varied().__wrapped__

    @rft_handler
    async def agent(payload):
        if payload["prompt"] != "held out":
            return await learner(payload)
        return {"reward": float((await ask("hi")).message.content == "policy@2")}

    await go(agent, steps=4, tables={"validation": ["held out"], "eval": {"every": 1}})
    run = tmp_path / "run"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["0002", "0004"]
    assert [(run / name).resolve().name for name in ("best", "latest")] == ["0002", "0004"]


@pytest.mark.parametrize(("name", "problem"), [("none", "is not a folder"), (".", "has no adap")])
async def test_a_bad_init_adapter_is_refused_before_the_model_loads(go, tmp_path, name, problem):
    with pytest.raises(UsageError, match=rf"train\.init_adapter names .*, which {problem}"):
        await go(init_adapter=str(tmp_path / name))
    assert not go.backend.checkpoints.steps()


async def test_a_backend_that_may_lose_its_optimiser_says_so_on_resuming(go, capsys):
    class Forgetful(CheckpointingBackend):
        capabilities = Capabilities(restores_optimizer=False)

    await go(kind=Forgetful)
    assert "optimiser" not in capsys.readouterr().err
    await go(kind=Forgetful, steps=2)
    assert "the optimiser starts afresh" in capsys.readouterr().err
