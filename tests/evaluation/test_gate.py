"""`rftkit eval --gate`: the tuned model against the one in production."""

import json

import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.errors import RunError, UsageError
from rftkit.evaluation import gate as gate_module
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.evaluation.gate_reports import Slice, saved_reports
from rftkit.export.model_card import Usage, model_card
from rftkit.tasks import TaskSettings, load_tasks
from tests.support.agents import unrewarded
from tests.support.fake_llm import COMPLETION_TOKENS, FakeLLM, last_reply
from tests.support.gating import gated, trained_run
from tests.support.training import write_tasks

ONES = ["1"] * 20


@pytest.fixture
async def folder(tmp_path):
    await trained_run(tmp_path)
    return tmp_path


async def test_a_pass_is_saved_with_its_evidence_and_quoted_in_the_card(folder):
    report = await gated(folder, ["0.5", *ONES[1:]], ["1", "0", *ONES[2:]], by=["kind"])
    assert (report.verdict, report.split, report.warnings) == ("pass", "test", [])
    assert report.difference.mean == pytest.approx(0.025)
    assert (report.tuned.success, report.production.success) == (0.95, 0.95)
    assert report.slices == [Slice("kind", "even", 10, 0.95, 1), Slice("kind", "odd", 10, 1, 0.9)]
    assert report.tuned.metrics == {"length": 1.1}
    assert report.production.completion_tokens == COMPLETION_TOKENS
    assert 0 < report.tuned.median_seconds <= report.tuned.p95_seconds
    assert "Tasks: 1 worse and 1 better of 20.\n  1 to 0.5: '0'\n" in str(report)
    assert list(saved_reports(folder / "run").values()) == [report]
    with checkpoint_snapshot(folder / "run", "best") as model:
        card = model_card(model, Usage(False, False, False, {}))
    assert "Pass: the tuned model is no more than 0.2 worse than openai/fake." in card


async def test_misses_count_against_a_model(folder):
    report = await gated(folder, ["crash"] * 12 + ONES[12:], ONES)
    assert (report.verdict, report.tuned.misses, report.lost) == ("fail", {"agent_error": 12}, 0)
    assert "is more than 0.2 worse" in report.sentence


async def test_too_many_outages_leave_it_undecided(folder):
    assert (await gated(folder, ["outage", *ONES[1:]], ONES)).verdict == "pass"
    report = await gated(folder, ["outage", *ONES[1:]], [*ONES[1:], "outage"])
    assert (report.verdict, report.lost, report.more_tasks) == ("undecided", 2, None)
    assert "2 more were lost to failures" in report.sentence


async def test_nothing_passes_against_a_production_model_that_never_finished(folder):
    with pytest.raises(RunError, match="No rollout of openai/fake finished"):
        await gated(folder, ONES, ["crash"] * 20)


async def test_on_the_validation_tasks_it_warns_and_asks_for_more(folder):
    report = await gated(folder, [], [])
    assert (report.verdict, report.split) == ("undecided", "validation")
    assert "About 12 more tasks" in report.sentence
    assert "Set tasks.test" in report.warnings[0]


async def test_with_only_a_judge_it_goes_by_wins(folder):
    with FakeLLM(rule=lambda messages: float(last_reply(messages) == "good")) as llm:
        judge = {"model": llm.model, "api_base": llm.url}
        report = await gated(folder, ["good"] * 8, ["bad"] * 8, agent=unrewarded, judge=judge)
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


async def test_test_tasks_leave_the_runs_own_as_they_are(tmp_path):
    def load(**more):
        train = write_tasks(tmp_path / "train.jsonl", "abcdef")
        settings = TaskSettings(train=train, validation_fraction=0.3, **more)
        return load_tasks(settings, root=tmp_path, run_dir=tmp_path, seed=0)

    plain, tested = await load(), await load(test=write_tasks(tmp_path / "test.jsonl", "az"))
    assert (tested.fingerprint, tested.validation) == (plain.fingerprint, plain.validation)
    assert [task.row["prompt"] for task in tested.test] == ["a", "z"]
    assert "1 of 2 test tasks are also training or validation tasks" in tested.warnings[0]


@pytest.mark.parametrize(("tuned", "status"), [(ONES, 0), (["0"] * 20, 1), (ONES[:2], 1)])
def test_only_a_pass_exits_with_0(tmp_path, monkeypatch, tuned, status):
    async def scripted(config, run_dir, step, production, margin, **options):
        await trained_run(tmp_path)
        return await gated(tmp_path, tuned, ONES, margin, **options)

    monkeypatch.setattr(gate_module, "gate", scripted)
    (tmp_path / "rft.toml").write_text('model = "scripted"\ntasks.train = "train.jsonl"')
    flags = ["--model=openai/m", "--api-base=http://127.0.0.1:9", "--gate=0.2", "--by=kind"]
    done = CliRunner().invoke(app, ["eval", str(tmp_path), *flags, "--json"])
    assert done.exit_code == status
    assert len(json.loads(done.stdout)["slices"]) == 2
