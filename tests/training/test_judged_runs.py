"""Whole runs with a judge, through real LiteLLM and real RULER."""

import pytest

from rftkit import rft_handler
from rftkit.config.loading import load_config
from rftkit.errors import RunError, UsageError
from rftkit.store import Store
from tests.support.agents import graded, in_turn, unrewarded
from tests.support.fake_llm import Error, FakeLLM, last_reply, scores_json, shown_trajectories
from tests.support.training import ask, client, rewards_of, run_with, trajectories, warnings_of


@pytest.fixture
def llm(vllm):
    """The policy says a number, and the judge gives it that score."""
    vllm.respond = in_turn("0.2", "0.4", "0.6", "0.8")
    with FakeLLM(rule=lambda messages: float(last_reply(messages))) as server:
        yield server


def judge(llm, **settings):
    return {"model": llm.model, "api_base": llm.url, "retries": 2, "backoff": 0, **settings}


@pytest.mark.parametrize(
    ("agent", "expected"),
    [(unrewarded, [0.2, 0.4, 0.6, 0.8]), (graded(lambda text: 2), [1.55, 1.6, 1.65, 1.7])],
)
async def test_the_judge_alone_and_weighted(tmp_path, backend, llm, agent, expected):
    await run_with(tmp_path, backend, agent, judge=judge(llm, weight=0.25))
    assert rewards_of(backend.batches[0]) == [pytest.approx(expected)]
    for trajectory in trajectories(tmp_path):
        rollout = trajectory.rollout
        assert rollout.rewards == (None if agent is unrewarded else [2])
        assert rollout.score_details["explanation"] == f"The rule gives {rollout.score}."


async def test_rewritten_histories_are_judged_and_trained_whole(tmp_path, backend, vllm, llm):
    @rft_handler
    async def agent(payload):
        first = (await ask(payload["prompt"])).message.content
        await ask("You are the sub-agent.")
        for history in (first[:2], "A summary of it all."):
            turns = zip(("user", "assistant", "user"), ("a", history, "Go on."), strict=True)
            messages = [{"role": role, "content": text} for role, text in turns]
            await client.chat.completions.create(model="prod", messages=messages)

    vllm.respond = in_turn(*(f"0.{n}" for n in range(11, 27)))
    summary = await run_with(tmp_path, backend, agent, judge=judge(llm))

    sampled = sum(reply["usage"]["completion_tokens"] for reply in vllm.replies)
    assert summary.steps[0].trained_tokens == sampled
    (request,) = llm.requests
    said = [m["content"] for each in shown_trajectories(request).values() for m in each]
    assert all(said.count(f"0.{n}") == 1 for n in range(11, 27))


def with_scores(change):
    def reply(body):
        pairs = [(name, float(last_reply(m))) for name, m in shown_trajectories(body).items()]
        return scores_json(change(pairs))

    return reply


OUT_OF_RANGE = with_scores(lambda pairs: [(name, 15) for name, _ in pairs])


@pytest.mark.parametrize(
    "script",
    [
        [OUT_OF_RANGE, with_scores(lambda pairs: [(name, "good") for name, _ in pairs])],
        [with_scores(lambda pairs: pairs[1:]), with_scores(lambda pairs: [pairs[1], *pairs[1:]])],
        [lambda body: f"```json\n{with_scores(reversed)(body)}\n```"],
        [Error(429), Error(429)],
    ],
)
async def test_each_rollout_gets_its_own_score_in_the_end(tmp_path, backend, llm, script):
    llm.script.extend(script)
    await run_with(tmp_path, backend, unrewarded, judge=judge(llm))
    ((*group,),) = backend.batches[0]
    said = [float(m.turns[0].response["choices"][0]["message"]["content"]) for m in group]
    assert [member.reward for member in group] == said
    assert (len(group), len(llm.script)) == (4, 0)


async def test_a_group_that_stays_unscored_is_left_out(tmp_path, backend, vllm, llm):
    replies = {"a": in_turn("0.1", "0.9"), "hard": in_turn("0.3", "0.7")}
    vllm.respond = lambda request: replies[request["messages"][0]["content"]](request)
    llm.always = lambda body: (
        OUT_OF_RANGE(body) if "0.3" in body["messages"][1]["content"] else None
    )
    (step,) = (await run_with(tmp_path, backend, unrewarded, "a", "hard", judge=judge(llm))).steps
    assert rewards_of(backend.batches[0]) == [[0.1, 0.1, 0.9, 0.9]]
    assert step.failures == {"unscored": 4}
    assert "the score 15 is not from 0 to 1" in warnings_of(step)[0]


