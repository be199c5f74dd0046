"""What the pages say, against what training did."""

import shutil
from statistics import fmean, pstdev

import pytest
from tokenizers import Tokenizer, decoders, models

from rftkit import rft_handler
from rftkit.records import (
    Blame,
    Cause,
    FailedRollout,
    RolloutRecord,
    Slot,
    Status,
    Step,
    Task,
    Turn,
)
from rftkit.rollouts.failures import failure_alarms
from rftkit.store import Store
from rftkit.ui import search
from rftkit.ui.alarms import alarms
from rftkit.ui.conversation import conversation
from rftkit.ui.groups import step_page
from rftkit.ui.runs import Run, find_runs
from rftkit.ui.tokens import find_tokenizer, pieces
from rftkit.ui.validation import task_page, validation_page
from tests.support import tiny_models, training
from tests.support.fake_vllm import FakeVllm, Reply, call
from tests.ui.runs import user
from tests.ui.support import ask


@pytest.fixture
def scripted(made):
    with Store.read(made.folder / "scripted") as store:
        yield Run("scripted", store)


def test_each_turn_has_the_advantage_that_the_backend_was_given(made, scripted):
    given = {}
    for group in (group for batch in made.batches for group in batch):
        rewards = [member.reward for member in group]
        for member in group:
            advantage = (member.reward - fmean(rewards)) / (pstdev(rewards) + 1e-6)
            given[member.turns[0].response["id"]] = advantage
    shown, left_out = {}, []
    for step in scripted.steps:
        rollouts = [r for g in step_page(scripted, step.step)["groups"] for r in g["rollouts"]]
        left_out += [each["failure"].cause for each in rollouts if "reward" not in each]
        counted = [each for each in rollouts if "reward" in each]
        assert fmean(each["reward"] for each in counted) == pytest.approx(step.reward_mean)
        for each in counted:
            turns = scripted.store.trajectory(each["id"]).turns
            shown |= zip((turn.response["id"] for turn in turns), each["advantages"], strict=True)
    assert len(given) == 48
    assert shown == pytest.approx(given)
    assert left_out == [Cause.ENVIRONMENT_ERROR]


async def test_flat_groups_penalties_and_failures_that_only_training_sees(tmp_path):
    answers = iter([{"reward": 1}, {}, {"reward": 1}, None, {"reward": 2}])

    @rft_handler
    async def agent(payload):
        await training.ask("hello")
        return {**next(answers)}

    with FakeVllm() as vllm:
        tables = {"train": {"steps": 2, "group_size": 2}, "agent": {"concurrency": 1}}
        tables["agent"]["error_reward"] = -2
        await training.run_with(tmp_path, training.ScriptedBackend(vllm), agent, **tables)
    with Store.read(tmp_path / "run") as store:
        run = Run("run", store)
        (flat,), (trained,) = (step_page(run, step)["groups"] for step in (1, 2))
        (found,) = search.search_page(run, outcome=Cause.NO_REWARD)["rollouts"]
    assert (flat["outcome"], trained["outcome"]) == ("flat", "trained")
    assert [each.get("advantage") for each in flat["rollouts"]] == [0, 0, None]
    assert found["id"] == flat["rollouts"][2]["id"]
    assert [each["reward"] for each in trained["rollouts"]] == [2, -2]
    assert [each["advantage"] for each in trained["rollouts"]] == pytest.approx([1, -1])


async def test_a_step_keeps_its_advantages_when_the_run_is_resumed_under_other_rules(tmp_path):
    answers = iter([{"reward": 2}, None] * 2)

    @rft_handler
    async def agent(payload):
        await training.ask("hello")
        return {**next(answers)}

    with FakeVllm() as vllm:
        backend = training.ScriptedBackend(vllm)
        for steps, penalty in ((1, -2), (2, -5)):
            tables = {"train": {"steps": steps, "group_size": 2}}
            tables["agent"] = {"concurrency": 1, "error_reward": penalty}
            await training.run_with(tmp_path, backend, agent, **tables)
    with Store.read(tmp_path / "run") as store:
        groups = [step_page(Run("run", store), step)["groups"][0] for step in (1, 2)]
    assert [[each["reward"] for each in group["rollouts"]] for group in groups] == [
        [2, -2],
        [2, -5],
    ]


