"""A run that rftkit 0.1.0 wrote. Its one step has rewards of 3 and 5, a cut-off reply and a crash.

Its second step was killed after an outage and rewards of 2 and 7.
"""

import json
import sqlite3
from contextlib import closing

import pytest

from rftkit import rft_handler
from rftkit.config.prompts import recorded_options
from rftkit.errors import UsageError
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines
from rftkit.ui.groups import step_page
from rftkit.ui.runs import Run
from rftkit.ui.validation import validation_page
from tests.support import ROOT
from tests.support.training import (
    ScriptedBackend,
    ask,
    client,
    recorded,
    rewards_of,
    run_with,
)

TWO_SYSTEMS = [{"role": role, "content": "a"} for role in ("system", "system", "user")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    with closing(sqlite3.connect(tmp_path / "run" / "store.db")) as db:
        db.executescript((ROOT / "tests/support/format_1.sql").read_text())
    return tmp_path


def assert_shown_as_trained(store):
    run = Run("run", store)
    (group,) = step_page(run, 1)["groups"]
    shown = [(each.get("reward"), each["blame"]) for each in group["rollouts"]]
    assert shown == [(5, None), (3, None), (3, "miss"), (None, "other")]
    page = validation_page(run, 0, 1)
    assert [task["rewards"] for task in page["tasks"]] == [[1, 1], [None, None]]


def test_it_is_read_whole_and_unchanged_by_the_rules_that_it_recorded(folder):
    before = (folder / "run" / "store.db").read_bytes()
    with Store.read(folder / "run") as store:
        assert_shown_as_trained(store)
        lines = [json.loads(line) for line in rollout_lines(store)]
        assert not recorded_options(store).fix_roles
        (step,) = store.steps()
    assert [(a.code, a.count) for a in step.alarms] == [("out_of_tokens", 1), ("agent_error", 1)]
    assert (len(lines), {line["metrics"] for line in lines}) == (12, {None})
    assert "reward 3.667" in (history := "\n".join(recorded(folder).history()))
    assert "(failed: 1 out_of_tokens, 1 agent_error)" in history
    assert (folder / "run" / "store.db").read_bytes() == before


async def test_its_validations_are_ranked_by_the_new_rules(folder, vllm):
    """The crash on one of two tasks was left out then, and is a miss now."""

    @rft_handler
    async def agent(payload):
        await ask("hi")
        return {"reward": {"a": 1, "v": 1}[payload["prompt"]]}

    backend = ScriptedBackend(vllm, step=1)
    summary = await run_with(folder, backend, agent, validation="vw", train={"steps": 2})
    assert [each.reward_mean for each in summary.evals] == [1, 1, 0.5]
    assert backend.kept[-1] == {2}


async def test_it_resumes_with_its_prompts_under_the_new_rules(folder, vllm):
    @rft_handler
    async def agent(payload):
        extra = {"chat_template_kwargs": {"enable_thinking": False}}
        await client.chat.completions.create(
            model="prod", messages=TWO_SYSTEMS, reasoning_effort="low", extra_body=extra
        )
        return {"reward": 1, "metrics": {"calls": 1}}

    async def resume(steps, **tables):
        tables |= {"validation": "vw", "train": {"steps": steps}}
        return await run_with(folder, backend, agent, **tables)

    vllm._prompt_ids = lambda body: [1]  # a template that drops every message
    backend = ScriptedBackend(vllm, step=1)
    with Store.read(folder / "run") as follower:
        await resume(2)
        assert_shown_as_trained(follower)
        assert list(follower.rollouts())[-1].metrics == {"calls": 1}
    summary = await resume(3)

    # The outage, which 0.1.0 called an agent_error, is tried again and not taken for a miss.
    assert rewards_of(backend.batches[0]) == [[1, 1, 2, 7]]
    for request in vllm.requests:
        assert (request["messages"], request.get("chat_template_kwargs")) == (TWO_SYSTEMS, None)
    assert "`chat_template_kwargs` is ignored: this run began" in str(summary.steps[1].alarms)
    with pytest.raises(UsageError, match=r"chat_template_kwargs was \{\}"):
        await resume(4, model_options={"chat_template_kwargs": {"enable_thinking": False}})
