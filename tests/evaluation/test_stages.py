"""What each stage added, as the end of `train`, `show`, `eval` and the model card say it."""

import pytest

from rftkit import environment_failed, rft_handler
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.evaluation.comparison import evaluate
from rftkit.export.model_card import Usage, model_card
from rftkit.records import Eval
from rftkit.store.run_status import best_of
from rftkit.training.run import run
from tests.support.gating import save_adapter
from tests.support.training import ask, config_for, recorded, varied, write_transcripts

TASKS = [f"v{n}" for n in range(50)]


def solving(solved_by_step, lost_by_step=None):
    """An agent that solves these validation tasks under each policy step, and loses those."""
    training = varied().__wrapped__

    @rft_handler
    async def agent(payload):
        if payload["prompt"] not in TASKS:
            return await training(payload)
        await ask(payload["prompt"])
        step, number = int(payload["model_name"].partition("@")[2]), int(payload["prompt"][1:])
        if number in (lost_by_step or {}).get(step, ()):
            environment_failed("The database is down.")
        return float(number in solved_by_step[step])

    return agent


async def test_grpo_is_compared_with_the_warm_start_and_not_with_the_base(tmp_path, backend):
    warm = range(30)
    agent = solving([(), warm, range(2, 30), range(3, 34), range(5, 33), range(4, 32)])
    source = write_transcripts(tmp_path / "good.jsonl", [("question", "answer")])
    tables = {"warm_start": {"transcripts": source}, "train": {"steps": 4}, "eval": {"every": 1}}
    config = config_for(tmp_path, validation=TASKS, **tables)

    summary = await run(config, tmp_path / "run", backend, agent)
    save_adapter(tmp_path / "run", 1)
    save_adapter(tmp_path / "run", 3)
    card = await evaluate(config, tmp_path / "run", agent=agent, backends=None)
    with checkpoint_snapshot(tmp_path / "run", "best") as model:
        readme = model_card(model, Usage(False, False, False, {}))

    # Three tasks got worse and four better: a standard error of 0.0534, and t is 2.59 and 2.01.
    said = [
        "The warm start added +60.0 points of success to the base model (95% interval +45.9 to "
        "+74.1 on 50 tasks): a gain beyond noise.",
        "GRPO, after step 3, added +2.0 points of success to the warm start (95% interval -11.8 to "
        "+12.7 on 50 tasks, allowing for a choice among 4 checkpoints): no gain shown.",
    ]
    for text in (str(summary), str(recorded(tmp_path)), str(card), readme):
        assert [line for line in text.splitlines() if " added " in line] == said
    assert [each["finding"] for each in summary.to_json()["stages"]] == ["gain", "none shown"]


@pytest.mark.parametrize(
    ("after", "finding"), [(range(45), "gain"), (range(5), "loss"), (range(25), "none shown")]
)
async def test_a_change_of_only_five_tasks_is_not_called_real(tmp_path, backend, after, finding):
    config = config_for(tmp_path, validation=TASKS)
    summary = await run(config, tmp_path / "run", backend, solving([range(20), after]))
    assert [(gain.before, gain.finding) for gain in summary.stages] == [("the base model", finding)]


async def test_a_validation_that_lost_many_tasks_is_not_best_and_stops_no_run(tmp_path, backend):
    agent = solving([range(10), [0], range(30)], lost_by_step={1: range(1, 50)})
    tables = {"train": {"steps": 2, "stop_at": 0.9}, "eval": {"every": 1}, "agent": {"retries": 0}}

    summary = await run(config_for(tmp_path, validation=TASKS, **tables), tmp_path, backend, agent)

    assert [each.pass_at_1 for each in summary.evals] == [0.2, 1, 0.6]
    assert best_of(summary.evals).step == 2
    assert "success 100.0% on 1 of 50 validation tasks" in "\n".join(summary.history())


def test_tasks_that_every_validation_loses_rule_out_none():
    evals = [Eval(n, n, reward, reward, 10, lost=5) for n, reward in enumerate([0.2, 0.8, 0.4])]
    assert best_of(evals).step == 1
