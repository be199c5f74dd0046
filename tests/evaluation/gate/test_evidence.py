"""Which tasks count in a gate, and the risk that it takes on them."""

import asyncio
import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from rftkit.evaluation.gate.evidence import VALIDATED, Evidence, evidence_for, risk_of_try
from rftkit.evaluation.gate.noninferiority import decide
from rftkit.evaluation.unseen_tasks import REPEATED, REPLAYED, TRAINED, RunHistory
from rftkit.records import Eval, Task
from rftkit.store.run_status import best_of
from rftkit.tasks import TaskSet, TaskSettings, load_tasks
from rftkit.training.run import run
from tests.support.fake_vllm import FakeVllm
from tests.support.gating import gating, save_adapter, trained_run
from tests.support.training import ScriptedBackend, write_tasks, write_transcripts

ONES = ["1"] * 70


def assert_nothing_ran(report, made):
    assert (report.verdict, report.difference) == ("undecided", None)
    assert made.vllm.requests == made.llm.requests == []


async def test_test_tasks_that_were_warm_started_on_do_not_count(tmp_path):
    asked = [(f"Please answer this:\n{n}", "1") for n in range(70)]
    source = write_transcripts(tmp_path / "good.jsonl", asked)
    await trained_run(tmp_path, warm_start={"transcripts": source, "epochs": 1})
    with gating(tmp_path, ONES, ONES) as made:
        report = await made.gate(0.05)
        assert_nothing_ran(report, made)
        assert report.left_out == {TRAINED: 70}
        assert "Set tasks.test to a file" in str(report)

        shutil.rmtree(tmp_path / "run" / "warm_start")
        assert_nothing_ran(report := await made.gate(0.05), made)
        assert "not known which tasks were trained on" in report.sentence


async def test_nor_do_those_that_the_run_trained_on_under_another_config(tmp_path):
    await trained_run(tmp_path, "Task A", "Task B")
    write_tasks(tmp_path / "train.jsonl", "xy")
    with gating(tmp_path) as made:
        made.test_tasks({"prompt": each} for each in (" task  a", "Task B", "v", "new"))
        report = await made.gate()
    assert report.left_out == {TRAINED: 2, VALIDATED: 1}
    assert [each.prompt for each in report.tasks] == ["new"]


async def test_nor_do_those_of_the_run_that_it_began_from(tmp_path):
    (first := tmp_path / "first").mkdir()
    await trained_run(first, "old")
    await trained_run(tmp_path, train={"init_adapter": str(first / "run" / "best")})
    with gating(tmp_path) as made:
        made.test_tasks([{"prompt": "old"}, {"prompt": "new"}])
        assert (await made.gate()).left_out == {TRAINED: 1}


@pytest.mark.parametrize(
    "row", [lambda n: {}, lambda n: {"id": n}, lambda n: {"prompt": "0" + " " * n}]
)
async def test_one_task_many_times_counts_once(folder, row):
    with gating(folder, ONES, ONES) as made:
        made.test_tasks({"prompt": "0", **row(n)} for n in range(70))
        report = await made.gate(0.05)
    assert (report.verdict, len(report.tasks), report.left_out) == ("undecided", 1, {REPEATED: 69})


@pytest.mark.parametrize("column", ["seed", "id"])
async def test_tasks_that_share_one_prompt_are_told_apart_by_their_other_columns(folder, column):
    rows = [json.dumps({"prompt": "Play.", column: n}) for n in range(30)]
    (folder / "train.jsonl").write_text("\n".join(rows[:10]))
    with gating(folder) as made:
        made.test_tasks(map(json.loads, rows[5:]))
        report = await made.gate()
    assert (len(report.tasks), report.left_out) == (20, {TRAINED: 5})


async def test_replayed_turns_are_no_evidence(tmp_path):
    source = write_transcripts(tmp_path / "good.jsonl", [(f"Ask {n}", "1") for n in range(20)])
    with FakeVllm() as vllm, gating(tmp_path) as made:
        config = made.config({"transcripts": source}, train={"steps": 0})
        await run(config, tmp_path / "run", ScriptedBackend(vllm), None)
        save_adapter(tmp_path / "run", 0)
        report = await made.gate(0.5, config=config)
    assert_nothing_ran(report, made)
    assert report.left_out == {REPLAYED: 2}


async def test_validation_tasks_that_chose_the_checkpoint_need_more_evidence(tmp_path):
    prompts = list(map(str, range(20)))
    await trained_run(tmp_path, validation=prompts, train={"steps": 3}, eval={"every": 1})
    with gating(tmp_path) as made:
        chosen = await made.gate(0.15)
        write_tasks(tmp_path / "validation.jsonl", [f"new {n}" for n in range(20)])
        fresh = await made.gate(0.15)
    assert (chosen.verdict, chosen.split, chosen.candidates) == ("undecided", "validation", 4)
    assert "allows for 4 checkpoints" in chosen.sentence and "tasks.test" in chosen.sentence
    assert (fresh.verdict, fresh.candidates) == ("pass", 1)


async def test_each_try_after_one_that_did_not_pass_has_less_of_the_risk(tmp_path):
    await trained_run(tmp_path, train={"steps": 2})
    save_adapter(tmp_path / "run", 1, link="earlier")
    with gating(tmp_path, ["0", *ONES[1:]], ONES) as made:
        tries = [{"limit": 3}, {"limit": 15}, {"limit": 15}, {"limit": 15, "fresh": True}]
        reports = [await made.gate(**each) for each in (*tries, {"limit": 15, "step": "1"})]
        reports += [await made.gate(), await made.gate()]
    # The second try needs 22 tasks before it could pass, so those of 15 are trials again.
    assert [each.try_number for each in reports] == [1, 1, 1, 2, 2, 2, 2]
    assert [each.verdict for each in reports] == ["undecided"] * 5 + ["pass"] * 2
    assert reports[3].difference.low < reports[2].difference.low
    assert "this being try 2" in reports[-1].sentence


