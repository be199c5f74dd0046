"""Teachers and baselines: their limits, their rate limits, and every place where an agent runs."""

import random
import sys
import threading
import time
from collections import Counter

import openai
import pytest

from rftkit import rft_handler
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.rollouts.outside import outside_model
from rftkit.runtime.errors import UpstreamRejected
from rftkit.training.run import run
from rftkit_adapters.openai import wrap_client
from tests.support.agents import TOOLS
from tests.support.fake_job_runtime import Service
from tests.support.fake_llm import COMPLETION_TOKENS, CutOff, Error, FakeLLM
from tests.support.gating import gating, trained_run
from tests.support.hosts import HOSTS
from tests.support.training import config_for, trajectories

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")

BOTH = pytest.mark.parametrize("kind", ["production", "named"])
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}


@pytest.fixture
def llm():
    with FakeLLM() as server:
        server.always = "right"
        yield server


def asking(llm, calls=1, timeout=60, **settings):
    options = {"base_url": llm.url, "api_key": "its own", "timeout": timeout}
    client = wrap_client(openai.AsyncOpenAI(**options))

    @rft_handler
    async def agent(payload):
        for number in range(calls):
            messages = [{"role": "user", "content": f"{payload['prompt']}, call {number}"}]
            reply = await client.chat.completions.create(model="big", messages=messages, **settings)
        return float(reply.choices[0].message.content == "right")

    return agent


async def taught(folder, backend, llm, kind, handler, tasks, **tables):
    named = {"model": llm.model, "api_base": llm.url}
    teacher = {"model": "production"} if kind == "production" else named
    config = config_for(
        folder,
        [f"task {n}" for n in range(tasks)],
        warm_start={**teacher, "epochs": 1},
        train={"steps": 0, "groups_per_step": 1},
        **tables,
    )
    return await run(config, folder / "run", backend, handler)


@BOTH
async def test_a_teacher_that_thinks_at_length_teaches_the_hard_tasks(tmp_path, backend, llm, kind):
    llm.always = lambda body: "right" if body["max_tokens"] > 600 else CutOff("Let me")

    summary = await taught(tmp_path, backend, llm, kind, asking(llm, max_tokens=4000), tasks=10)

    teacher = summary.record["teacher"]
    assert (teacher["passed"], teacher["completion_tokens"]) == (10, 10 * COMPLETION_TOKENS)
    assert {turn.reply["content"] for each in backend.supervised for turn in each.turns} == {
        "right"
    }


@BOTH
async def test_a_wait_for_a_rate_limit_is_inside_the_call_and_off_the_clock(
    tmp_path, backend, llm, kind
):
    """The wait is longer than the rollout's deadline, and than the agent's own time-out."""
    arrivals = []

    def limited_once(body):
        arrivals.append(time.monotonic())
        return Error(429, "Slow down.", {"Retry-After": "4"}) if len(arrivals) == 2 else "right"

    llm.always = limited_once
    agent = asking(llm, calls=2, timeout=3)

    await taught(tmp_path, backend, llm, kind, agent, tasks=1, agent={"timeout": 3.5})

    (only,) = trajectories(tmp_path, split="teacher")
    assert (only.rollout.rewards, len(only.turns), len(arrivals)) == ([1], 2, 3)
    assert arrivals[2] - arrivals[1] >= 4 and only.rollout.waited >= 4


async def test_an_account_without_credit_is_not_waited_for(tmp_path, backend, llm):
    llm.always = Error(429, "You exceeded your current quota.")

    with pytest.raises(RunError, match="No rollout of the teacher passed"):
        await taught(tmp_path, backend, llm, "named", asking(llm), tasks=1, agent={"retries": 0})


class Limited:
    """A provider that takes 16 calls at a time, and refuses others by chance."""

    def __init__(self, seconds, refused_share):
        self.seconds, self.refused_share = seconds, refused_share
        self.paid, self.refused, self.at_once, self.most_at_once = Counter(), 0, 0, 0
        self.lock, self.dice = threading.Lock(), random.Random(0)

    def __call__(self, body):
        with self.lock:
            self.most_at_once = max(self.most_at_once, self.at_once + 1)
            if self.at_once == 16 or self.dice.random() < self.refused_share:
                self.refused += 1
                return Error(429, "Slow down.", {"retry-after-ms": "50"})
            self.at_once += 1
            self.paid[body["messages"][0]["content"]] += 1
        time.sleep(self.seconds)
        with self.lock:
            self.at_once -= 1
        return "right"


@BOTH
@pytest.mark.parametrize(
    ("tasks", "timeout"), [(80, 60), pytest.param(1000, 15, marks=pytest.mark.full)]
)
async def test_a_limited_provider_costs_no_time_out_and_no_call_twice(
    tmp_path, backend, llm, kind, tasks, timeout
):
    llm.always = provider = Limited(seconds=0.05, refused_share=0.2)

    # Were all of the 1,000 opened at once, most would wait for longer than their limit. The 80
    # are too few to show that, so theirs allows for a busy machine.
    limits = {"timeout": timeout, "retries": 0}
    summary = await taught(tmp_path, backend, llm, kind, asking(llm, 6), tasks, agent=limits)

    assert summary.record["teacher"]["passed"] == len(trajectories(tmp_path)) == tasks
    assert Counter(provider.paid.values()) == {1: 6 * tasks}
    assert provider.refused > tasks and provider.most_at_once <= 16
    print(f"\n{kind}: {provider.paid.total()} calls paid for, {provider.refused} refused")


