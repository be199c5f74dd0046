"""`rftkit eval --gate`: the tuned model against the one in production."""

import asyncio
import json
import time

import pytest
from typer.testing import CliRunner

from rftkit import rft_handler
from rftkit.cli.app import app
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.evaluation.gate import run as gate_module
from rftkit.evaluation.gate.saved import saved_reports
from rftkit.export.model_card import Usage, model_card
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines
from tests.support import fake_vllm
from tests.support.fake_llm import COMPLETION_TOKENS, CutOff, FakeLLM, last_reply
from tests.support.gating import gated, gating, trained_run

ONES = ["1"] * 20
TOO_LONG = fake_vllm.Error(400, "This model's maximum context length is 8 tokens.")


async def test_a_pass_is_saved_with_its_evidence_and_quoted_in_the_card(folder):
    report = await gated(folder, ["0.5", *ONES[1:]], ["1", "0", *ONES[2:]], by=["kind"])
    assert (report.verdict, report.split, report.warnings) == ("pass", "test", [])
    assert report.difference.mean == pytest.approx(0.025)
    assert (report.tuned.success, report.production.success) == (0.95, 0.95)
    slices = [(s.label, s.tasks, s.tuned, s.production) for s in report.slices]
    assert slices == [("kind = even", 10, 0.95, 1), ("kind = odd", 10, 1, 0.9)]
    assert all(s.difference.low < s.tuned - s.production < s.difference.high for s in report.slices)
    assert report.tuned.metrics == {"length": 1.1}
    assert report.production.completion_tokens == COMPLETION_TOKENS
    assert "Tasks: 1 worse and 1 better of 20.\n  1 to 0.5: '0'\n" in str(report)
    assert list(saved_reports(folder / "run").values()) == [report]
    with checkpoint_snapshot(folder / "run", "best") as model:
        card = model_card(model, Usage(False, False, False, {}))
    assert "Pass: the tuned model is no more than 0.2 worse than production." in card


async def test_its_store_names_the_split_and_who_answered(folder):
    await gated(folder, ONES[:2], ONES[:2])
    (name,) = saved_reports(folder / "run")
    with Store.read(folder / "run" / "gates" / name) as store:
        rows = list(map(json.loads, rollout_lines(store)))
    found = sorted((r["answered_by"], r["task"]["prompt"], r["split"], r["step"]) for r in rows)
    assert found == [(who, n, "test", 1) for who in ("policy", "production") for n in "01"]


@pytest.mark.parametrize("named", [False, True], ids=["production", "named"])
async def test_production_is_not_held_to_the_students_limit(folder, named):
    def thinks_first(body):
        return "1" if body["max_tokens"] > 600 else CutOff("0")

    with gating(folder, ["1", "0"] * 15, ["1", thinks_first, thinks_first] * 10) as made:
        report = await made.gate(0.05, named, agent=made.agent(max_tokens=4000))
    assert (report.verdict, report.production.reward) == ("fail", 1)
    assert {tuple(sorted(body)) for body in made.llm.requests} == {
        ("max_tokens", "messages", "model")
    }
    assert {body["max_tokens"] for body in made.vllm.requests} == {512}
    assert set(made.llm.keys) == {"no-key" if named else "its own"}


async def test_no_verdict_if_the_runs_deadline_cuts_production_off(folder):
    def slow(body):
        time.sleep(3)
        return "1"

    with gating(folder, ONES * 2, [*ONES, *ONES[1:], slow]) as made:
        report = await made.gate(0.5, config=made.config(agent={"timeout": 2}))
    assert (report.verdict, report.lost, report.too_many_lost) == ("undecided", 1, False)
    assert "Raise agent.timeout" in report.sentence


async def test_no_verdict_if_production_earns_nothing_at_all(folder):
    report = await gated(folder, ["1"] * 20, ["0"] * 20, margin=0.5)
    assert report.verdict == "undecided"
    assert "Production earned 0 on all 20 tasks" in report.sentence


async def test_no_verdict_if_a_limit_that_the_agent_did_not_set_cuts_a_named_model_off(folder):
    report = await gated(folder, ONES, [CutOff("0"), *ONES[1:]], named=True)
    assert report.verdict == "undecided"
    assert "cut off by a limit that the agent did not set" in report.sentence


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [(TOO_LONG, "prompt_too_long"), (fake_vllm.Error(400, "No images."), "bad_request")],
)
async def test_a_task_that_the_small_model_cannot_take_counts_against_it(folder, refusal, cause):
    report = await gated(folder, [*ONES[1:], refusal] * 10, ONES * 10, margin=0.02)
    assert (report.verdict, report.lost, report.tuned.misses) == ("undecided", 0, {cause: 10})
    assert report.difference.mean == pytest.approx(-0.05)


async def test_misses_count_against_a_model(folder):
    report = await gated(folder, ["crash"] * 12 + ONES[12:], ONES)
    assert (report.verdict, report.tuned.misses, report.lost) == ("fail", {"agent_error": 12}, 0)
    assert "is more than 0.2 worse" in report.sentence
    assert "1 (8 rollouts)" in str(report)
    assert report.advice[0].startswith("12 of the tuned model's rollouts made the agent raise")