def test_validation_agrees_with_the_recorded_results(url):
    for run in ("tiny", "scripted"):
        page = ask(url, "validation", run=run)
        means = [fmean(task["rewards"][side] for task in page["tasks"]) for side in (0, 1)]
        assert means == pytest.approx([each["reward_mean"] for each in page["evals"]])
    assert page["changes"] == {"better": 1, "same": 1}
    (better,) = ask(url, "validation", run="scripted", change="better")["tasks"]
    task = ask(url, "task", run="scripted", number=better["number"])
    assert (task["task"], task["history"]) == ({"prompt": "held out"}, [[0, 0], [2, 1]])
    assert [side["policy_step"] for side in task["sides"]] == [0, 2]


async def test_validation_gives_failures_the_rewards_that_were_recorded(tmp_path):
    @rft_handler
    async def agent(payload):
        if payload["prompt"] == "no call":
            return {"reward": -9}
        await training.ask(payload["prompt"])
        if payload["prompt"] == "raises":
            raise ValueError("The tool broke.")
        return {} if payload["prompt"] == "cut short" else {"reward": 1}

    def respond(request):
        cut = request["messages"][0]["content"] == "cut short"
        return Reply("Well", finish_reason="length" if cut else "stop")

    held_out = ("solved", "raises", "cut short", "no call")
    with FakeVllm(respond) as vllm:
        tables = {"validation": held_out, "agent": {"error_reward": -2, "retries": 0}}
        await training.run_with(tmp_path, training.ScriptedBackend(vllm), agent, **tables)
    with Store.read(tmp_path / "run") as store:
        run = Run("run", store)
        page, cut_short = validation_page(run), task_page(run, 2)
    assert [each.reward_mean for each in page["evals"]] == [fmean([1, -2, -2])] * 2
    assert [task["rewards"] for task in page["tasks"]] == [[each] * 2 for each in (1, -2, -2, None)]
    assert cut_short["history"] == [[0, -2], [1, -2]]


@pytest.mark.parametrize(
    ("query", "where", "count"),
    [
        ("NAÏVELY", "assistant", 20),
        ('add({"a": 2', "assistant", 21),
        ("two numbers", "assistant", 21),
        ("held out", "user", 2),
        ("tool broke", "error", 1),
        ("fair attempt", "judge", 16),
        ("finish_reason", None, 0),
        ("%' OR 1 --", None, 0),
    ],
)
def test_search_finds_words_and_not_the_names_of_fields(scripted, monkeypatch, query, where, count):
    # With no time to spare, each answer covers one rollout.
    monkeypatch.setattr(search, "SECONDS", -1)
    pages = [search.search_page(scripted, query, offset=offset) for offset in range(21)]
    assert [(page["searched"], page["total"]) for page in pages] == [(n + 1, 21) for n in range(21)]
    matches = [rollout["match"] for page in pages for rollout in page["rollouts"]]
    assert [(m["where"], m["parts"][1].lower()) for m in matches] == [
        (where, query.lower())
    ] * count


async def test_search_finds_a_long_id_by_the_part_of_it_that_pages_show(tmp_path):
    id_ = "0a1b2c3d-0000-4000-8000-000000000000"
    with Store.open(tmp_path) as store:
        rollout = RolloutRecord(id_, None, 0, Status.PENDING, None, None, False, 0, None)
        await store.recorder().add_rollout(rollout, None)
        found = [search.search_page(Run("run", store), q)["rollouts"] for q in (id_[:8], id_[:4])]
    assert [[each["id"] for each in rollouts] for rollouts in found] == [[id_], []]


async def test_search_marks_the_match_after_a_letter_that_grows_in_lower_case(tmp_path):
    rollout = RolloutRecord(
        "r", Slot("t", "train", 1, 0, 0), 0, Status.PENDING, None, None, False, 0, 0
    )
    with Store.open(tmp_path) as store:
        await store.add_tasks([Task("t", {"prompt": "İzmir İçin No Route found"})])
        await store.recorder().add_rollout(rollout, None)
        (found,) = search.search_page(Run("run", store), "no route")["rollouts"]
    assert found["match"]["parts"] == ["İzmir İçin ", "No Route", " found"]


