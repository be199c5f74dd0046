"""`agent.command` with real programs, against the real runtime and store."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from rftkit.dispatch import Replied
from rftkit.errors import UsageError
from rftkit.records import Cause, Failure
from tests.support.dispatch import cancel, is_gone, rigged, start
from tests.support.runtime import until

NODE_AGENT = """
const { prompt } = JSON.parse(require("fs").readFileSync(0, "utf8"));
const { env } = process;
const [url, headers] = process.argv[2] === "openai"
  ? [`${env.OPENAI_BASE_URL}/chat/completions`, { authorization: `Bearer ${env.OPENAI_API_KEY}` }]
  : [`${env.ANTHROPIC_BASE_URL}/v1/messages`, { "x-api-key": env.ANTHROPIC_API_KEY }];
const body = { model: "any", max_tokens: 9, messages: [{ role: "user", content: prompt }] };
fetch(url, { method: "POST", headers, body: JSON.stringify(body) })
  .then((reply) => console.log(JSON.stringify({ reward: reply.ok ? Number(prompt) : -1 })));
"""


async def outcome_of(folder, *command, **row):
    async with rigged(folder, root=folder, command=list(command)) as rig:
        return (await rig.run(**row)).outcome


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_each_process_reaches_its_own_rollout(tmp_path, api):
    (tmp_path / "agent.js").write_text(NODE_AGENT)
    async with rigged(tmp_path, root=tmp_path, command=["node", "agent.js", api]) as rig:
        everyone = await asyncio.gather(*(rig.run(prompt=str(n)) for n in range(4)))

    for n, ended in enumerate(everyone):
        assert ended.rollout.rewards == [n]
        assert [turn.request["messages"][0]["content"] for turn in ended.turns] == [str(n)]


async def test_it_gets_only_harmless_variables_and_those_named(tmp_path, monkeypatch):
    secrets = ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN")
    for name in (*secrets, "WANDB_API_KEY", "RFT_ADMIN_TOKEN", "HTTPS_PROXY", "ANYTHING"):
        monkeypatch.setenv(name, "the-users-own")
    monkeypatch.setenv("DATABASE_URL", "kept")
    monkeypatch.setenv("LANG", "C")
    monkeypatch.setenv("no_proxy", "intranet")
    async with rigged(tmp_path, command=["env"], env=["DATABASE_URL", "OPENAI_API_KEY"]) as rig:
        printed = (await rig.run()).outcome.result["output"]

    assert "the-users-own" not in printed and rig.live.wire_id not in printed
    assert {"DATABASE_URL=kept", "LANG=C", "no_proxy=intranet,127.0.0.1"} <= set(printed.split())


async def test_a_named_variable_must_be_set():
    with pytest.raises(UsageError, match=r"agent\.env names DATABSE_URL, which the trainer's"):
        await start(command=["env"], env=["PATH", "DATABSE_URL"])


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ({}, {"prompt", "folder", "answer", "shop"}),
        ({"grader": "grade.py:grade"}, {"prompt"}),
        ({"grader": "grade.py:grade", "columns": ["shop"]}, {"prompt", "shop"}),
        ({"columns": []}, {"prompt"}),
    ],
)
async def test_the_columns_that_it_gets(tmp_path, table, columns):
    async with rigged(tmp_path, command=["cat"], **table) as rig:
        payload = (await rig.run(answer="forty-two", shop="Leeds")).outcome.result

    assert payload["prompt"] == "Hi" and set(payload["instance"]) == columns
    assert ("forty-two" in json.dumps(payload)) == ("answer" in columns)


async def test_standard_input_cannot_be_read_twice(tmp_path):
    outcome = await outcome_of(tmp_path, "sh", "-c", "cat > /dev/null; cat /dev/stdin")

    assert outcome.result == {"output": ""}


async def test_each_rollout_has_an_empty_folder_that_is_then_removed(tmp_path):
    async with rigged(tmp_path, command=["sh", "-c", "ls -A; touch left; pwd"]) as rig:
        first, second = (await rig.run()).outcome, (await rig.run()).outcome

    assert first.folder != second.folder
    for outcome in (first, second):
        assert Path(outcome.result["output"]) == outcome.folder.resolve()
        assert not outcome.folder.exists()


async def test_files_beside_the_config_are_found_and_text_stays_text(tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / "rules.txt").touch()
    (program := tmp_path / "my agent").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    texts = ["test", ".", "", "$(touch x); *", "x" * 5000]
    outcome = await outcome_of(tmp_path, "./my agent", "rules.txt", "./test", *texts)

    paths = [str(tmp_path / "rules.txt"), str(tmp_path / "test")]
    assert outcome.result["output"].splitlines() == paths + texts


async def test_a_large_task_arrives_whole_and_need_not_be_read(tmp_path):
    prompt = "Grüße\n`id` " * 2**17

    assert (await outcome_of(tmp_path, "cat", prompt=prompt)).result["prompt"] == prompt
    assert (await outcome_of(tmp_path, "true", prompt=prompt)).result == {"output": ""}


@pytest.mark.parametrize(
    ("printed", "outcome", "result"),
    [
        ('log\\n{"reward": 2, "metrics": {"n": 1}}\\n\\n', Replied([2], {"n": 1}), None),
        ('{"reward": 2}\\nDone.\\n', Replied(None), {"output": '{"reward": 2}\nDone.'}),
        ("42", Replied(None), {"output": "42"}),
        ("caf\\351", Replied(None), {"output": "caf\ufffd"}),
        ('{"status": "processing"}', Replied(None), {"status": "processing"}),
        ('{"status": "error", "error": "No."}', Failure(Cause.AGENT_ERROR, "No."), None),
    ],
)
async def test_the_last_line_is_the_result(tmp_path, printed, outcome, result):
    found = await outcome_of(tmp_path, "printf", printed)

    assert found == outcome
    assert result is None or found.result == result


async def test_a_failure_shows_the_end_of_standard_error_without_the_secret(tmp_path):
    script = """seq 200000 >&2; echo "No luck with $OPENAI_API_KEY" >&2; echo '{"reward": 1}'"""
    outcome = await outcome_of(tmp_path, "sh", "-c", f"{script}; exit 3")

    assert outcome.cause is Cause.AGENT_ERROR
    assert outcome.error.startswith("The command exited with status 3.")
    assert "200000\nNo luck with" in outcome.error and "rfts_" not in outcome.error


def python(code):
    return sys.executable, "-S", "-c", code


LOGS = "import traceback\ntry: raise TimeoutError\nexcept OSError: traceback.print_exc()\n"
WRAPS = "try: raise ConnectionResetError\nexcept OSError as e: raise ValueError('x') from e"
SAYS = json.dumps({"status": "error", "cause": "environment"})
NODE_WRAPS = "throw new Error('x', { cause: new Error('connect ECONNREFUSED 127.0.0.1:9') })"
NODE_LIMITED = "throw new Error('429 Slow down')"
NODE_LOGS = "console.error(new Error('socket hang up')); null.team"


@pytest.mark.parametrize(
    ("command", "cause", "said"),
    [
        (python(WRAPS), Cause.ENVIRONMENT_ERROR, "status 1 (ValueError: x)"),
        (python(LOGS + "{}['team']"), Cause.AGENT_ERROR, "(KeyError: 'team')"),
        (python("int('TimeoutError: 503')"), Cause.AGENT_ERROR, "(ValueError: invalid literal"),
        (("node", "-e", NODE_WRAPS), Cause.ENVIRONMENT_ERROR, "(Error: x)"),
        (("node", "-e", NODE_LIMITED), Cause.ENVIRONMENT_ERROR, "(Error: 429 Slow down)"),
        (("node", "-e", NODE_LOGS), Cause.AGENT_ERROR, "(TypeError: Cannot read"),
        (("node", "absent.js"), Cause.AGENT_ERROR, "<working folder>/absent.js"),
        (("sh", "-c", f"echo '{SAYS}'; exit 1"), Cause.ENVIRONMENT_ERROR, ""),
        (("sh", "-c", "kill -9 $$"), Cause.ENVIRONMENT_ERROR, "lack of memory"),
        (("false",), Cause.AGENT_ERROR, "nothing on standard error"),
        (("yes",), Cause.AGENT_ERROR, "more than 16 MiB"),
    ],
)
async def test_who_is_blamed_for_a_crash(tmp_path, command, cause, said):
    outcome = await outcome_of(tmp_path, *command)

    assert outcome.cause is cause and said in outcome.error


@pytest.mark.parametrize("ending", ["wait", "exit"])
async def test_its_children_end_with_it_or_at_its_deadline(tmp_path, ending):
    script = f'trap "" TERM; sleep 600 & echo $$ $! >> "$0/started"; {ending}'
    async with rigged(tmp_path, command=["sh", "-c", script, str(tmp_path)]) as rig:
        await (cancel(await rig.begin()) if ending == "wait" else rig.run())

        assert len(rig.traces("started")) == 2
        await until(lambda: all(map(is_gone, rig.traces("started"))))


@pytest.mark.parametrize(
    ("program", "fix"),
    [
        ("no-such-program", "on the PATH. Install it"),
        ("bin/agent", "bin/agent. Install it"),
        ("node agent.js", "give each word apart"),
        ("agent.js", "Name its interpreter"),
    ],
)
async def test_a_missing_program_is_refused_at_the_start(tmp_path, program, fix):
    (tmp_path / "agent.js").touch()
    with pytest.raises(UsageError, match=fix):
        await start(root=tmp_path, command=[program])
