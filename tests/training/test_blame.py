"""Whose fault a failure is, from the agent's exception to the gradient and every figure."""

import asyncio
import itertools
import json
import random
import re
import sys
from contextlib import suppress
from statistics import fmean

import openai
import pytest

from rftkit import current_rollout, environment_failed, rft_handler, untrained
from rftkit.config.loading import load_config
from rftkit.errors import RunError
from rftkit.evaluation.comparison import evaluate
from rftkit.rollouts.describe import describe_step
from rftkit.training.diagnostics.preflight import check
from rftkit.training.run import run
from tests.support.agents import graded, in_this_process, in_turn
from tests.support.fake_llm import FakeLLM
from tests.support.fake_vllm import Error, FakeVllm, Reply, call
from tests.support.tiny_models import save_model
from tests.support.training import (
    ask,
    client,
    config_for,
    rewards_of,
    run_with,
    trajectories,
    warnings_of,
)

TOO_LONG = "x" * 500


def first_then_rest(first, rest):
    """The first rollout runs `first` after one model call, and the others `rest`."""
    endings = itertools.chain([first], itertools.repeat(rest))

    @rft_handler
    async def agent(payload):
        ending = next(endings)
        await ask(payload["prompt"])
        return await ending()

    return agent


async def succeed():
    return {"reward": 1}


async def overflow():
    await ask(TOO_LONG)


async def crash():
    json.loads("Sure, here is the JSON:")


@pytest.mark.parametrize("advantage", ["rollout", "per_turn"])
async def test_seven_overflows_beside_one_success_are_misses(tmp_path, backend, vllm, advantage):
    vllm.window, train = 100, {"group_size": 8, "advantage": advantage}
    (step,) = (
        await run_with(tmp_path, backend, first_then_rest(succeed, overflow), train=train)
    ).steps

    assert rewards_of(backend.batches[0]) == [[0] * 7 + [1]]
    assert step.reward_mean == 1 / 8
    assert step.failures == step.misses == {"context_overflow": 7}
    assert "(misses: 7 context_overflow)" in describe_step(step)
    assert "Always solved" not in str(warnings_of(step))


async def test_an_overflow_that_the_agent_hides_is_a_miss_under_a_judge(tmp_path, backend, vllm):
    async def hide():
        with suppress(openai.BadRequestError):
            await overflow()

    vllm.window = 100
    with FakeLLM(rule=lambda messages: 0.75) as llm:
        agent = first_then_rest(hide, lambda: asyncio.sleep(0))
        await run_with(tmp_path, backend, agent, judge={"model": llm.model, "api_base": llm.url})
    assert rewards_of(backend.batches[0]) == [[0, 0.75, 0.75, 0.75]]


@pytest.mark.parametrize(
    ("table", "batches", "misses"),
    [
        ({}, [[[0, 1, 1, 1]]], 1),
        ({"error_reward": -1}, [[[-1, 1, 1, 1]]], 1),
        ({"error_reward": 0.5}, [[[0.5, 1, 1, 1]]], 1),
        ({"on_error": "retry", "error_reward": -1}, [], 0),
    ],
)
async def test_a_crash_is_a_miss_unless_it_is_to_be_retried(
    tmp_path, backend, table, batches, misses
):
    (step,) = (
        await run_with(tmp_path, backend, first_then_rest(crash, succeed), agent=table)
    ).steps
    assert list(map(rewards_of, backend.batches)) == batches
    assert (step.failures, sum(step.misses.values())) == ({"agent_error": 1}, misses)
    assert len(trajectories(tmp_path)) == 5 - misses


async def test_a_crash_before_any_model_call_is_retried(tmp_path, backend):
    calls = itertools.count()

    @rft_handler
    async def agent(payload):
        reward = 1 / next(calls)
        await ask("hi")
        return {"reward": reward}

    (step,) = (await run_with(tmp_path, backend, agent)).steps
    assert (step.failures, step.misses, step.environment_failures) == ({"agent_error": 1}, {}, {})
    assert len(backend.batches[0][0]) == 4


async def lose_connection():
    raise ConnectionError("the database is away")


