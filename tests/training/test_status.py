"""The run's status, times and totals, from a description to the end."""

import pytest

from rftkit.config.loading import load_config
from rftkit.errors import RunError
from rftkit.store import Store
from rftkit.training.run import run
from tests.support.agents import in_turn
from tests.support.fake_llm import COMPLETION_TOKENS, PROMPT_TOKENS, Error, FakeLLM


async def test_a_run_that_fails_twice_and_then_completes(tmp_path, backend, vllm):
    def record():
        with Store.read(tmp_path) as store:
            return store.run()

    vllm.respond = in_turn("Yes.", "It may well be so.")
    with FakeLLM() as llm:
        tasks = {"description": "Add.", "count": 2, "validation_fraction": 0}
        judge = {"model": "openai/gpt-4.1", "api_base": llm.url, "retries": 0}
        train = {"steps": 1, "groups_per_step": 1, "group_size": 4}
        config = load_config({"model": "m", "tasks": tasks, "judge": judge, "train": train})

        llm.script.append(Error(404))
        with pytest.raises(RunError, match="refused to write tasks"):
            await run(config, tmp_path, backend, None)
        assert (record()["status"], "refused" in record()["error"]) == ("failed", True)

        llm.script.extend([None, None, "No scores here."])
        with pytest.raises(RunError, match="No scores here"):
            await run(config, tmp_path, backend, None)
        assert record()["totals"]["judge_prompt_tokens"] == PROMPT_TOKENS

        summary = await run(config, tmp_path, backend, None)

    entered = summary.record["entered_at"]
    order = ["generating", "failed", "starting", "collecting", "scoring", "training", "completed"]
    assert sorted(entered, key=entered.get) == order
    assert (summary.record["started_at"], summary.record["error"]) == (entered["generating"], None)
    assert summary.record["totals"] == {
        "rollouts": 4,
        "judge_prompt_tokens": 2 * PROMPT_TOKENS,
        "judge_completion_tokens": 2 * COMPLETION_TOKENS,
        "judge_cost": pytest.approx(2 * (PROMPT_TOKENS * 2e-6 + COMPLETION_TOKENS * 8e-6)),
    }
    assert "Judge:   2,102 tokens, $0." in str(summary)
    summary.record["totals"]["judge_cost"] = 0
    assert "Judge:   2,102 tokens, at an unknown price" in str(summary)
