"""A run that begins with a warm start, over a scripted model."""

import asyncio
import json

import boto3
import moto
import pytest

from rftkit import rft_handler
from rftkit.config.schema import WarmStartSettings
from rftkit.errors import RunError, UsageError
from rftkit.training import train
from rftkit.training.diagnostics.preflight import check
from rftkit.training.warm_start.plan import Plan
from rftkit.transcripts import read_transcripts
from tests.support.fake_llm import COMPLETION_TOKENS, PROMPT_TOKENS, Error, FakeLLM
from tests.support.runtime import ADD
from tests.support.training import (
    CheckpointingBackend,
    ScriptedBackend,
    ask,
    config_for,
    recorded,
    run_with,
    varied,
    write_transcripts,
)

PROMPTS = [f"task {n}" for n in range(12)]


@pytest.fixture
def sixty(tmp_path):
    """A warm start of three steps."""
    pairs = [(f"question {n}", f"answer {n}") for n in range(60)]
    path = write_transcripts(tmp_path / "good.jsonl", pairs)
    return {"transcripts": path, "epochs": 1, "batch_size": 1}


@pytest.fixture
def llm():
    with FakeLLM() as server:
        server.always = lambda body: (
            "wrong" if body["messages"][0]["content"] < "task 2" else "right"
        )
        yield server


def teacher(llm, **more):
    return {"model": llm.model, "api_base": llm.url, **more}


@rft_handler
async def graded(payload):
    return {"reward": float((await ask(payload["prompt"])).message.content == "right")}


def replies(backend):
    return {turn.reply["content"] for batch in backend.supervised for turn in batch.turns}


def prompts(backend):
    return {turn.messages[0]["content"] for batch in backend.supervised for turn in batch.turns}


class Dies(CheckpointingBackend):
    async def train_supervised(self, batches):
        update = await super().train_supervised(batches)
        if update.policy.step == 2:
            raise RunError("Killed.")
        return update


async def test_grpo_follows_with_its_own_count_of_steps(tmp_path, backend, sixty):
    settings = {"steps": 2, "schedule": "linear", "learning_rate": 0.1}
    summary = await run_with(
        tmp_path, backend, varied(), validation=["v"], warm_start=sixty, train=settings
    )
    assert [step.supervised for step in summary.steps] == [True] * 3 + [False] * 2
    assert [step.metrics["learning_rate"] for step in summary.steps[3:]] == [0.1, 0.05]
    assert [(e.step, e.warm_started) for e in summary.evals] == [(0, False), (3, True), (5, False)]
    assert {member.turns[0].policy_step for member in backend.batches[0][0]} == {3}
    assert backend.reference == 3
    assert 3 in backend.kept[-1]
    assert [line.split(":")[0] for line in str(summary).splitlines()[1:4]] == [
        *("Before", "Warm start", "After")
    ]


