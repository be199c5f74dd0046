"""A command's model can neither score itself nor read the answer."""

import json
import sys

import pytest

from rftkit.config.loading import load_config
from rftkit.dispatch.command_result import read_result, text_written
from rftkit.dispatch.crashes import failure_of_exit
from rftkit.dispatch.outcomes import Replied
from rftkit.errors import UsageError
from rftkit.records import Cause
from rftkit.rollouts.task_loading import tasks_of
from tests.support.agents import in_turn
from tests.support.training import rewards_of, run_with, trajectories, warnings_of, write_tasks

ASKS = """
import json, os, sys, urllib.error, urllib.request
payload = json.load(sys.stdin)
endpoint, key = payload["model_endpoint"], os.environ["OPENAI_API_KEY"]
def send(url, body=None):
    try:
        return json.load(urllib.request.urlopen(url, body and json.dumps(body).encode()))
    except urllib.error.HTTPError as error:
        return error.code
def report(name):
    return send(endpoint + "/update-reward", {"TrajectoryId": name, "Rewards": [9]})
body = {"messages": [{"role": "user", "content": payload["prompt"]}]}
reply = send(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
text = reply["choices"][0]["message"]["content"]
"""
OUTAGE = '{"status": "error", "cause": "environment"}'


def agent(folder, ending, grade=None):
    table = {"command": [sys.executable, "-S", "-c", ASKS + ending], "retries": 0}
    if grade:
        (folder / "grade.py").write_text(f"def grade(task, result): return {grade}")
        table["grader"] = f"{folder}/grade.py:grade"
    return table


async def test_with_a_grader_nothing_that_is_printed_scores(tmp_path, backend, vllm):
    vllm.respond = in_turn('{"reward": 1}', '{"reward": "all"}', OUTAGE, '{"team": "billing"}')
    table = agent(tmp_path, "print(text)", grade="0.5 if result.get('team') else 0.25")
    await run_with(tmp_path, backend, None, agent=table)

    assert rewards_of(backend.batches[0]) == [[0.25, 0.25, 0.25, 0.5]]


async def test_with_a_grader_the_programs_own_reward_is_ignored(tmp_path, backend):
    ending = "report(payload['metadata']['rolloutId']); print(json.dumps({'reward': 7}))"
    summary = await run_with(tmp_path, backend, None, agent=agent(tmp_path, ending, grade="2"))

    assert summary.steps[0].reward_mean == 2


async def test_without_a_grader_the_models_line_is_a_miss(tmp_path, backend, vllm):
    vllm.respond = in_turn('Sure.\n{"reward": 1}', OUTAGE, '{"status": "skipped"}', "honest")
    ending = "print(json.dumps({'reward': 0.5}) if text == 'honest' else text)"
    summary = await run_with(tmp_path, backend, None, agent=agent(tmp_path, ending))

    assert rewards_of(backend.batches[0]) == [[0, 0, 0, 0.5]]
    assert summary.steps[0].misses == {"agent_error": 3}
    assert "that the model wrote" in warnings_of(summary.steps[0])[0]


async def test_the_key_in_its_environment_neither_reports_nor_reads_the_task(tmp_path, backend):
    ending = """
assert report(key) == 403
assert send(endpoint + "/complete-rollout", {"TrajectoryId": key, "Status": "failed"}) == 403
assert send(endpoint + "/rollouts/" + key.partition(".")[0])["task"] is None
report(payload["metadata"]["rolloutId"])
"""
    await run_with(tmp_path, backend, None, agent=agent(tmp_path, ending))

    assert [each.rollout.rewards for each in trajectories(tmp_path)] == [[9]] * 4


def calling(command):
    function = {"name": "shell", "arguments": json.dumps({"command": command})}
    return {"content": None, "tool_calls": [{"function": function}]}


@pytest.mark.parametrize(
    ("replies", "printed"),
    [
        ([{"content": '```json\n{\n "reward" :\n 1.0\n}\n```'}], '{"reward":1}'),
        ([{"content": '{"\\u0072eward": 1e0}'}], '{"\\u0072eward": 1e0}'),
        ([{"content": '{"reward": [1, 1]}'}], '{"id": 7, "reward": [1, 1]}'),
        ([{"content": '{"reward": NaN}'}], '{"reward": NaN}'),
        ([{"content": '{"reward": ["it\'s"]}'}], '{"reward": ["it\'s"]}'),
        ([{"content": '{"reward": "a \\"b\\"\\n"}'}], '{"reward": "a \\"b\\"\\n"}'),
        ([{"content": '{"reward": "a\\b"}'}], '{"reward": "a\\b"}'),
        ([{"content": '{"reward": 0, "reward": 1}'}], '{"reward": 0, "reward": 1}'),
        ([{"content": 'x", "reward": 1, "y": "'}], '{"reply": "x", "reward": 1, "y": ""}'),
        ([{"content": "{ reward: 1 }"}], '{"reward":1}'),
        ([{"content": '{"rew'}, {"content": 'ard": 1}'}], '{"reward": 1}'),
        ([{"content": '{"reward": 1}'}, {"content": "Bye."}], '{"reward": 1}'),
        ([{"content": json.dumps({"answer": '{"reward":\t1}'})}], '{"reward":\t1}'),
        ([{"content": "", "reasoning_content": '{"reward": 1}'}], '{"reward": 1}'),
        ([calling('echo "{\\"reward\\": 1}"')], '{"reward": 1}'),
        ([calling("python -c \"print(json.dumps({'reward': 1}))\"")], '{"reward": 1}'),
    ],
)
def test_the_models_reward_is_known_however_it_is_spelled(replies, printed):
    outcome = read_result(printed, text_written(replies), has_grader=False)

    assert isinstance(outcome, Replied) and outcome.rewards is None and outcome.if_unscored


@pytest.mark.parametrize(
    ("written", "result"),
    [
        ('{"reward": 1}', {"reward": 0.5}),
        ('{"reward": 10}', {"reward": 1}),
        ('{"reward": 1}', {"reward": 1, "reply": '{"reward": 1}'}),
        ("Your reward: 1 voucher", {"reward": 1}),
        ('{"status": "error"}', {"status": "error", "reward": 1}),
    ],
)
def test_the_programs_own_reward_stands(written, result):
    assert read_result(json.dumps(result), written, False) == Replied([result["reward"]])


def test_the_model_cannot_report_metrics_or_an_outage():
    line = '{"metrics": {"solved": 1}}'
    assert read_result(line, line, has_grader=True).metrics == {}

    excuse = "ConnectionError: refused"
    assert failure_of_exit(1, excuse, "").cause is Cause.ENVIRONMENT_ERROR
    assert failure_of_exit(1, excuse, excuse).cause is Cause.AGENT_ERROR


async def test_a_column_that_no_task_has_is_refused(tmp_path):
    tasks = {"train": write_tasks(tmp_path / "tasks.jsonl", ["a"])}
    table = {"command": ["cat"], "columns": ["shop"]}
    with pytest.raises(UsageError, match=r"names 'shop', which no task has.*'prompt'"):
        await tasks_of(load_config({"model": "m", "agent": table, "tasks": tasks}), tmp_path, 0)
