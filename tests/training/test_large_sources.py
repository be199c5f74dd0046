"""A run on a large source trains on a sample of it, and validates on no more than a cap."""

import json

from rftkit.config.loading import load_config
from rftkit.store import Store
from rftkit.training.run import run
from rftkit.transcripts.saved import load_transcripts
from tests.support.training import (
    ScriptedBackend,
    config_for,
    trajectories,
    varied,
    write_transcripts,
)


def validated(folder, step):
    return {
        each.rollout.slot.task_id for each in trajectories(folder, split="validation", step=step)
    }


async def test_a_warm_start_saves_and_trains_on_its_sample_alone(tmp_path, backend, capfd):
    write_transcripts(tmp_path / "t.jsonl", [(f"call {n}", "Hi.") for n in range(100)])
    warm_start = {"transcripts": str(tmp_path / "t.jsonl"), "max_transcripts": 10}
    config = config_for(tmp_path, warm_start=warm_start, train={"steps": 0})

    summary = await run(config, tmp_path / "run", backend, varied())

    saved = load_transcripts(tmp_path / "run" / "warm_start" / "trained.jsonl")
    asked = {turn.messages[-1]["content"] for batch in backend.supervised for turn in batch.turns}
    assert len(asked) == 10 and asked == {each.messages[-2]["content"] for each in saved}
    assert summary.record["warm_start"]["left_out"] == {"sample": 90}
    assert "a random sample of 10 of the 100 good transcripts" in capfd.readouterr().err


async def test_replay_samples_an_array_on_one_line_and_caps_its_validation(tmp_path, vllm, capfd):
    turns = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Sure?"}] * 3
    rows = [{"messages": [{"role": "user", "content": f"call {n}"}, *turns]} for n in range(300)]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    tasks = {"transcripts": str(tmp_path / "t.json"), "max_transcripts": 100}
    tables = {"tasks": tasks, "train": {"steps": 0}, "eval": {"max_tasks": 7}}

    await run(load_config({"model": "m", **tables}), tmp_path / "run", ScriptedBackend(vllm), None)

    said = capfd.readouterr().err
    assert "270 training" in said and "a random sample of 7 of the 30 validation tasks" in said
    assert len(validated(tmp_path, 0)) == 7


async def test_validations_keep_their_sample_and_the_rest_stay_held_out(tmp_path, vllm):
    held = [f"What is the held out question {n}?" for n in range(20)]
    write_transcripts(tmp_path / "t.jsonl", [(text, "Hi.") for text in [*held, "other"]])
    warm_start = {"transcripts": str(tmp_path / "t.jsonl"), "epochs": 1}
    backend = ScriptedBackend(vllm)

    for steps, most in [(0, 5), (1, 12)]:
        tables = {"warm_start": warm_start, "train": {"steps": steps}, "eval": {"max_tasks": most}}
        config = config_for(tmp_path, validation=held, **tables)
        summary = await run(config, tmp_path / "run", backend, varied())

    assert summary.record["warm_start"]["transcripts"] == 1
    assert len(validated(tmp_path, 0)) == 5 and validated(tmp_path, 2) == validated(tmp_path, 0)


async def test_a_run_that_began_with_no_cap_goes_on_with_none(tmp_path, vllm):
    def config(steps, most):
        tables = {"train": {"steps": steps}, "eval": {"max_tasks": most}}
        return config_for(tmp_path, validation="bcd", **tables)

    await run(config(0, 3), tmp_path / "run", ScriptedBackend(vllm), varied())
    with Store.open(tmp_path / "run") as store:
        await store.set_run(max_validation_tasks=None)
    await run(config(1, 1), tmp_path / "run", ScriptedBackend(vllm), varied())
    assert len(validated(tmp_path, 1)) == 3