async def test_a_call_that_the_agent_forced_is_learned(tmp_path, backend):
    made = {"id": "c", "function": {"name": "add", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Sum."}, {"role": "assistant", "tool_calls": [made]}]
    row = {"messages": messages, "tools": [ADD], "tool_choice": "required"}
    (tmp_path / "good.jsonl").write_text(json.dumps(row))
    warm_start = {"transcripts": str(tmp_path / "good.jsonl"), "epochs": 1}
    await run_with(tmp_path, backend, varied(), warm_start=warm_start, train={"steps": 0})
    ((turn,),) = [batch.turns for batch in backend.supervised]
    assert (turn.tools, turn.reply["tool_calls"][0]["function"]["name"]) == ([ADD], "add")


async def test_with_no_steps_it_stops_there_and_more_can_follow(tmp_path, vllm, sixty):
    backend = CheckpointingBackend(vllm, tmp_path / "run")
    summary = await run_with(tmp_path, backend, varied(), warm_start=sixty, train={"steps": 0})
    assert (len(summary.steps), backend.batches) == (3, [])
    assert summary.adapter.resolve().name == "0003"
    (tmp_path / "good.jsonl").unlink()
    again = CheckpointingBackend(vllm, tmp_path / "run")
    await run_with(tmp_path, again, varied(), warm_start=sixty, train={"steps": 1})
    assert (again.supervised, len(again.batches)) == ([], 1)


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_killed_one_resumes_with_the_transcripts_that_it_began_with(
    tmp_path, vllm, sixty, elsewhere
):
    (tmp_path / "whole").mkdir()
    whole = CheckpointingBackend(vllm, tmp_path / "whole" / "run")
    tables = {"warm_start": sixty, "train": {"steps": 0}}
    await run_with(tmp_path / "whole", whole, varied(), **tables)
    with moto.mock_aws():
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="runs")
        tables["run"] = {"mirror": "s3://runs/one"}
        with pytest.raises(RunError, match="Killed"):
            await run_with(tmp_path, Dies(vllm, tmp_path / "run"), varied(), **tables)
        write_transcripts(tmp_path / "good.jsonl", [("changed", "since")])
        folder = tmp_path / "elsewhere" if elsewhere else tmp_path
        folder.mkdir(exist_ok=True)
        resumed = CheckpointingBackend(vllm, folder / "run")
        await run_with(folder, resumed, varied(), **tables)
    assert len(resumed.supervised) == 40
    assert resumed.weights == whole.weights


async def test_a_backend_that_cannot_go_back_is_not_trained_twice(tmp_path, vllm, sixty):
    class Remote(ScriptedBackend):
        async def train_supervised(self, batches):
            await super().train_supervised(batches)
            raise RunError("Killed.")

    with pytest.raises(RunError):
        await run_with(tmp_path, Remote(vllm), varied(), warm_start=sixty)
    resumed = ScriptedBackend(vllm, step=1)
    await run_with(tmp_path, resumed, varied(), warm_start=sixty)
    assert len(resumed.supervised) == 40


async def test_changes_that_would_be_ignored_are_refused(tmp_path, vllm, sixty):
    with pytest.raises(RunError):
        await run_with(tmp_path, Dies(vllm, tmp_path / "run"), varied(), warm_start=sixty)
    with pytest.raises(UsageError, match=r"warm_start\.epochs was 1"):
        await run_with(tmp_path, ScriptedBackend(vllm), varied(), warm_start=sixty | {"epochs": 2})
    with pytest.raises(UsageError, match="its warm start is unfinished"):
        await run_with(tmp_path, ScriptedBackend(vllm), varied())
    (cold := tmp_path / "cold").mkdir()
    await run_with(cold, ScriptedBackend(vllm), varied())
    with pytest.raises(UsageError, match="a warm start comes before them"):
        await run_with(cold, ScriptedBackend(vllm, step=1), varied(), warm_start=sixty)


async def test_one_that_took_no_step_can_be_dropped(tmp_path, vllm, sixty):
    class Stops(ScriptedBackend):
        async def train_supervised(self, batches):
            raise RunError("Killed.")

    with pytest.raises(RunError):
        await run_with(tmp_path, Stops(vllm), varied(), warm_start=sixty)
    await run_with(tmp_path, ScriptedBackend(vllm), varied())
    summary = await run_with(tmp_path, ScriptedBackend(vllm, step=1), varied(), train={"steps": 2})
    assert [step.supervised for step in summary.steps] == [False, False]


async def test_what_is_left_out_is_counted_and_named(tmp_path, vllm, capfd):
    class Narrow(ScriptedBackend):
        async def turn_problems(self, turns):
            return ["it is long" if t.reply["content"] == "long" else None for t in turns]

    pairs = [
        ("a", "kept"),
        ("Held out?", "leak"),
        ("b", "long"),
        ("c", "bad", 0.5),
        ("d", "good", 1),
    ]
    source, backend = write_transcripts(tmp_path / "t.jsonl", pairs), Narrow(vllm)
    summary = await run_with(
        tmp_path, backend, varied(), validation=["held out?"], warm_start={"transcripts": source}
    )
    assert replies(backend) == {"kept", "good"}
    assert summary.record["warm_start"]["left_out"] == {"validation": 1, "reward": 1, "unfit": 1}
    said = capfd.readouterr().err
    assert "t.jsonl, line 3: skipped, as it is long." in said
    assert "Left out: 1 with a validation task's prompt, 1 with a reward under 1" in said


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"warm_start": {}}, "needs `transcripts`"),
        ({"warm_start": {"transcripts": "missing.jsonl"}}, "does not exist"),
        ({"warm_start": {"model": "nobody's"}}, r"warm_start\.model = openai/"),
        ({"warm_start": {"model": "openai/m"}, "backend": {"kind": "tinker"}}, "no supervised"),
    ],
)
async def test_a_mistake_is_found_before_the_model_loads(tmp_path, monkeypatch, tables, message):
    monkeypatch.setenv("TINKER_API_KEY", "dummy")
    with pytest.raises(UsageError, match=message):
        await train(config_for(tmp_path, **tables), agent=graded, run_dir=tmp_path / "run")


async def test_a_teachers_passing_rollouts_become_transcripts(tmp_path, backend, vllm, llm):
    summary = await run_with(tmp_path, backend, graded, *PROMPTS, warm_start=teacher(llm))
    passing = {prompt for prompt in PROMPTS if prompt >= "task 2"}
    assert (replies(backend), prompts(backend)) == ({"right"}, passing)
    assert summary.record["teacher"] == {
        "model": llm.model,
        "tasks": 12,
        "passed": 8,
        "lost": 0,
        "prompt_tokens": 12 * PROMPT_TOKENS,
        "completion_tokens": 12 * COMPLETION_TOKENS,
    }
    assert "passed 8 of 12 tasks (66.7%)" in str(summary)
    saved = read_transcripts("run/warm_start/teacher.jsonl", pytest.fail, tmp_path)
    assert {each.messages[0]["content"] for each in saved} == passing
    # GRPO's rollouts went to the policy again.
    assert (len(llm.requests), len(vllm.requests)) == (12, 48)