async def meet_a_503():
    with FakeVllm(lambda request: Error(503, "overloaded")) as simulator, untrained():
        user = client.with_options(base_url=simulator.url)
        await user.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])


async def skip():
    return {"status": "skipped"}


async def say_so():
    environment_failed("The simulator is down.")
    return {"reward": 0}


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lose_connection, "environment_error"),
        (meet_a_503, "environment_error"),
        (say_so, "environment_error"),
        (skip, "skipped"),
    ],
)
async def test_the_worlds_failure_is_retried_and_never_scored(
    tmp_path, backend, vllm, ending, cause, finish_reason
):
    vllm.respond = lambda request: Reply("Well", finish_reason=finish_reason)
    agent = first_then_rest(ending, succeed)
    (step,) = (await run_with(tmp_path, backend, agent, agent={"error_reward": -1})).steps

    assert (step.reward_mean, step.failures, step.misses) == (1, {cause: 1}, {})
    assert step.environment_failures == ({} if cause == "skipped" else {cause: 1})
    assert [t.rollout.consumed for t in trajectories(tmp_path)].count(True) == 4
    assert "max_tokens" not in warnings_of(step)[0] and "Mend the agent" not in warnings_of(step)[0]


@pytest.mark.parametrize("fields", [{"n": 2}, {"stop": "the template refuses"}])
async def test_a_refused_request_is_neither_a_miss_nor_retried(tmp_path, backend, vllm, fields):
    vllm.respond = lambda request: Error(400, "Roles must alternate") if "stop" in request else "Ok"
    agent = first_then_rest(lambda: ask("again", **fields), succeed)
    (step,) = (await run_with(tmp_path, backend, agent)).steps

    assert (step.reward_mean, step.failures, step.misses) == (1, {"bad_request": 1}, {})
    assert len(trajectories(tmp_path)) == 4
    assert "what the agent sends" in warnings_of(step)[0] and "at fault" not in warnings_of(step)[0]


DYING_SERVER = '''
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("orders")

@server.tool()
def look_up() -> str:
    """Finds the order."""
    os._exit(1)

server.run()
'''


@pytest.mark.parametrize("says_so", [False, True])
async def test_an_mcp_server_that_dies_under_strands(tmp_path, backend, vllm, says_so):
    from mcp import StdioServerParameters, stdio_client
    from strands import Agent
    from strands.hooks import AfterToolCallEvent
    from strands.tools.mcp import MCPClient

    from rftkit_adapters.strands import wrap_model

    vllm.respond = lambda request: (
        "Sorry." if request["messages"][-1]["role"] == "tool" else Reply(None, [call("look_up")])
    )

    def notice(event):
        text = event.result["content"][0].get("text", "")
        if text.startswith("Tool execution failed"):
            environment_failed(text)

    @rft_handler
    async def handler(payload):
        agent = Agent(model=model, tools=tools, callback_handler=None)
        if says_so:
            agent.hooks.add_callback(AfterToolCallEvent, notice)
        await agent.invoke_async(payload["prompt"])
        return {"reward": 0}

    model, command = (
        wrap_model(),
        StdioServerParameters(command=sys.executable, args=["-c", DYING_SERVER]),
    )
    server = MCPClient(lambda: stdio_client(command, errlog=sys.__stderr__)).start()
    try:
        tools = server.list_tools_sync()
        training = run_with(tmp_path, backend, handler, agent={"retries": 0})
        if says_so:
            with pytest.raises(RunError, match="4 rollouts failed with environment_error"):
                await training
        else:
            (step,) = (await training).steps
            assert step.metrics["tool_error_rate"] == 1
            (alarm,) = (each for each in warnings_of(step) if each.startswith("Tools are failing"))
            assert "Tool execution failed" in alarm and "environment_failed()" in alarm
    finally:
        with suppress(RuntimeError):
            server.stop(None, None, None)