def turn(messages, reply, prompt_ids, ids, finish_reason="stop"):
    choice = {"message": {"role": "assistant", **reply}, "finish_reason": finish_reason}
    return Turn({"messages": messages}, {"choices": [choice]}, prompt_ids, ids, [], 0, 0, 0)


def test_history_splits_where_the_tokens_stop_continuing():
    question, called = user("Add."), {"content": None, "tool_calls": [call("add", a=1)]}
    as_text = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    result = user("<tool_response>\n1\n</tool_response>")
    second = [question, {"role": "assistant", "content": as_text}, result]
    third = [*second, {"role": "assistant", "content": "One."}, user("Sure?")]
    fourth = [*third, {"role": "assistant", "content": "Ye"}, user("Well?")]
    turns = [
        turn([question], called, [1], [2]),
        turn([user("A sub-task.")], {"content": "Done."}, [7], [8]),
        turn(second, {"content": "One."}, [1, 2, 3], [4]),
        turn(third, {"content": "Ye"}, [1, 2, 3, 9, 5], [6], "length"),
        turn(fourth, {"content": "Yes."}, [1, 2, 3, 9, 5, 6, 7], [8]),
        turn([question, user("In short: 1.")], {"content": "Yes."}, [1, 5], [8]),
    ]
    shown = conversation(turns)
    assert [(each["split"], each["parent"]) for each in shown] == [
        (None, None),
        ("new", None),
        (None, 1),
        ("retokenised", 3),
        (None, 4),
        ("rewritten", 5),
    ]
    assert shown[2]["messages"] == [{"role": "tool", "text": "1", "calls": []}]


def test_tokens_keep_their_spaces_and_characters():
    by_byte = tiny_models.tokenizer().backend_tokenizer
    assert pieces(by_byte, by_byte.encode("ab 日<|end|>").ids) == [
        "ab",
        " ",
        "",
        "",
        "日",
        "<|end|>",
    ]
    by_word = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    by_word.decoder = decoders.Metaspace()
    assert pieces(by_word, [0, 1, 0]) == ["one", " two", " one"]


def test_the_tokenizer_comes_from_the_cache_or_the_run_and_is_never_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert find_tokenizer(tmp_path, "org/model") is None
    cached = tmp_path / "models--org--model"
    tiny_models.tokenizer().save_pretrained(cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    (tmp_path / "tokenizer.json").write_text("damaged")
    assert find_tokenizer(tmp_path, "org/model").id_to_token(0) == "<|end|>"
    assert find_tokenizer(tmp_path, "../not a name") is None
    shutil.copy(cached / "snapshots" / "abc" / "tokenizer.json", tmp_path)
    assert find_tokenizer(tmp_path, "../not a name").id_to_token(0) == "<|end|>"


def test_runs_are_found_and_told_apart(tmp_path):
    for run in ("a/runs/default", "b/runs/default", "b/runs/lr", "b/runs/lr/copy", "c"):
        (tmp_path / run).mkdir(parents=True)
        (tmp_path / run / "store.db").touch()
    found = find_runs([tmp_path / "a", tmp_path / "b/runs", tmp_path / "c", tmp_path / "c"])
    assert list(found) == ["a/runs/default", "b/runs/default", "c", "lr"]


@pytest.mark.parametrize("cause", Cause)
def test_failures_as_training_words_them_add_up_to_one_alarm(cause):
    steps = []
    for step, count in enumerate((1, 5)):
        about = Task("task", {}), cause, f"In step {step}: no", Blame.OTHER
        failures = [FailedRollout(f"id-{n}", *about) for n in range(count)]
        steps.append(Step(step, step, None, 1.0, 0, {}, alarms=failure_alarms(failures)))
    [alarm] = alarms(steps)
    assert alarm["headline"] == f"6 rollouts failed with {cause.value}"
    assert (alarm["cause"], alarm["steps"]) == (cause.value, [1, 0])
    assert alarm["detail"].startswith("In step 1: no.")
