"""With no `eval.success_threshold`, nothing takes 1 for a success once a reward is above that."""

import itertools

import pytest

from rftkit import rft_handler
from rftkit.errors import UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.training.diagnostics.preflight import check
from tests.support.fake_llm import FakeLLM
from tests.support.gating import gated, trained_run
from tests.support.training import ScriptedBackend, ask, config_for, recorded, run_with, warnings_of


@rft_handler
async def marked(payload):
    """Its reward is its prompt."""
    await ask(payload["prompt"])
    return {"reward": float(payload["prompt"])}


async def test_stop_at_asks_for_the_setting_and_then_goes_by_it(tmp_path, vllm, capfd):
    tables = {"validation": "29", "train": {"stop_at": 0.9}}
    with pytest.raises(UsageError, match=r"is 9 and not 1.*train.stop_at.*eval.success_threshold"):
        await run_with(tmp_path, ScriptedBackend(vllm), marked, "2", **tables)
    assert "after step 0: reward 5.500 on 2" in capfd.readouterr().err

    tables["eval"] = {"success_threshold": 9}
    summary = await run_with(tmp_path, ScriptedBackend(vllm), marked, "2", **tables)
    assert [(each.step, each.pass_at_1) for each in summary.evals] == [(0, 0.5), (1, 0.5)]


async def test_a_success_is_taken_back_when_the_scale_shows(tmp_path, backend, capfd):
    stars = itertools.count(1)

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        return {"reward": next(stars)}

    await run_with(tmp_path, backend, agent, validation="v", train={"steps": 2}, eval={"every": 1})
    assert [each.pass_at_1 for each in recorded(tmp_path).evals] == [None] * 3
    assert "success " not in str(recorded(tmp_path))
    assert capfd.readouterr().err.count("Set eval.success_threshold") == 1


@pytest.mark.parametrize(("top", "times"), [("0.95", 2), ("0", 0)])
async def test_no_success_under_a_top_of_less_than_1_is_explained(
    tmp_path, backend, capfd, top, times
):
    await run_with(tmp_path, backend, marked, top, validation=[top])
    said = capfd.readouterr().err
    assert said.count("If a perfect rollout earns less than 1, set eval.success_threshold") == times


async def test_a_perfect_sum_is_solved(tmp_path, backend):
    perfect = repr(0.7 + 0.2 + 0.1)
    train = {"adaptive_groups": True, "group_size": 8}
    summary = await run_with(tmp_path, backend, marked, perfect, validation=[perfect], train=train)
    assert summary.evals[0].pass_at_1 == 1
    assert "Always solved" in warnings_of(summary.steps[0])[0]
    assert summary.record["totals"]["rollouts"] == 1 + 2 + 1


async def test_neither_adaptive_groups_nor_an_alarm_guess(tmp_path, backend):
    summary = await run_with(tmp_path, backend, marked, "2", train={"adaptive_groups": True})
    assert summary.record["totals"]["rollouts"] == 4
    (warning,) = warnings_of(summary.steps[0])
    assert "Set eval.success_threshold" in warning and "solved" not in warning


async def test_the_audit_passes_no_cheat_on_a_guess(tmp_path, vllm):
    config = config_for(tmp_path, "2345", validation="6", train={"stop_at": 0.9})
    report = await check(config, agent=marked, backends=lambda *_: ScriptedBackend(vllm))
    assert report.audit.flaws == []
    assert "audited only in part" in str(report)
    assert any("which rollouts succeed" in problem for problem in report.problems)


async def test_eval_gives_rewards_and_no_success(tmp_path, vllm, capfd):
    config = config_for(tmp_path, validation="15")
    card = await evaluate(config, None, agent=marked, backends=lambda *_: ScriptedBackend(vllm))
    assert (card.models[0].reward.mean, card.models[0].success) == (3, None)
    assert "pass@1" not in str(card)
    assert "Set eval.success_threshold" in capfd.readouterr().err


@pytest.mark.parametrize(("marks", "passed"), [("135", 2), (["0.95", "0.2"], 1)])
async def test_a_teacher_is_not_imitated_on_a_guess(tmp_path, vllm, marks, passed):
    with FakeLLM() as llm:
        llm.always = "Hello."
        teacher = {"model": llm.model, "api_base": llm.url}
        with pytest.raises(UsageError, match=r"teacher's rollouts.*warm_start.min_reward"):
            await run_with(tmp_path, ScriptedBackend(vllm), marked, *marks, warm_start=teacher)
        teacher["min_reward"] = 3 if passed == 2 else 0.9
        summary = await run_with(
            tmp_path, ScriptedBackend(vllm), marked, *marks, warm_start=teacher
        )
    assert (summary.record["teacher"]["passed"], len(llm.requests)) == (passed, len(marks))


async def test_the_gate_goes_by_rewards_and_gives_no_success(tmp_path):
    await trained_run(tmp_path)
    report = await gated(tmp_path, ["1"] * 20, ["5"] * 20)
    assert (report.verdict, report.judged) == ("fail", False)
    assert (report.tuned.success, report.production.success, report.fit) == (None, None, None)
    assert "Set eval.success_threshold" in str(report)
