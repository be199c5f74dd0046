"""From a real MCP server and a scripted writer to tasks, rollouts and an update."""

import itertools
import json
import re
import sys
from functools import partial

import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.config.loading import load_config
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.store import Store
from rftkit.tasks import TaskSettings, generate_tasks, read_rows
from rftkit.tasks.agents import built_in as agent
from rftkit.training.diagnostics.preflight import check
from rftkit.training.run import run
from tests.support import ROOT
from tests.support.agents import in_this_process, in_turn
from tests.support.fake_llm import Error, FakeLLM, last_reply, shown_trajectories
from tests.support.fake_vllm import Reply, call
from tests.support.parcels import http_server, over_http, over_stdio, writer  # noqa: F401
from tests.support.training import ScriptedBackend, rewards_of, trajectories


@pytest.fixture
def llm():
    with FakeLLM() as llm:
        llm.always = writer
        yield llm


@pytest.fixture
def server(over_http):  # noqa: F811
    return over_http


def tasks_table(server, llm, **keys):
    return {**server.table, "model": llm.model, "api_base": llm.url, "count": 4, **keys}


def config_of(tasks, **tables):
    train = {"steps": 1, "groups_per_step": 4, "group_size": 2}
    return load_config({"model": "scripted", "tasks": tasks, "train": train, **tables})


def policy():
    """It tries the tool that writes, looks the order up, and answers well every other time."""
    attempts = {}

    def respond(request):
        prompt = request["messages"][1]["content"]
        results = [m["content"] for m in request["messages"] if m["role"] == "tool"]
        if not results:
            order = int(re.search(r"\d+", prompt)[0])
            return Reply(
                tool_calls=[call("destroy", parcel="P1"), call("find_parcel", order=order)]
            )
        if "depot" in prompt and len(results) == 2:
            return Reply(tool_calls=[call("track", parcel=results[-1])])
        is_good = next(attempts.setdefault(prompt, itertools.count())) % 2
        return f"Answer: {results[-1].split()[-1]}" if is_good else "I would rather not say."

    return respond


@pytest.mark.parametrize("transport", ["stdio", pytest.param("http", marks=pytest.mark.full)])
async def test_one_config_leads_to_tasks_rollouts_and_an_update(
    tmp_path, server, llm, vllm, backend, transport
):
    server, vllm.respond = over_stdio(tmp_path) if transport == "stdio" else server, policy()
    config = config_of(tasks_table(server, llm, validation_fraction=0))
    summary = await run(config, tmp_path / "run", backend, None)

    rows = read_rows(tmp_path / "run/tasks/train.jsonl").rows
    assert {row["prompt"]: row.get("answer") for row in rows} == {
        "Which parcel has order 1?": "P1",
        "Which depot has order 2?": None,
        "Which depot has order 3?": "D3",
        "Which depot has order 4?": None,
    }
    assert ['find_parcel {"order": 3}', 'track {"parcel": "P3"}'] in [row["calls"] for row in rows]
    assert summary.steps[0].policy_step == 1 and not summary.steps[0].failures
    (batch,) = backend.batches
    assert len(batch) == 4 and rewards_of(batch).count([0, 1]) == 2
    judged = [shown_trajectories(body) for body in llm.requests if len(body["messages"]) > 1]
    replies = {last_reply(each) for group in judged for each in group.values()}
    assert replies == {"Answer: D2.", "Answer: D4.", "I would rather not say."}
    assert set(server.calls) == {"find_parcel", "track"}
    assert "destroy" not in json.dumps(batch[0][0].turns[0].request)


@pytest.mark.full
async def test_check_and_eval_take_tasks_with_and_without_answers(tmp_path, server, llm, vllm):
    vllm.respond, backends = policy(), lambda *_: ScriptedBackend(vllm)
    config = config_of(tasks_table(server, llm, count=6, validation_fraction=0.7))
    found = await check(config, backends=backends)
    summary = await run(config, tmp_path / "run", backends(), None)
    vllm.respond = in_turn("No idea.")
    card = await evaluate(config, None, backends=backends)

    assert not found.problems and "not used: destroy, waybill, unmarked" in found.warnings[-1]
    assert "find_parcel ran 8 times" in str(found) and "not offered: destroy" in str(found)
    assert summary.evals[0].pass_at_1 == 0 and card.models[0].reward.mean == 0


async def test_a_file_of_answers_needs_no_judge_and_the_loop_ends(
    tmp_path, server, vllm, backend, monkeypatch
):
    (tmp_path / "tasks.csv").write_text("prompt,answer\nWhere?,D1\n")
    vllm.respond = lambda _: Reply("D1", [call("track", parcel="P1") for _ in range(2)])
    tables = {"train": {"steps": 1, "groups_per_step": 1, "group_size": 2}}
    monkeypatch.setattr(agent, "MAX_CALLS_A_TURN", 1)
    config = config_of({**server.table, "train": str(tmp_path / "tasks.csv")}, **tables)
    await run(config, tmp_path / "run", backend, None)

    assert config.judge is None
    assert [(len(t.turns), t.rollout.rewards) for t in trajectories(tmp_path)] == [(8, [0])] * 2
    assert len(server.calls) == 2 * 7


