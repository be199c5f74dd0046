"""`eval` and the gate pay for no rollout twice, and use none of another model or agent."""

import asyncio
import tempfile

import pytest

from rftkit import rft_handler
from rftkit.config.loading import load_config
from rftkit.evaluation import measuring
from rftkit.evaluation.comparison import evaluate
from rftkit.rollouts.agent_identity import agent_identity
from rftkit.rollouts.agent_outputs import written_in_a_rollout
from rftkit.rollouts.outside import outside_model
from rftkit.training.run import run
from tests.support.gating import gating, save_adapter, trained_run
from tests.support.hosts import worker
from tests.support.runtime import until
from tests.support.training import write_tasks

ONES = ["1"] * 100
AGENT = """
import os
from pathlib import Path
from openai import OpenAI
from rftkit import rft_handler
from rftkit_adapters.openai import wrap_client
from tools import look_up

PROMPT = (Path(__file__).parent / "prompt.txt").read_text()
client = wrap_client(OpenAI(base_url=os.environ["SHOP_URL"], api_key=os.getenv("SHOP_KEY", "k")))

@rft_handler
def agent(payload):
    client.chat.completions.create(model="big", messages=[{"role": "user", "content": "0"}])
    return 1
"""


def paid(made):
    return len(made.vllm.requests), len(made.llm.requests)


async def test_a_gate_that_is_stopped_goes_on_where_it_was(tmp_path, monkeypatch):
    await trained_run(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with gating(tmp_path, ONES, ONES) as made:
        inner, hung = made.agent().__wrapped__, []

        async def agent(payload):
            if payload["model_name"] == "production" and int(payload["prompt"]) >= 80 and not again:
                hung.append(payload)
                await asyncio.Event().wait()
            return await inner(payload)

        again = False
        first = asyncio.create_task(made.gate(agent=rft_handler(agent)))
        await until(lambda: len(hung) == 16)
        first.cancel()
        await asyncio.wait([first])
        assert paid(made) == (100, 80)

        again = True
        report = await made.gate(agent=rft_handler(agent))
    assert (report.verdict, len(report.tasks), paid(made)) == ("pass", 100, (100, 100))
    assert list(scratch.iterdir()) == []


async def test_only_what_is_new_is_run_unless_all_is_asked_for(tmp_path):
    await trained_run(tmp_path, train={"steps": 2})
    with gating(tmp_path, ONES, ONES) as made:
        made.test_tasks({"prompt": str(n)} for n in range(4))
        await made.gate()
        await made.gate(0.1, backends=None)  # No model is even loaded.
        assert paid(made) == (4, 4)
        made.test_tasks({"prompt": str(n)} for n in (5, 3, 2, 1, 0))
        await made.gate()
        assert paid(made) == (5, 5)
        save_adapter(tmp_path / "run", 1)
        await made.gate()
        assert paid(made) == (10, 5)
        await made.gate(config=made.config(sampling={"max_tokens": 9}))
        assert paid(made) == (15, 5)
        await made.gate(named=True)
        assert paid(made) == (15, 10)
        await made.gate(fresh=True)
        assert paid(made) == (20, 15)


async def test_eval_uses_the_runs_validations_and_the_gates_rollouts(tmp_path, capsys):
    write_tasks(tmp_path / "train.jsonl", "a")
    write_tasks(tmp_path / "validation.jsonl", "vw")
    with gating(tmp_path, ONES[:3], ONES[:3]) as made:
        config, agent = made.config(train={"steps": 1, "groups_per_step": 1}), made.agent()
        replies = iter("0101" * 9)
        made.vllm.respond = lambda request: next(replies)
        await run(config, tmp_path / "run", made.backends(), agent)
        save_adapter(tmp_path / "run", 1)
        before = paid(made)
        card = await evaluate(config, tmp_path / "run", agent=agent, backends=None)
        assert ([score.rollouts for score in card.models], paid(made)) == ([2, 2], before)

        await made.gate(agent=agent)
        before, _ = paid(made), capsys.readouterr()
        on_test_tasks = made.config({**config.tasks.model_dump(), "validation": config.tasks.test})
        options = {
            "agent": agent,
            "backends": made.backends,
            "outside": outside_model("production"),
        }
        await evaluate(on_test_tasks, tmp_path / "run", **options)
    assert paid(made) == (before[0] + 3, before[1])  # Only the base model had not run them.
    assert "warning" not in capsys.readouterr().err


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path := tmp_path / "project").mkdir()
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "__init__.py").write_text("def look_up(): ...")
    (tmp_path / "prompt.txt").write_text("Be brief.")
    (tmp_path / "rft.toml").write_text(
        'model = "m"\ntasks.train = "t.csv"\nagent.target = "agent.py:agent"'
    )
    monkeypatch.setenv("SHOP_URL", "http://127.0.0.1:9")
    return tmp_path


