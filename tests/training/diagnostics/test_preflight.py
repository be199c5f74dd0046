"""Each fault that `check` names, from an agent or a server that is broken on purpose."""

import asyncio
import itertools
import math
import tempfile

import pytest

from rftkit import rft_handler
from rftkit.training.diagnostics import preflight
from rftkit.training.diagnostics.preflight import check
from rftkit.training.diagnostics.step_time import step_seconds
from tests.support.agents import TOOLS, graded, in_this_process, in_turn, unrewarded
from tests.support.fake_llm import Error, FakeLLM
from tests.support.fake_vllm import Reply, call
from tests.support.training import ask, client, config_for


async def check_with(folder, backend, handler, /, **tables):
    config = config_for(folder, "abcd", validation="v", **tables)
    return await check(config, agent=handler, backends=lambda *_: backend)


async def test_a_healthy_agent_is_ready_and_leaves_nothing(tmp_path, backend, vllm, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    vllm.respond, backend.train_seconds = in_turn(Reply(tool_calls=[call("add")])), 0.2
    rewards = itertools.count()
    agent = graded(lambda text: next(rewards), tools=TOOLS)
    found = await check_with(tmp_path, backend, agent, train={"steps": 50, "groups_per_step": 40})

    assert (found.problems, found.warnings) == ([], [])
    assert (found.groups_with_signal, found.rollouts, found.steps) == (4, 16, 50)
    assert found.step_seconds >= 2  # ten times the groups that were tried
    assert str(found).endswith("Ready to train.")
    left = {path.name for path in tmp_path.rglob("*")}
    assert left == {"scratch", "train.jsonl", "validation.jsonl"}


async def test_an_id_for_a_prompt_is_a_problem(tmp_path, backend):
    config = config_for(tmp_path, "abcd")
    (tmp_path / "train.jsonl").write_text('{"id": "q1", "question": "Why?"}\n')
    rewards = itertools.count()
    found = await check(config, agent=graded(lambda _: next(rewards)), backends=lambda *_: backend)
    (problem,) = found.problems
    assert '`tasks.prompt_column = "question"`' in problem and problem not in found.warnings


@rft_handler
async def bypasses(payload):
    return {"reward": 1}


@rft_handler
async def waits_on_another_server(payload):
    await asyncio.Event().wait()


@rft_handler
async def forgets_its_tools(payload):
    messages = [
        {"role": "user", "content": payload["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call("add", a=1)]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    reply = await client.chat.completions.create(model="prod", messages=messages)
    return {"reward": hash(reply.id)}


@pytest.mark.parametrize(
    ("agent", "tables", "cause", "fix"),
    [
        (bypasses, {}, "no_model_call", "rftkit adapter"),
        (waits_on_another_server, {"agent": {"first_call_timeout": 0.1}}, "No model call", "Wrap"),
        (unrewarded, {}, "no_reward", 'Return {"reward"'),
        (graded(lambda text: math.nan), {}, "invalid_reward", "finite number"),
        (graded(lambda text: 0), {}, "Never solved: 4 of 4", "partial credit"),
        (graded(lambda text: 1), {}, "Always solved: 4 of 4", "harder"),
        (forgets_its_tools, {}, "never sees the tools", "Pass `tools`"),
    ],
)
async def test_a_broken_agent(tmp_path, backend, agent, tables, cause, fix):
    found = await check_with(tmp_path, backend, agent, **tables)
    (problem,) = found.problems
    assert cause in problem and fix in problem
    assert str(found).endswith("Not ready to train.")


@pytest.fixture
def varied():
    rewards = itertools.count()
    return lambda **options: graded(lambda text: next(rewards), **options)


async def test_an_agent_that_allows_too_few_tokens(tmp_path, backend, varied):
    (warning,) = (await check_with(tmp_path, backend, varied(max_tokens=3))).warnings
    assert "cut off: 16 of 16" in warning and "sampling.max_tokens" in warning
    without_signal = graded(lambda text: 0, max_tokens=3)
    assert warning in (await check_with(tmp_path, backend, without_signal)).problems


async def test_malformed_calls_are_shown(tmp_path, backend, vllm, varied):
    vllm.respond = in_turn(Reply(tool_calls=[call("add", '{"a": "unfinis')]))
    (problem,) = (await check_with(tmp_path, backend, varied(tools=TOOLS))).problems
    assert "malformed: 16 of 16" in problem and "unfinis" in problem


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_server_that_drops_tools(tmp_path, backend, vllm, varied, trusted):
    """Unless the backend vouches for its server, the gateway notices and mends it."""
    vllm.native_tools, backend.is_ours = False, trusted
    found = await check_with(tmp_path, backend, varied(tools=TOOLS))
    assert ["same prompt with them as without" in text for text in found.problems] == [
        True
    ] * trusted
    assert "No reply calls a tool" in found.warnings[0]


async def test_a_rare_failure_is_only_a_warning(tmp_path, backend):
    calls = itertools.count()
    found = await check_with(tmp_path, backend, graded(lambda text: 1 / next(calls)))
    assert not found.problems
    assert "ZeroDivisionError" in found.warnings[0]


async def test_a_judge_that_is_down(tmp_path, backend, vllm):
    vllm.respond = in_turn("a", "bb", "ccc")
    with FakeLLM() as llm:
        llm.always = Error(500)
        judge = {"model": llm.model, "api_base": llm.url, "retries": 0}
        found = await check_with(tmp_path, backend, unrewarded, judge=judge)
    assert "left 4 groups unscored" in found.problems[0]


@pytest.mark.parametrize("broken", [False, True])
async def test_a_sampler_that_disagrees_with_the_learner(tmp_path, monkeypatch, broken):
    from rftkit.backends.serving.server import ChatServer
    from tests.support.tiny_models import save_model

    honest = ChatServer._completion

    def misreporting(*arguments):
        completion = honest(*arguments)
        completion["choices"][0]["logprobs"]["content"][0]["logprob"] -= 2 * broken
        return completion

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        return {"reward": 0}  # the learner is tried even without signal

    monkeypatch.setattr(ChatServer, "_completion", misreporting)
    model = save_model(tmp_path / "model")
    config = config_for(
        tmp_path, model=model, sampling={"max_tokens": 4}, backend={"device": "cpu"}
    )
    found = await check(config, 1, agent=agent, backends=in_this_process)
    assert found.metrics["logprob_gap_max"] == pytest.approx(2 * broken, abs=1e-3)
    assert any("sampler and the learner disagree" in text for text in found.problems) == broken


async def test_warming_up_and_waiting_side_by_side_are_not_scaled_to_the_step(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        return {"reward": next(rewards)}

    rewards, clock = itertools.count(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preflight, "step_seconds", lambda *given: clock.append(given) or 1)
        await check_with(tmp_path, backend, agent, train={"groups_per_step": 30})
    batch, _, _, config = clock[-1]
    assert [len(each[0].groups) for each in clock] == [1, 3]

    for turn in batch.turns:
        object.__setattr__(turn, "started_at", 100)
        object.__setattr__(turn, "ended_at", 101)
    assert step_seconds(batch, 11, 2, config) == 10 + 10 * (1 + 2)
    crowded = config.model_copy(
        update={"agent": config.agent.model_copy(update={"concurrency": 60})}
    )
    assert step_seconds(batch, 11, 2, crowded) == 2 * 10 + 10 * (1 + 2)


@pytest.mark.parametrize(("may_time_a_step", "sizes"), [(True, [1, 3, 12]), (False, [1, 3])])
async def test_a_short_step_is_timed_whole(tmp_path, backend, may_time_a_step, sizes):
    rewards = itertools.count()
    found = await check(
        config_for(tmp_path, train={"groups_per_step": 12}),
        may_time_a_step=may_time_a_step,
        agent=graded(lambda text: next(rewards)),
        backends=lambda *_: backend,
    )
    assert [len(batch) for batch in backend.batches] == sizes
    assert (found.groups, found.rollouts) == (4, 16)


async def test_failures_under_a_whole_steps_load_are_reported(tmp_path, backend):
    def reward(text):
        if backend.step == 2:
            raise ConnectionError("Too many.")
        return next(rewards)

    rewards, config = itertools.count(), config_for(tmp_path, train={"groups_per_step": 12})
    found = await check(
        config, may_time_a_step=True, agent=graded(reward), backends=lambda *_: backend
    )
    assert "48 rollouts failed with environment_error" in found.problems[0]