@pytest.mark.parametrize(("reply", "said"), [(Error(500), "scripted failure"), ("", "sent: ''")])
async def test_an_outage_stops_the_run_and_costs_no_rollout(
    tmp_path, backend, vllm, llm, reply, said
):
    llm.always = reply
    with pytest.raises(RunError, match=said):
        await run_with(tmp_path, backend, unrewarded, judge=judge(llm))
    with Store.read(tmp_path / "run") as store:
        record, steps = store.run(), store.steps()
    assert (record["status"], steps, backend.batches) == ("failed", [], [])
    assert said in record["error"] and record["ended_at"] > record["started_at"]

    llm.always = None
    summary = await run_with(tmp_path, backend, unrewarded, judge=judge(llm))
    assert (summary.status, summary.record["error"], len(vllm.requests)) == ("completed", None, 4)
    assert rewards_of(backend.batches[0]) == [[0.2, 0.4, 0.6, 0.8]]


async def test_a_judge_that_sees_no_difference_is_named(tmp_path, backend, llm):
    llm.rule = lambda messages: 0.5
    summary = await run_with(tmp_path, backend, unrewarded, judge=judge(llm))
    assert "judge.rubric" in warnings_of(summary.steps[0])[0]


def validating(vllm):
    """The trained policy is better on two validation tasks, as good on one, worse on one."""
    training, tuned = vllm.respond, {"w": "0.9", "x": "0.8", "y": "0.5", "z": "0.1"}

    def respond(request):
        prompt = request["messages"][0]["content"]
        if prompt not in tuned:
            return training(request)
        return "0.5" if request["model"] == "policy@0" else tuned[prompt]

    vllm.respond = respond


async def test_validation_by_win_rate_survives_an_outage(tmp_path, backend, vllm, llm):
    validating(vllm)
    llm.script.append(None)
    llm.always, tables = Error(500), {"judge": judge(llm), "validation": "wxyz"}
    with pytest.raises(RunError, match="could not compare 3 of 4"):
        await run_with(tmp_path, backend, unrewarded, **tables)

    llm.always = None
    summary = await run_with(tmp_path, backend, unrewarded, **tables)
    assert [(e.reward_mean, e.metrics["win_rate"]) for e in summary.evals] == [
        (0.5,) * 2,
        (0.625,) * 2,
    ]
    assert "wins 62.5% against the base model" in str(summary)
    assert len(vllm.requests) == 12


async def test_a_weighted_run_is_validated_by_the_agents_rewards(tmp_path, backend, vllm, llm):
    validating(vllm)
    summary = await run_with(tmp_path, backend, graded(float), judge=judge(llm), validation="wxyz")
    assert [e.reward_mean for e in summary.evals] == pytest.approx([0.5, 0.575])
    assert len(llm.requests) == 1


LOCAL = {"model": "openai/mine", "api_base": "http://127.0.0.1:9/v1", "api_key_env": "MY_KEY"}


@pytest.mark.parametrize(("tasks", "judging"), [(LOCAL, {"rubric": "Be brief."}), ({}, LOCAL)])
def test_the_writer_and_the_judge_lend_each_other_their_model(tasks, judging):
    config = load_config(
        {"model": "m", "tasks": {"description": "Add.", **tasks}, "judge": judging}
    )
    assert config.tasks.model_dump(include=set(LOCAL)) == LOCAL
    assert config.judge.model_dump(include=set(LOCAL)) == LOCAL


@pytest.mark.parametrize("other", [{"model": "openai/other"}, {"api_base": "http://127.0.0.1:8"}])
def test_a_key_is_not_lent_to_another_server(other):
    config = load_config({"model": "m", "tasks": {"description": "Add.", **LOCAL}, "judge": other})
    assert config.judge.api_key_env is None


def test_a_description_needs_some_model():
    with pytest.raises(UsageError, match=r"judge\.model is required"):
        load_config({"model": "m", "tasks": {"description": "Add."}})