async def test_a_teacher_is_not_paid_twice(tmp_path, vllm, llm):
    class Stops(ScriptedBackend):
        async def train_supervised(self, batches):
            raise RunError("Killed.")

    with pytest.raises(RunError, match="Killed"):
        await run_with(
            tmp_path, Stops(vllm), graded, *PROMPTS, warm_start=teacher(llm, max_tasks=9)
        )
    await run_with(tmp_path, ScriptedBackend(vllm), graded, *PROMPTS, warm_start=teacher(llm))
    assert sorted(each["messages"][0]["content"] for each in llm.requests) == sorted(PROMPTS)
    assert recorded(tmp_path).record["teacher"]["prompt_tokens"] == 12 * PROMPT_TOKENS


async def test_a_broken_agent_costs_few_tasks_and_runs_again_once_mended(tmp_path, vllm, llm):
    @rft_handler
    async def broken(payload):
        return (await ask(payload["prompt"])).typo

    with pytest.raises(RunError, match="No rollout of the teacher passed"):
        await run_with(tmp_path, ScriptedBackend(vllm), broken, *PROMPTS, warm_start=teacher(llm))
    assert len(llm.requests) == 8
    mended = await run_with(
        tmp_path, ScriptedBackend(vllm), graded, *PROMPTS, warm_start=teacher(llm)
    )
    assert mended.record["teacher"]["passed"] == 8


async def test_a_teacher_that_refuses_the_key_says_so(tmp_path, backend, llm, capfd):
    llm.always = Error(401, "Wrong key")
    with pytest.raises(RunError, match="No rollout of the teacher passed"):
        await run_with(tmp_path, backend, graded, warm_start=teacher(llm), agent={"retries": 0})
    assert "Wrong key" in capfd.readouterr().err


async def test_the_judge_passes_rollouts_that_have_no_reward(tmp_path, backend, llm):
    @rft_handler
    async def unscored(payload):
        await ask(payload["prompt"])

    with FakeLLM(rule=lambda messages: 0.9 if "right" in json.dumps(messages) else 0.3) as judge:
        tables = {"warm_start": teacher(llm), "judge": teacher(judge), "train": {"steps": 0}}
        summary = await run_with(tmp_path, backend, unscored, *PROMPTS, **tables)
    assert (summary.record["teacher"]["passed"], replies(backend)) == (8, {"right"})


async def test_check_points_to_a_warm_start_and_then_tries_it(tmp_path, vllm, llm):
    def checked(**tables):
        config = config_for(tmp_path, PROMPTS[2:10], **tables)
        return check(config, agent=graded, backends=lambda *_: ScriptedBackend(vllm))

    assert "[warm_start]" in (await checked()).problems[0]
    report = await checked(warm_start=teacher(llm))
    assert not report.problems
    assert "passed 4 of 4 tasks" in str(report)
    llm.always = "wrong"
    assert (
        "No rollout of the teacher passed" in (await checked(warm_start=teacher(llm))).problems[0]
    )


@pytest.mark.parametrize("count", [1, 30, 300, 5000])
def test_the_plan_has_each_transcript_once_an_epoch_and_never_a_rate_of_zero(count):
    plan = Plan(count, WarmStartSettings(transcripts="t", epochs=2), 1e-3, 0, can_measure=True)
    steps = [step.batches for step in plan.steps()]
    batches = [batch for step in steps for batch in step]
    order = [at for batch in batches for at in batch.transcripts]
    assert sorted(order[:count]) == sorted(order[count:]) == list(range(count))
    assert all(0 < batch.learning_rate <= 1e-3 for batch in batches)
    assert len(batches) >= min(100, 2 * count)
    assert all(1 <= len(step) <= 25 for step in steps)


async def test_checks_time_includes_the_whole_warm_start(tmp_path, vllm, sixty):
    class Slow(ScriptedBackend):
        async def train_supervised(self, batches):
            await asyncio.sleep(0.05 * len(batches))
            return await super().train_supervised(batches)

    backend = Slow(vllm)
    config = config_for(tmp_path, warm_start=sixty | {"epochs": 10})
    report = await check(config, agent=varied(), backends=lambda *_: backend, audit=False)

    assert len(backend.supervised) == 8
    assert report.warm_start_seconds >= 0.05 * 600
    assert " for the warm start, then about " in str(report)