@pytest.mark.parametrize(
    ("model", "fields", "named"),
    [
        ("claude-opus-5", {"tools": TOOLS, "response_format": SCHEMA}, "`tool_choice`"),
        ("claude-opus-5", {"thinking": {"type": "adaptive"}}, "drop `thinking`"),
        ("claude-sonnet-4-5", {"reasoning_effort": "medium", "max_tokens": 512}, "2,048 tokens"),
        ("claude-sonnet-4-5", {"thinking": {"type": "adaptive"}, "tools": TOOLS}, "signed"),
        ("claude-sonnet-4-5", {"seed": 1}, "drop `seed`"),
    ],
)
async def test_what_litellm_would_change_is_refused_by_name(model, fields, named):
    with Service() as provider, pytest.raises(UpstreamRejected, match=f"{named}.*`production`"):
        claude = outside_model(f"anthropic/{model}", provider.url)
        await claude.sample({"model": claude.name, "messages": HI, **fields}, print)
    assert provider.calls == []


async def test_claude_is_sent_no_setting_that_the_agent_did_not_send(
    tmp_path, backend, llm, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    with Service() as provider:
        await evaluate(
            config_for(tmp_path, validation="v"),
            None,
            outside=outside_model("anthropic/claude-opus-5", provider.url),
            agent=asking(llm, max_tokens=4000),
            backends=lambda *_: backend,
        )
    (call,) = provider.calls
    assert (sorted(call.body), call.body["max_tokens"]) == (
        ["max_tokens", "messages", "model"],
        4000,
    )


DEPLOYED = """
import os
from openai import OpenAI
from rftkit import rft_handler
from rftkit_adapters.openai import wrap_client

client = wrap_client(OpenAI(base_url={url!r}, api_key="its own"))

@rft_handler
def agent(payload):
    messages = [{{"role": "user", "content": payload["prompt"]}}]
    reply = client.chat.completions.create(model="big", messages=messages)
    return {{"reward": float(reply.choices[0].message.content == "right")}}
"""


@pytest.mark.parametrize(
    "host", [pytest.param(h, marks=[pytest.mark.full] if h == "ray" else []) for h in HOSTS]
)
async def test_production_teaches_on_every_host(tmp_path, backend, llm, host):
    (tmp_path / "deployed.py").write_text(DEPLOYED.format(url=llm.url))
    with HOSTS[host](f"{tmp_path}/deployed.py:agent", tmp_path) as table:
        summary = await taught(tmp_path, backend, llm, "production", None, tasks=2, agent=table)
    assert (summary.record["warm_start"]["transcripts"], llm.keys) == (2, ["its own"] * 2)


COMMAND = """
import json, os, sys, urllib.request
body = {"model": "big", "messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
reply = json.load(urllib.request.urlopen(request))
assert "AWS_SECRET_ACCESS_KEY" not in os.environ
print(reply["choices"][0]["message"]["content"])
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "agent.py").write_text(COMMAND)
    (tmp_path / "grade.py").write_text("def grade(task, result): return float(result['output'])")
    monkeypatch.setenv("OPENAI_API_KEY", "its own")
    return {
        "command": [sys.executable, f"{tmp_path}/agent.py"],
        "grader": f"{tmp_path}/grade.py:grade",
    }


async def test_a_command_that_records_nothing_is_gated_with_its_own_provider(
    tmp_path, command, monkeypatch
):
    await trained_run(tmp_path)
    with gating(tmp_path, ["1", "0", "1"], ["1", "1", "0.5"]) as made:
        monkeypatch.setenv("OPENAI_BASE_URL", made.llm.url)
        report = await made.gate(config=made.config(agent=command), agent=None)
    assert (report.production.reward, made.llm.keys) == (2.5 / 3, ["its own"] * 3)
    assert (report.production.prompt_tokens, report.lost) == (None, 0)
    assert "unknown" in str(report)


async def test_one_that_may_never_have_reached_its_model_gives_no_verdict_and_is_not_kept(
    tmp_path, command, monkeypatch
):
    await trained_run(tmp_path)
    with gating(tmp_path, ["1", "1"], ["0", "0"]) as made:
        monkeypatch.setenv("OPENAI_BASE_URL", made.llm.url)
        config = made.config(agent=command)
        with pytest.raises(RunError, match="may never have reached its model"):
            await made.gate(config=config, agent=None)
        made.llm.always = "1"
        assert (await made.gate(config=config, agent=None)).production.reward == 1


async def test_it_is_refused_as_a_teacher_after_a_few_tasks(
    tmp_path, backend, llm, command, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    llm.always = "1"
    with pytest.raises(UsageError, match='"production" has nothing to teach with'):
        await taught(tmp_path, backend, llm, "production", None, tasks=30, agent=command)
    assert len(llm.requests) == 8


async def test_production_needs_an_agent_of_the_users(tmp_path):
    config = config_for(
        tmp_path, validation="v", agent={"target": "rftkit.tasks.agents.built_in:respond"}
    )
    with pytest.raises(UsageError, match="built-in agent has no provider"):
        await evaluate(config, None, outside=outside_model("production"), backends=None)
    with pytest.raises(UsageError, match="its own address and key"):
        outside_model("production", "http://127.0.0.1:9")
