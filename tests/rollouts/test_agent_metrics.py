"""The handler's `metrics`, from its result to each place that shows them."""

import io
import itertools
import json

import pyarrow.parquet as pq

from rftkit import rft_handler
from rftkit.evaluation.comparison import evaluate
from rftkit.export.parquet import write_parquet
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines
from rftkit.training.diagnostics.preflight import check
from rftkit.training.reporting.trackers import _values
from rftkit.training.run import run
from tests.support.training import ask, config_for


async def test_they_are_stored_averaged_shown_and_exported(tmp_path, backend):
    numbers = itertools.cycle(range(4))

    @rft_handler
    async def agent(payload):
        number = next(numbers)
        await ask("hi")
        if number == 3:
            return {"status": "error", "cause": "environment", "metrics": {"loss": 99}}
        # `loss` and `win_rate` are names of ours too, and only one rollout gives `pass@1`.
        metrics = {"loss": number, "win_rate": 0.5, "pass@1": 1 if number == 2 else None}
        return {"reward": number, "metrics": metrics}

    config = config_for(tmp_path, validation="v", eval={"samples": 4}, agent={"retries": 0})
    summary = await run(config, tmp_path / "run", backend, agent)
    report = await check(config, 1, agent=agent, backends=lambda *_: backend)
    card = await evaluate(config, None, agent=agent, backends=lambda *_: backend)

    means = {"loss": 1, "pass@1": 1, "win_rate": 0.5}
    assert card.models[0].metrics == means
    assert "agent/win_rate   0.5" in str(card)
    for record in (*summary.steps, *summary.evals, report):
        assert {name: record.metrics[f"agent/{name}"] for name in means} == means
        assert not {"loss", "win_rate"} & set(record.metrics)
    for line in (*summary.history(), str(report)):
        assert "loss 1 (3 rollouts), pass@1 1 (1 rollout), win_rate 0.5 (3 rollouts)" in line
    sent = _values(summary.steps[0])
    assert (sent["train/agent/pass_1"], sent["train/environment_failures"]) == (1, 1)

    with Store.read(tmp_path / "run") as store:
        exported = [json.loads(line)["metrics"] for line in rollout_lines(store)]
        write_parquet(store, table := io.BytesIO())
    assert sorted(each["loss"] for each in exported[:4]) == [0, 1, 2, 99]
    assert list(map(json.loads, pq.read_table(table)["metrics"].to_pylist())) == exported