async def test_a_run_of_the_second_release_goes_on_with_the_text_of_a_result_alone(
    tmp_path, server, vllm, backend
):
    async def result_seen(steps):
        table = {**server.table, "mcp_tools": ["waybill"], "train": str(tmp_path / "tasks.csv")}
        train = {"steps": steps, "groups_per_step": 1, "group_size": 2}
        await run(config_of(table, train=train), tmp_path / "run", backend, None)
        return vllm.requests[-1]["messages"][-1]["content"]

    (tmp_path / "tasks.csv").write_text("prompt,answer\nHow heavy?,2\n")
    vllm.respond = lambda request: (
        "2" if request["messages"][-1]["role"] == "tool" else Reply(tool_calls=[call("waybill")])
    )
    assert '{"kg": 2}' in await result_seen(1)
    with Store.open(tmp_path / "run") as store:
        await store.set_run(prompt_format=2)
    assert await result_seen(2) == "Found.\n[resource_link left out]"


async def test_the_model_is_not_blamed_for_the_servers_outage(tmp_path, server, llm, vllm, backend):
    def overload(request):
        busy.touch()
        return Reply(tool_calls=[call("track", parcel="P1")])

    vllm.respond, busy = overload, server.log.with_suffix(".busy")
    config = config_of(tasks_table(server, llm, validation_fraction=0), agent={"retries": 0})
    with pytest.raises(RunError, match=r"8 rollouts failed with environment_error.*HTTP 503"):
        await run(config, tmp_path / "run", backend, None)
    busy.unlink()


@pytest.mark.parametrize("answer", ["Atlantis", "order", None])
async def test_an_answer_that_no_tool_gave_is_dropped(tmp_path, server, llm, answer):
    llm.always = partial(writer, answer=lambda *_: answer)
    files = await generate_tasks(
        TaskSettings(**tasks_table(server, llm, count=2)), tmp_path, seed=0
    )

    assert "answer" not in read_rows(files.train).rows[0]
    assert "only the judge can score them" in files.warnings[-1]


async def test_writing_resumes_but_not_for_other_tools(tmp_path, server, llm):
    def interrupted(body):
        return Error(401) if "task 3 " in body["messages"][0]["content"] else writer(body)

    table = tasks_table(server, llm, concurrency=1, validation_fraction=0)
    llm.always = interrupted
    with pytest.raises(RunError):
        await generate_tasks(TaskSettings(**table), tmp_path, seed=0)
    llm.always = writer
    files = await generate_tasks(TaskSettings(**table), tmp_path, seed=0)

    assert [row.get("answer") for row in read_rows(files.train).rows] == ["P1", None, "D3", None]
    assert server.calls.count("find_parcel") == 4
    with pytest.raises(UsageError, match="other tools"):
        await generate_tasks(TaskSettings(**table, mcp_tools=["track"]), tmp_path, seed=0)


def test_the_command_writes_ordinary_files(tmp_path, server, llm):
    words = ["--mcp", server.table["mcp"], "--mcp-key-env", "PARCELS_KEY"]
    words += ["--model", llm.model, "--api-base", llm.url]
    words += ["--count", "5", "--out", str(tmp_path / "tasks")]
    done = CliRunner().invoke(app, ["tasks", "generate", *words], catch_exceptions=False)

    assert [len(read_rows(name).rows) for name in done.stdout.splitlines()] == [4, 1]
    assert set(server.calls) == {"find_parcel", "track"}


@pytest.mark.full
async def test_the_example_updates_real_weights(tmp_path, llm, llama):
    def explorer(body):
        text = body["messages"][-1]["content"]
        if not (task := re.match(r"You are preparing task (\d+)", text)):
            return None
        number = int(task[1])
        step = {"tool": "get_order", "arguments": {"number": 100 + number}}
        answer = str(9 + 7 * number) if number % 2 else ""
        return json.dumps({**step, "prompt": f"Price of order {100 + number}?", "answer": answer})

    llm.always, llm.rule = explorer, lambda messages: sum(last_reply(messages).encode()) % 11 / 10
    overrides = {
        "model": llama,
        "tasks.mcp": json.dumps([sys.executable, "server.py"]),
        "tasks.model": llm.model,
        "tasks.api_base": llm.url,
        "tasks.count": 6,
        "train.steps": 1,
        "sampling.max_tokens": 4,
        "backend.device": "cpu",
        "backend.threads": 1,
    }
    config = load_config(ROOT / "examples/mcp", [f"{k}={v}" for k, v in overrides.items()])
    summary = await run(config, tmp_path, in_this_process(config, tmp_path), None)

    assert (tmp_path / "tasks/generation.json").read_text().count('"answer"') == 3
    assert summary.steps[0].policy_step == 1
    assert (tmp_path / "latest/adapter_model.safetensors").is_file()