async def test_a_slow_simulated_user_is_pointed_to_the_first_calls_deadline(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        await asyncio.Event().wait()

    with pytest.raises(RunError, match=r"simulated user, raise agent\.first_call_timeout"):
        await run_with(tmp_path, backend, agent, agent={"first_call_timeout": 0.1, "retries": 0})


async def test_a_climbing_rate_of_timeouts_gets_an_alarm_and_no_score(tmp_path, backend):
    numbers = itertools.count()

    @rft_handler
    async def agent(payload):
        number = next(numbers)
        await ask("hi")
        if number >= 24:
            await asyncio.Event().wait()
        return {"reward": 1 + number % 2}

    tables = {"train": {"steps": 2, "group_size": 16}, "agent": {"timeout": 5, "retries": 0}}
    calm, late = (await run_with(tmp_path, backend, agent, **tables)).steps
    assert (calm.metrics["timeout_rate"], late.metrics["timeout_rate"]) == (0, 0.5)
    assert (late.reward_mean, late.environment_failures) == (1.5, {"timeout": 8})
    assert "Rollouts are timing out: 8 of 16 (50%, up from 0%)" in "".join(warnings_of(late))


async def test_each_distinct_message_is_shown_with_its_count(tmp_path, backend):
    errors = iter(
        [*[(KeyError, "team")] * 3, *[(ValueError, "no number")] * 2, (IndexError, "empty")]
    )

    async def fail_in_turn():
        # A new one each time, as rollouts that shared an exception would share its traceback.
        kind, message = next(errors)
        raise kind(message)

    agent = first_then_rest(succeed, fail_in_turn)
    (step,) = (await run_with(tmp_path, backend, agent, train={"group_size": 7})).steps
    lines = [line.partition(" (")[0] for line in warnings_of(step)[0].splitlines()[1:4]]
    assert lines == [
        "  3 x KeyError: 'team'",
        "  2 x ValueError: no number",
        "  1 x IndexError: empty",
    ]


@pytest.mark.parametrize("held_out", [{}, {"validation_fraction": 0.1}])
async def test_a_task_that_is_too_long_is_named_by_file_and_line(
    tmp_path, backend, vllm, monkeypatch, held_out
):
    monkeypatch.chdir(tmp_path)
    rows = [TOO_LONG if line == 37 else f"task {line}" for line in range(2, 42)]
    (tmp_path / "tasks.csv").write_text("\n".join(["prompt,team", *(f"{row},a" for row in rows)]))
    train = {"epochs": 2, "groups_per_step": 36 if held_out else 40, "group_size": 3}
    config = load_config(
        {"model": "m", "tasks": {"train": "tasks.csv", **held_out}, "train": train}
    )
    vllm.window = 100
    summary = await run(config, tmp_path / "run", backend, graded(lambda text: random.random()))

    assert [step.failures for step in summary.steps] == [{"prompt_too_long": n} for n in (3, 1)]
    assert all("(Task: tasks.csv, line 37.)" in warnings_of(step)[0] for step in summary.steps)


@pytest.mark.parametrize(("groups", "rewards"), [(2, [1, 1, 1]), (1, [0, 1, 1])])
async def test_a_broken_agent_stops_the_run_and_a_mended_one_starts_afresh(
    tmp_path, backend, capsys, groups, rewards
):
    def train(agent):
        tables = {"validation": "v", "train": {"steps": 3, "groups_per_step": groups}}
        return run_with(tmp_path, backend, agent, "a", "b", **tables)

    with pytest.raises(RunError, match=r"(?s)earned a reward.*could not convert"):
        await train(graded(float))
    assert not backend.batches
    assert re.search(r"Every validation rollout missed.*\n.*could not", capsys.readouterr().err)

    summary = await train(graded(lambda text: 1))
    assert [(each.reward_mean, each.failures) for each in summary.evals] == [(1, {})] * 2
    assert [each.reward_mean for each in summary.steps] == rewards


async def test_a_model_that_only_missed_is_not_best_beside_negative_rewards(
    tmp_path, backend, vllm
):
    vllm.respond = lambda r: "no" if (r["model"], r["temperature"]) == ("policy@0", 0) else "1"
    agent = graded(lambda text: -float(text) * random.uniform(1, 2))
    summary = await run_with(tmp_path, backend, agent, validation="vw")
    assert summary.evals[0].reward_mean == 0 > summary.evals[1].reward_mean
    assert backend.kept[-1] == {1}


async def test_the_agents_word_on_its_environment_wins(tmp_path, backend, vllm):
    async def blame_the_retriever():
        try:
            await overflow()
        except openai.BadRequestError as error:
            environment_failed(f"The retriever returned junk: {error}")

    async def say_so_from_a_bare_thread():
        await asyncio.get_running_loop().run_in_executor(None, environment_failed, "It is down.")

    vllm.window = 100
    for number, ending in enumerate([blame_the_retriever, say_so_from_a_bare_thread]):
        (folder := tmp_path / str(number)).mkdir()
        (step,) = (await run_with(folder, backend, first_then_rest(ending, succeed))).steps
        assert step.failures == {"environment_error": 1}


async def test_validation_eval_and_check_agree_with_training(tmp_path, backend, vllm):
    @rft_handler
    async def agent(payload):
        await ask("hi")
        ending = {"a": succeed, "b": crash, "c": crash, "d": overflow, "e": lose_connection}
        return await ending[payload["prompt"]]()

    vllm.window = 100
    tables = {"validation": "abcde", "agent": {"retries": 0}, "eval": {"samples": 4}}
    config = config_for(tmp_path, "abcde", **tables)
    summary = await run(config, tmp_path / "run", backend, agent)
    report = await check(config, 5, agent=agent, backends=lambda *_: backend)
    card = await evaluate(config, None, agent=agent, backends=lambda *_: backend)

    records = (*summary.steps, *summary.evals, report)
    assert [each.reward_mean for each in records] + [card.models[0].reward.mean] == [0.25] * 5
    for each in (*records, *card.models):
        assert each.misses == {"agent_error": 8, "context_overflow": 4}
        assert each.environment_failures == {"environment_error": 4}
    assert summary.evals[0].pass_at_1 == card.models[0].success.mean == 0.25
    assert "Always solved: 1 of 4" in "".join(warnings_of(summary.steps[0]))
    for text in (summary, report, card):
        assert "8 agent_error, 4 context_overflow" in str(text)


async def test_check_is_ready_when_most_rollouts_miss_but_some_succeed(tmp_path, backend, vllm):
    vllm.respond = in_turn("1", "no", "no")
    config = config_for(tmp_path, "abcd", validation="v", agent={"concurrency": 1})
    found = await check(config, agent=graded(float), backends=lambda *_: backend)
    assert not found.problems
    assert "scored as a miss" in found.warnings[0]


@pytest.mark.parametrize("failing", [overflow, pytest.param(crash, marks=pytest.mark.full)])
async def test_a_tiny_model_learns_to_stop_failing_amid_outages(tmp_path, failing):
    """It succeeds only with one of 32 first tokens out of 259, and fails with any other."""
    outcomes, weather = {}, random.Random(0)

    @rft_handler
    async def agent(payload):
        text = (await ask(payload["prompt"])).message.content
        outcome = "outage" if weather.random() < 0.25 else len(text) == 1 and "@" <= text <= "_"
        outcomes[current_rollout().id] = outcome
        return await {"outage": lose_connection, True: succeed, False: failing}[outcome]()

    train = {"steps": 8, "groups_per_step": 2, "group_size": 48, "learning_rate": 0.005}
    tables = {"sampling": {"max_tokens": 1}, "backend": {"device": "cpu", "max_context": 64}}
    model = save_model(tmp_path / "model", hidden_size=128, head_dim=32)
    config = config_for(tmp_path, "ab", model=model, train=train, agent={"retries": 0}, **tables)
    summary = await run(config, tmp_path / "run", in_this_process(config, tmp_path / "run"), agent)

    rollouts = [each.rollout for each in trajectories(tmp_path)]
    assert all(each.consumed == (outcomes[each.id] != "outage") for each in rollouts)
    assert 0.2 < fmean(not each.consumed for each in rollouts) < 0.3
    for step in summary.steps:
        found = [outcomes[each.id] for each in rollouts if each.slot.step == step.step]
        assert step.reward_mean == pytest.approx(fmean(o for o in found if o != "outage"))
        assert step.environment_failures == {"environment_error": found.count("outage")}
        assert sum(step.misses.values()) == found.count(False)
    rewards = [step.reward_mean for step in summary.steps]
    print("Share of successes by step:", *(f"{reward:.2f}" for reward in rewards))
    assert rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.9
