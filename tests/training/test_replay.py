"""`tasks.transcripts`: each recorded reply is a task, and no agent runs."""

import itertools
import json

import pytest

from rftkit import rft_handler
from rftkit.config.loading import load_config
from rftkit.errors import UsageError
from rftkit.rollouts.task_loading import tasks_of
from rftkit.tasks.agents.replay import RECORDED, call_reward, text_reward
from rftkit.training.diagnostics.preflight import check
from rftkit.training.run import run
from tests.support.fake_llm import FakeLLM, shown_trajectories
from tests.support.fake_vllm import Reply, call
from tests.support.runtime import ADD
from tests.support.training import ScriptedBackend, ask, rewards_of, trajectories, write_tasks


def calling(*calls):
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    made = [{"id": "c", "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": None, "tool_calls": made}


def conversation(prompt, **fields):
    messages = [
        {"role": "user", "content": prompt},
        calling(("add", {"a": 1, "b": 2})),
        {"role": "tool", "tool_call_id": "c", "content": "3"},
        {"role": "assistant", "content": "The sum is 3."},
    ]
    return {"id": prompt, "messages": messages, "tools": [ADD], **fields}


def config_of(folder, rows, tasks=(), **tables):
    (folder / "good.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {"transcripts": str(folder / "good.jsonl"), **dict(tasks)}
    groups = {"groups_per_step": 2, "group_size": 4, "adaptive_groups": False}
    train = {"steps": 1, **groups, **tables.pop("train", {})}
    return load_config({"model": "scripted", "tasks": tasks, "train": train, **tables})


def by_turn(calls, texts):
    calls, texts = itertools.cycle(calls), itertools.cycle(texts)
    return lambda request: next(calls if len(request["messages"]) == 1 else texts)


A, B = ("add", {"a": 1, "b": 2}), ("undo", {})


@pytest.mark.parametrize(
    ("made", "recorded", "reward"),
    [
        ([("add", {"b": 2.0, "a": 1})], [A], 1),
        ([B, A], [A, B], 1),
        ([("add", {"a": 1, "b": 3})], [A], 0.75),
        ([("add", {"a": True, "b": "2"})], [A], 0.5),
        ([("add", {"a": 1, "b": 2, "c": 0, "d": 0})], [A], 0.75),
        ([A, A], [A], 0.5),
        ([A], [A, B], 0.5),
        ([("add", {}), A], [A, ("add", {"a": 9})], 0.75),
        ([B], [A], 0),
        ([], [A], 0),
    ],
)
def test_the_reward_for_calls(made, recorded, reward):
    assert call_reward(calling(*made), calling(*recorded)) == reward


@pytest.mark.parametrize(
    ("reply", "recorded", "reward"),
    [
        ("billing\n", "billing", 1),
        ("Billing", "billing", 0),
        ("-40", "40", 0),
        ("10\N{SUPERSCRIPT TWO}", "102", 0),
        ("The sum is 4.", "The sum is 3.", 0),
        ("Not approved", "Approved", 0),
        ("", "billing", 0),
        ('{ "n": 2.0,\n"team": "b\\u00e9"}', '{"team":"bé","n":2}', 1),
        ("team billing", '{"team":"billing"}', 0),
        ('{"team": "billing", "also": "sales"}', '{"team":"billing"}', 0),
        ('{"a": [true]}', '{"a": [1]}', 0),
        ("[2, 1]", "[1, 2]", 0),
        ('```json\n{"a": 1}\n```', '{"a":1}', 0),
        ('```json\n{"a": 1}\n```', '```json\n{"a":1}\n```', 1),
    ],
)
def test_the_reward_for_text(reply, recorded, reward):
    assert text_reward({"content": reply}, {"content": recorded}) == reward
    assert text_reward({**calling(A), "content": reply}, {"content": recorded}) == 0


def answering(prompt, reply):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return {"id": prompt, "messages": messages}


PROSE = ["Your refund has been approved.", "您的退款已经获得批准", "การคืนเงินได้รับการอนุมัติแล้ว"]
CHECKED = ["billing", "账单", '{"team": "billing", "why": "the card was charged twice"}']


async def test_with_no_judge_prose_is_no_task(tmp_path):
    rows = [answering(f"question {n}", reply) for n, reply in enumerate(PROSE + CHECKED)]
    found = await tasks_of(config_of(tmp_path, rows, {"validation_fraction": 0}), tmp_path, 0)
    assert [task.row[RECORDED]["content"] for task in found.train] == CHECKED
    assert "3 of 6 replies are prose" in found.warnings[0]
    with pytest.raises(UsageError, match=r"left to replay.*add a \[judge\]"):
        await tasks_of(config_of(tmp_path, rows[:3]), tmp_path, 0)


async def test_the_judge_gets_prose_and_nothing_that_can_be_checked(tmp_path, vllm, backend):
    vllm.respond = lambda request: "billing"
    rows = [answering(f"question {n}", reply) for n, reply in enumerate(PROSE[:1] + CHECKED)]
    with FakeLLM(rule=lambda messages: 0.5) as llm:
        tables = {
            "judge": {"model": llm.model, "api_base": llm.url},
            "train": {"groups_per_step": 4},
        }
        config = config_of(tmp_path, rows, {"validation_fraction": 0}, **tables)
        await run(config, tmp_path / "run", backend, None)
    earned = {
        t.turns[0].request["messages"][0]["content"]: t.rollout.rewards
        for t in trajectories(tmp_path)
    }
    assert [earned[f"question {n}"] for n in range(4)] == [None, [1], [0], [0]]


async def test_a_held_out_prompt_inside_the_agents_words_is_not_replayed(tmp_path):
    rows = [answering(f"请分类。{asked}", "a") for asked in ("我的包裹在哪里", "我想取消订单")]
    test = write_tasks(tmp_path / "test.jsonl", ["我的包裹在哪里"])
    config = config_of(tmp_path, rows, {"validation_fraction": 0, "test": test})
    (task,) = (await tasks_of(config, tmp_path, 0)).train
    assert task.row["prompt"] == "请分类。我想取消订单"


async def test_a_run_replays_each_turn_and_never_loads_the_agent(tmp_path, vllm, backend):
    calls = [Reply(None, [call("add", a=1, b=n)]) for n in (2, 3)]
    vllm.respond = by_turn([*calls, "No.", "No."], ["The sum is 3.", calls[0]])
    agent = {"target": "missing.py:agent", "grader": "missing.py:grade"}
    config = config_of(tmp_path, [conversation("one")], {"validation_fraction": 0}, agent=agent)

    summary = await run(config, tmp_path / "run", backend, None)

    assert sorted(rewards_of(backend.batches[0])) == [[0, 0, 0.75, 1], [0, 0, 1, 1]]
    asked = {
        len(t.turns[0].request["messages"]): t.turns[0].request for t in trajectories(tmp_path)
    }
    assert sorted(asked) == [1, 3] and asked[3]["messages"][2]["content"] == "3"
    assert asked[1]["tools"] == [ADD]
    assert {0.25, 0.5} == {v for k, v in summary.steps[0].metrics.items() if "same_" in k}


async def test_the_judge_scores_text_against_the_recorded_reply(tmp_path, vllm, backend):
    vllm.respond = by_turn([Reply(None, [call("add", a=1, b=2)]), "No."], ["Three.", "Four."])
    with FakeLLM(rule=lambda messages: float(messages[-1]["content"] == "Three.")) as llm:
        judge = {"model": llm.model, "api_base": llm.url}
        config = config_of(tmp_path, [conversation("one")], {"validation_fraction": 0}, judge=judge)
        await run(config, tmp_path / "run", backend, None)

    assert rewards_of(backend.batches[0]) == [[0, 0, 1, 1]] * 2
    (request,) = llm.requests
    assert all(
        "The sum is 3." in each[0]["content"] for each in shown_trajectories(request).values()
    )


@pytest.mark.parametrize("opening", ["question {}", "Hi"])
async def test_a_conversation_stays_on_one_side_and_out_of_the_warm_start(
    tmp_path, backend, opening
):
    rows = []
    for n in range(20):  # Each chat is two calls, of which the second repeats the first.
        start = [
            {"role": "user", "content": opening.format(n)},
            {"role": "assistant", "content": "?"},
        ]
        first = [
            *start,
            {"role": "user", "content": f"mine {n}"},
            {"role": "assistant", "content": "a"},
        ]
        more = [{"role": "user", "content": "and?"}, {"role": "assistant", "content": "b"}]
        rows += [{"id": f"{n}a", "messages": first}, {"id": f"{n}b", "messages": first + more}]
    warm_start = {"transcripts": str(tmp_path / "good.jsonl")}
    config = config_of(tmp_path, rows, {"validation_fraction": 0.2}, warm_start=warm_start)

    await run(config, tmp_path / "run", backend, None)

    tasks = await tasks_of(config, tmp_path / "run", 0)
    train, held = ({t.row["transcript"][:-1] for t in s} for s in (tasks.train, tasks.validation))
    assert (len(train), len(held), len(tasks.train), len(tasks.validation)) == (16, 4, 80, 20)
    taught = {m["content"] for b in backend.supervised for turn in b.turns for m in turn.messages}
    assert {text[5:] for text in taught if text.startswith("mine")} == train


async def test_only_good_transcripts_and_their_learned_replies_are_tasks(tmp_path):
    rows = [conversation("good", reward=1), conversation("bad", reward=0), conversation("unrated")]
    rows += [conversation("Held out", reward=1)]
    rows[0]["messages"][1]["weight"] = 0
    tasks = {"validation_fraction": 0, "test": write_tasks(tmp_path / "test.jsonl", ["held out"])}

    found = await tasks_of(config_of(tmp_path, rows, tasks), tmp_path, 0)
    assert [(t.row["transcript"], t.row["kind"]) for t in found.train] == [
        *[("good", "text"), ("unrated", "call"), ("unrated", "text")]
    ]
    assert found.train[0].row[RECORDED]["content"] == "The sum is 3."
    said = " ".join(found.warnings)
    assert "1 with a reward under 1" in said and "1 with a validation or test" in said
    assert "1 of 4 transcripts have no reward" in said

    strict = await tasks_of(
        config_of(tmp_path, rows, tasks | {"require_reward": True}), tmp_path, 0
    )
    assert [task.row["transcript"] for task in strict.train] == ["good"]
    with pytest.raises(UsageError, match=r"No transcript .* is left to replay.*under 1"):
        await tasks_of(config_of(tmp_path, rows[1:2]), tmp_path, 0)


async def test_a_run_goes_on_with_its_own_transcripts_as_more_arrive(tmp_path, vllm, backend):
    rows = [conversation(f"question {n}") for n in range(10)]
    await run(config_of(tmp_path, rows), tmp_path / "run", backend, None)
    config = config_of(tmp_path, [conversation("new")], train={"steps": 2})

    summary = await run(config, tmp_path / "run", ScriptedBackend(vllm), None)

    assert len(summary.steps) == 2 and summary.evals[-1].tasks == 2
    assert "new" not in {
        t.turns[0].request["messages"][0]["content"] for t in trajectories(tmp_path)
    }


async def test_a_validation_file_is_run_by_the_real_agent(tmp_path, backend):
    ran = []

    @rft_handler
    async def agent(payload):
        ran.append(payload["prompt"])
        return {"reward": len((await ask(payload["prompt"])).message.content)}

    tasks = {"validation": write_tasks(tmp_path / "validation.jsonl", ["real"])}
    config = config_of(tmp_path, [conversation("one")], tasks)
    summary = await run(config, tmp_path / "run", backend, agent)
    assert set(ran) == {"real"} and summary.evals[0].reward_mean == len("Hello.")


async def test_check(tmp_path, vllm, backend):
    vllm.respond = by_turn([Reply(None, [call("add", a=1, b=2)]), "No."], ["The sum.", "No."])
    config = config_of(tmp_path, [conversation(f"question {n}") for n in range(5)])
    report = await check(config, backends=lambda *_: backend)
    assert report.problems == [] and report.groups_with_signal


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"transcripts": "a", "train": "b"}, "`transcripts` and `train` both"),
        ({"train": "b", "min_reward": 1}, "choose among `transcripts`"),
    ],
)
def test_settings_that_clash(tasks, message):
    with pytest.raises(UsageError, match=message):
        load_config({"model": "m", "tasks": tasks})
