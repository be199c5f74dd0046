"""Alarms during training: each fires for its fault, and a healthy run stays quiet."""

import itertools
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from rftkit import rft_handler
from rftkit.records import Cause
from rftkit.training.diagnostics import alarms
from tests.support import ROOT
from tests.support.agents import TOOLS, graded
from tests.support.fake_vllm import Reply, call
from tests.support.training import ScriptedBackend, ask, run_with, warnings_of

SOUND = Reply(tool_calls=[call("add", a=1)])
BROKEN = Reply(tool_calls=[call("add", '{"a": "unfinis')])


class Reporting(ScriptedBackend):
    """Each update reports the next of `reports` as its metrics."""

    def __init__(self, vllm, reports):
        super().__init__(vllm)
        self.reports = iter(reports)

    async def train(self, groups, learning_rate):
        return replace(await super().train(groups, learning_rate), metrics=next(self.reports))


def breaking(counts):
    """A model whose first `counts[n]` calls in training are broken after `n` updates."""
    seen = Counter()

    def respond(request):
        step = int(request["model"].partition("@")[2])
        if request["temperature"] == 0:
            return BROKEN if step > 1 else SOUND
        seen[step] += 1
        return BROKEN if seen[step] <= counts[step] else SOUND

    return respond


def warned(summary, words):
    return [step.step for step in summary.steps if any(words in w for w in warnings_of(step))]


def caller(noise):
    @rft_handler
    async def agent(payload):
        reply = await ask(payload["prompt"], tools=TOOLS)
        return {"reward": bool(reply.message.tool_calls) + noise()}

    return agent


async def test_malformed_calls_that_climb(tmp_path, backend, vllm):
    vllm.respond, noise = breaking([0, 2, 4, 6, 8]), itertools.cycle([0, 0.01])
    train = {"steps": 5, "group_size": 20}
    agent = caller(noise.__next__)
    summary = await run_with(
        tmp_path, backend, agent, validation="vw", train=train, eval={"every": 1}
    )

    assert [step.metrics["malformed_rate"] for step in summary.steps] == [0, 0.1, 0.2, 0.3, 0.4]
    assert warned(summary, "malformed") == [4]
    (warning,) = warnings_of(summary.steps[3])
    assert "6 of 20 (30%, up from 0%)" in warning and "unfinis" in warning
    assert [(each.code, each.count) for each in summary.steps[3].alarms] == [("malformed_rate", 6)]
    assert backend.kept[-1] == {1, 5}


async def test_a_fault_is_repeated_only_when_it_is_much_worse(tmp_path, backend, vllm):
    vllm.respond = breaking([1, 11, 12, 11, 18])
    summary = await run_with(tmp_path, backend, caller(float), train={"steps": 5, "group_size": 20})
    assert warned(summary, "malformed") == [2, 5]


async def test_a_run_that_masters_its_task_stays_quiet(tmp_path, vllm):
    vllm.respond = breaking([7, 8, 5, 6, 2, 3, 1, 0])
    backend = Reporting(vllm, ({"entropy": 2 / 3**n} for n in itertools.count()))
    summary = await run_with(
        tmp_path, backend, caller(float), train={"steps": 12, "group_size": 16}
    )
    assert [(step.step, len(step.alarms)) for step in summary.steps if step.alarms] == [(8, 1)]
    assert "Always solved" in warnings_of(summary.steps[7])[0]


@pytest.mark.parametrize(("gain", "steps"), [(0, [4]), (0.001, [])])
async def test_entropy_collapses_only_if_the_reward_has_stalled(tmp_path, vllm, gain, steps):
    backend = Reporting(vllm, ({"entropy": e} for e in (2, 1.5, 0.8, 0.3, 0.1, 0.05)))
    calls = itertools.count()
    agent = graded(lambda text: (n := next(calls)) % 2 / 2 + gain * n)
    summary = await run_with(tmp_path, backend, agent, train={"steps": 6})
    assert warned(summary, "Entropy is collapsing") == steps


async def test_a_mismatch_is_told_once(tmp_path, vllm):
    reports = [{"importance_ratio": r, "logprob_gap_max": 0.3} for r in (1.01, 0.6, 0.6)]
    calls = itertools.count()
    agent = graded(lambda text: next(calls))
    summary = await run_with(tmp_path, Reporting(vllm, reports), agent, train={"steps": 3})
    assert warned(summary, "the learner disagree") == [2]


async def test_mostly_unsolved_groups_say_what_to_change(tmp_path, backend, vllm):
    calls = itertools.count()
    vllm.respond = lambda request: request["messages"][0]["content"]
    agent = graded(lambda text: next(calls) if text == "a" else 0)
    summary = await run_with(tmp_path, backend, agent, *"abcd")
    (warning,) = warnings_of(summary.steps[0])
    assert "3 of 4 teach nothing" in warning and "eval.success_threshold" in warning


def test_the_manual_explains_every_code():
    raised = re.findall(r'(?i)alarm\(\s*(?:health,\s*)?"(\w+)"', Path(alarms.__file__).read_text())
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    listed = re.findall(
        r"^\| `(\w+)` \|", re.search(r"(?s)## Alarms(.*)## Failed", manual)[1], re.M
    )
    assert sorted(raised) == sorted(listed)
    assert [cause for cause in Cause if f"`{cause.value}`" not in manual] == []


async def test_a_reply_that_is_cut_off_while_thinking_names_the_switch(tmp_path, backend, vllm):
    replies = itertools.cycle([Reply("", reasoning="Let me", finish_reason="length"), SOUND])
    vllm.respond = lambda request: next(replies)
    [step] = (await run_with(tmp_path, backend, caller(float))).steps
    [alarm] = (each for each in step.alarms if each.code == "unfinished_thinking")
    assert alarm.count == 2 and "{ enable_thinking = false }" in alarm.text