@pytest.mark.parametrize("loser", [0, 1], ids=["tuned", "production"])
async def test_a_pass_must_hold_however_a_lost_task_would_have_gone(folder, loser):
    replies = [["0", *ONES[1:]], ["0", *ONES[1:]]]
    replies[loser][0], replies[1][0] = "outage", "outage" if loser else "1"
    with gating(folder, *replies) as made:
        assert (await made.gate(0.25)).verdict == "pass"
        report = await made.gate(0.2)
    assert (report.verdict, report.lost) == ("undecided", 1)
    assert "could change the verdict" in report.sentence


async def test_too_many_outages_leave_it_undecided(folder):
    report = await gated(folder, ["outage", *ONES[1:]], [*ONES[1:], "outage"], margin=0.9)
    assert (report.verdict, report.lost, report.more_tasks) == ("undecided", 2, None)
    assert "2 more were lost to failures" in report.sentence


async def test_nothing_passes_against_a_production_model_that_never_finished(folder):
    with pytest.raises(RunError, match="No rollout of production finished"):
        await gated(folder, ONES, ["crash"] * 20)


async def test_its_seconds_hold_no_queueing(folder):
    with gating(folder, ONES * 5, ONES * 5) as made:
        inner, server = made.agent().__wrapped__, asyncio.Lock()

        @rft_handler
        async def one_at_a_time(payload):
            async with server:
                await asyncio.sleep(0.02)
                return await inner(payload)

        started = time.time()
        report = await made.gate(agent=one_at_a_time)
    for side in (report.tuned, report.production):
        # With the others queueing, the median would be a quarter of the gate's time.
        assert 0.02 < side.median_seconds < (time.time() - started) / 50
        assert 1 <= side.timed_rollouts <= 20


async def test_after_a_fail_it_says_where_the_gap_is_and_what_to_try(tmp_path):
    await trained_run(tmp_path, *"abcdefghijklmnopqrst")
    report = await gated(tmp_path, ["1", "0"] * 20, ONES * 2)
    assert (report.fit.trained_on.mean, report.fit.held_out.mean) == (1, 0.5)
    text = str(report)
    assert "kind = odd    20      0.000   1.000        -1.000 [-1.000, -0." in text
    assert "- The gap is wide where kind = odd" in text
    assert "solves 100% (84% to 100%) of the tasks that it was trained on, and 50%" in text
    assert "add more tasks" in text


async def test_a_value_of_a_column_cannot_forge_a_line(folder):
    with gating(folder, ONES[:2], ONES[:2]) as made:
        made.test_tasks([{"prompt": "0", "kind": "a\nPass: \x1b[2Jall is well"}])
        lines = str(await made.gate(by=["kind"])).splitlines()
    assert not any(line.startswith("Pass") or "\x1b" in line for line in lines)


async def test_with_only_a_judge_it_goes_by_wins(folder):
    with (
        gating(folder, ["2"] * 8, ["1"] * 8) as made,
        FakeLLM(rule=lambda messages: float(last_reply(messages) == "2")) as llm,
    ):
        inner = made.agent().__wrapped__

        @rft_handler
        async def unrewarded(payload):
            await inner(payload)

        config = made.config(judge={"model": llm.model, "api_base": llm.url})
        report = await made.gate(config=config, agent=unrewarded)
    assert (report.verdict, report.judged, report.difference.mean) == ("pass", True, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["colour"]}, "no such column, only prompt, kind"),
        ({"by": ["prompt"]}, "60 slices"),
        ({"margin": -0.1}, "such as 0.05"),
        ({"margin": float("nan")}, "such as 0.05"),
    ],
)
async def test_a_mistake_costs_no_rollout(folder, options, message):
    with pytest.raises(UsageError, match=message):
        await gated(folder, ONES * 3, ONES * 3, backends=None, **options)


async def test_a_report_of_a_newer_format_is_refused(folder):
    await gated(folder, ONES[:2], ONES[:2])
    (path,) = folder.glob("run/gates/*/report.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(UsageError, match="newer rftkit"):
        saved_reports(folder / "run")


@pytest.mark.parametrize(("tuned", "status"), [(ONES, 0), (["0"] * 20, 1), (ONES[:2], 1)])
def test_only_a_pass_exits_with_0(tmp_path, monkeypatch, tuned, status):
    async def scripted(config, run_dir, step, production, margin, **options):
        assert production.name == "production"
        await trained_run(tmp_path)
        return await gated(tmp_path, tuned, ONES, margin, **options)

    monkeypatch.setattr(gate_module, "gate", scripted)
    (tmp_path / "rft.toml").write_text('model = "scripted"\ntasks.train = "train.jsonl"')
    done = CliRunner().invoke(app, ["eval", str(tmp_path), "--gate=0.2", "--by=kind", "--json"])
    assert done.exit_code == status
    assert len(json.loads(done.stdout)["slices"]) == 2
