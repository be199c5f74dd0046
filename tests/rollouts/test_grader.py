"""`agent.grader` in a whole run, over a scripted model."""

import itertools
import sys

import pytest

from rftkit import rft_handler
from rftkit.errors import RunError, UsageError
from rftkit.records import Cause
from rftkit.rollouts import executor
from tests.support.agents import in_turn
from tests.support.training import ask, rewards_of, run_with, trajectories

WRITES_A_FILE = """
import json, os, sys, urllib.request
body = {"messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urllib.request.urlopen(url, json.dumps(body).encode()))
text = reply["choices"][0]["message"]["content"]
if text == "crash":
    sys.exit("The reply made no sense.")
if text != "nothing":
    with open("answer.txt", "w") as file:
        file.write(text)
print("Written.")
"""
COMMAND = [sys.executable, "-S", "-c", WRITES_A_FILE]
UNREWARDED = """
from dataclasses import make_dataclass
from urllib.request import Request, urlopen
from rftkit import current_rollout, rft_handler

@rft_handler
def agent(payload):
    rollout, body = current_rollout(), b'{"messages": [{"role": "user", "content": "Hi"}]}'
    urlopen(Request(f"{rollout.base_url}/chat/completions", body, rollout.headers))
    return make_dataclass("Result", ["words"])(["a", "b"])
"""


@pytest.fixture(autouse=True)
def no_waiting_for_rewards(monkeypatch):
    """A rollout that waited for a report would now run into its deadline."""
    monkeypatch.setattr(executor, "REWARD_GRACE", 3600)


def table(folder, source, **keys):
    (folder / "grade.py").write_text(f"import rftkit\n{source}\n")
    return {"grader": f"{folder}/grade.py:grade", "timeout": 60, "retries": 0, **keys}


def returning(*results):
    upcoming = itertools.cycle(results)

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        return next(upcoming)

    return agent


async def test_it_reads_a_commands_folder_and_crashes_are_misses(tmp_path, backend, vllm):
    vllm.respond = in_turn("a", "aaa", "nothing", "crash")
    grade = """def grade(task, result, folder):
    assert result == {"output": "Written."}
    return (folder / "answer.txt").read_text().count(task["prompt"])"""
    summary = await run_with(tmp_path, backend, None, agent=table(tmp_path, grade, command=COMMAND))

    assert rewards_of(backend.batches[0]) == [[0, 0, 1, 3]]
    assert summary.steps[0].misses == {"agent_error": 2}
    errors = sorted(t.rollout.failure.error for t in trajectories(tmp_path) if t.rollout.failure)
    assert (
        errors[0].startswith("In the grader: FileNotFoundError") and "grade.py, line" in errors[0]
    )
    assert errors[1].endswith("The reply made no sense.")


async def test_a_command_that_has_ended_is_not_waited_for(tmp_path, backend):
    agent = {"command": COMMAND, "timeout": 60, "retries": 0}
    with pytest.raises(RunError, match=r"(?s)no_reward.*agent\.grader"):
        await run_with(tmp_path, backend, None, agent=agent)


async def test_it_gets_the_whole_result_from_another_process(tmp_path, backend):
    (tmp_path / "agent.py").write_text(UNREWARDED)
    grade = "def grade(task, result): return len(result['words'])"
    agent = table(tmp_path, grade, target=f"{tmp_path}/agent.py:agent", processes=1)
    summary = await run_with(tmp_path, backend, None, agent=agent)

    assert summary.steps[0].reward_mean == 2


async def test_the_agents_own_reward_stands_and_metrics_are_joined(tmp_path, backend):
    grade = "async def grade(task, result): return {'reward': 5, 'metrics': {'graded': 1}}"
    agent = returning({"reward": 0}, {"metrics": {"own": 2}})
    summary = await run_with(tmp_path, backend, agent, agent=table(tmp_path, grade))

    assert rewards_of(backend.batches[0]) == [[0, 0, 5, 5]]
    assert {"agent/graded": 1, "agent/own": 2}.items() <= summary.steps[0].metrics.items()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ConnectionError('The database is down.')", Cause.ENVIRONMENT_ERROR),
        ("rftkit.environment_failed('Down.'); return 1", Cause.ENVIRONMENT_ERROR),
        ("rftkit.environment_failed('Down.'); return 1 / 0", Cause.ENVIRONMENT_ERROR),
        ("return 'good'", Cause.INVALID_REWARD),
        ("return float('nan')", Cause.INVALID_REWARD),
        ("return None", Cause.NO_REWARD),
        ("return {'status': 'skipped'}", Cause.SKIPPED),
    ],
)
async def test_a_fault_that_is_not_the_models_is_never_scored(tmp_path, backend, body, cause):
    agent = table(tmp_path, f"def grade(task, result): {body}")
    with pytest.raises(RunError, match=f"4 rollouts failed with {cause.value}"):
        await run_with(tmp_path, backend, returning("text"), agent=agent)

    assert not backend.batches


async def test_its_own_model_calls_are_not_trained(tmp_path, backend):
    grade = "def grade(task, result): return rftkit.rollout_for_model_call() is None"
    summary = await run_with(tmp_path, backend, returning("text"), agent=table(tmp_path, grade))

    assert summary.steps[0].reward_mean == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no function named 'grade'. Correct agent.grader"),
        ("import absent_package", "The grader .* failed to import"),
        ("grade = 1", r"a function of \(task, result\)"),
        ("def grade(result): ...", r"a function of \(task, result\)"),
        ("def grade(task, result, folder): ...", "With agent.command it may also take"),
    ],
)
async def test_an_unusable_grader_is_refused_at_the_start(tmp_path, backend, source, message):
    with pytest.raises(UsageError, match=message):
        await run_with(tmp_path, backend, returning("text"), agent=table(tmp_path, source))