@pytest.mark.parametrize("again", ["more tasks", "afresh"])
def test_trying_until_it_passes_gains_a_worse_model_little(again):
    """`pytest -s` prints the rate."""
    dice, evidence = np.random.default_rng(0), Evidence("test", [], Counter())

    def drawn(count):
        return list(1.0 * (dice.random(count) < 0.85) - (dice.random(count) < 0.9))

    def passes():
        differences = []
        for number in range(1, 6):
            differences = [*differences, *drawn(100)] if again == "more tasks" else drawn(100)
            if decide(differences, 1, 0.05, risk_of_try(evidence, number)).verdict == "pass":
                return True
        return False

    rate = sum(passes() for _ in range(1000)) / 1000
    print(f"\nFive tries, {again}: {rate:.1%}")
    assert rate <= 0.05


@pytest.mark.parametrize(
    "row",
    [lambda n: {"doc": f"Text {n}", "kind": n % 2}, lambda n: {"doc": "Text 0", "ticket_id": n}],
    ids=["a column is added", "an identifier differs"],
)
async def test_under_a_shared_prompt_a_trained_task_is_known_by_its_content(folder, row):
    rows = ({"prompt": "Sum up:", "doc": f"Text {n}", "ticket_id": 100 + n} for n in range(70))
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with gating(folder) as made:
        made.test_tasks({"prompt": "Sum up:", **row(n)} for n in range(70))
        assert (await made.gate()).left_out == {TRAINED: 70}


def simulated_passes(tasks, checkpoints, has_test_tasks, stop_at, loss, runs):
    """Validates each checkpoint, chooses `best`, and gates it, by the code that really does."""
    margin, dice = 0.05, np.random.default_rng(0)
    validation, test = (
        [Task(f"{s}{n}", {"prompt": f"{s} {n}"}) for n in range(tasks)] for s in "vt"
    )
    risks = {}

    def risk(validated):
        if validated not in risks:
            setup = SimpleNamespace(
                tasks=TaskSet([], validation, [], [], "", test=test if has_test_tasks else []),
                history=RunHistory(validated=validation, checkpoints_validated=validated),
                model=SimpleNamespace(policy_step=1, config={"train": {"stop_at": stop_at}}),
                options=SimpleNamespace(limit=None),
            )
            risks[validated] = evidence_for(setup).risk
        return risks[validated]

    def passes():
        drawn, evals = [], []
        while len(evals) < checkpoints and not (evals and evals[-1].pass_at_1 >= (stop_at or 2)):
            # Checkpoints that are independent have the most luck to choose from.
            drawn.append(1.0 * (dice.random(tasks) < 0.9 - loss))
            evals.append(Eval(len(evals), len(evals), drawn[-1].mean(), drawn[-1].mean(), tasks))
        tuned = drawn[best_of(evals).step]
        if has_test_tasks:
            tuned = 1.0 * (dice.random(tasks) < 0.9 - loss)
        differences = tuned - (dice.random(tasks) < 0.9)
        return decide(differences, 1, margin, risk(len(evals))).verdict == "pass"

    return sum(passes() for _ in range(runs)) / runs


@pytest.mark.parametrize("tasks", [100, pytest.param(500, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("has_test_tasks", "stop_at"), [(True, None), (False, None), (False, 0.88)]
)
def test_the_best_of_ten_that_are_worse_by_the_margin_passes_at_most_one_time_in_twenty(
    tasks, has_test_tasks, stop_at
):
    """`pytest -s` prints the rates."""
    worse = simulated_passes(tasks, 10, has_test_tasks, stop_at, loss=0.05, runs=4000)
    better = simulated_passes(tasks, 10, has_test_tasks, stop_at, loss=-0.07, runs=200)
    print(f"\n{tasks} tasks, {has_test_tasks=}, {stop_at=}: worse {worse:.1%}, better {better:.1%}")
    assert worse <= 0.05
    assert better > 0.8


def loaded(folder, prompts="abcdefghij", **settings):
    settings = TaskSettings(train=write_tasks(folder / "train.jsonl", prompts), **settings)
    return asyncio.run(load_tasks(settings, root=folder, run_dir=folder, seed=0))


def test_test_tasks_leave_the_runs_own_as_they_are(tmp_path):
    plain = loaded(tmp_path, validation_fraction=0.3)
    tested = loaded(tmp_path, validation_fraction=0.3, test=write_tasks(tmp_path / "t.jsonl", "az"))
    assert (tested.fingerprint, tested.validation) == (plain.fingerprint, plain.validation)
    assert [task.row["prompt"] for task in tested.test] == ["a", "z"]
    assert "1 of 2 test tasks are also training or validation tasks" in tested.warnings[0]


def test_a_share_of_the_tasks_can_be_held_out_for_the_gate(tmp_path):
    tasks = loaded(tmp_path, validation_fraction=0.2, test_fraction=0.3)
    splits = [{task.id for task in each} for each in (tasks.train, tasks.validation, tasks.test)]
    assert [len(each) for each in splits] == [5, 2, 3]
    assert len(set.union(*splits)) == 10