def identity_of(project, *overrides):
    config = load_config(project, overrides)
    return agent_identity(config, None, written_in_a_rollout(project / "run"))


@pytest.mark.parametrize("command", [None, ["python", "-m", "agent"], ["sh", "-c", "npm start"]])
@pytest.mark.parametrize(
    ("change", "is_another"),
    [
        *((name, True) for name in ("agent.py", "tools/__init__.py", "new/deep/module.js", ".env")),
        *((name, True) for name in ("prompt.txt", "settings.yaml", "../prompts/system.md")),
        *((name, True) for name in ("SHOP_URL", "MAX_TOKENS", "APP_LLM_NAME", "OTHER_MODEL")),
        *((name, False) for name in ("SHOP_KEY", "UNRELATED", "notes.txt", "report.json")),
        ("runs/default/tasks/code.py", False),
    ],
)
def test_an_agent_is_another_once_what_it_reads_has_changed(
    project, monkeypatch, command, change, is_another
):
    if command:
        config = f'model = "m"\ntasks.train = "t.csv"\nagent.command = {command}'
        (project / "rft.toml").write_text(config)
    with (project / "agent.py").open("a") as file:
        file.write('os.getenv("MAX_TOKENS"), os.listdir("../prompts"), Settings("APP_").llm_name')
    before = identity_of(project)
    if change.isupper():
        monkeypatch.setenv(change, "changed")
    else:
        (project / change).parent.mkdir(parents=True, exist_ok=True)
        with (project / change).open("a") as file:
            file.write("\n# changed")
    assert (identity_of(project, "agent.timeout=9") != before) == is_another


async def test_a_file_that_the_agent_writes_does_not_make_it_another(tmp_path):
    await trained_run(tmp_path)
    with gating(tmp_path, ONES[:3], ONES[:3]) as made:
        inner = made.agent().__wrapped__

        @rft_handler
        async def agent(payload):
            (tmp_path / "usage.json").write_text(str(paid(made)))
            return await inner(payload)

        for _ in range(2):
            await made.gate(agent=agent)
        assert paid(made) == (3, 3)
        await asyncio.sleep(0.05)
        (tmp_path / "usage.json").write_text("Edited by its owner.")
        await asyncio.sleep(0.05)
        await made.gate(agent=agent)
    assert paid(made) == (6, 6)


async def test_what_a_killed_gate_was_working_on_is_removed(tmp_path):
    await trained_run(tmp_path)
    (left := tmp_path / "run" / "measured" / ".work-killed").mkdir(parents=True)
    (left / "store.lock").touch()
    with gating(tmp_path, ONES[:1], ONES[:1]) as made:
        await made.gate()
    assert list(left.parent.glob(".work-*")) == []


async def test_a_remote_agents_rollouts_are_kept_for_a_day(project, monkeypatch):
    await trained_run(project)
    with gating(project, ONES[:2], ONES[:2]) as made:
        environment = {"SHOP_URL": made.llm.url}
        with worker("agent.py:agent", project, env=environment) as process:
            config = made.config(agent={"target": process.address})
            for _ in range(2):
                await made.gate(config=config, agent=None)
            assert paid(made) == (2, 2)
            monkeypatch.setattr(measuring, "_REMOTE_AGENT_SECONDS", 0)
            await made.gate(config=config, agent=None)
    assert paid(made) == (4, 4)
