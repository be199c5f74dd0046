"""The example, from its one sentence to an adapter, with a tiny model and a judge by rule."""

from statistics import fmean

from rftkit.config.loading import load_config
from rftkit.evaluation.comparison import evaluate
from rftkit.store import Store
from rftkit.training.diagnostics.preflight import check
from rftkit.training.run import run
from tests.support import ROOT
from tests.support.agents import in_this_process
from tests.support.fake_llm import FakeLLM, last_reply
from tests.support.tiny_models import save_model

EXAMPLE = ROOT / "examples" / "from_description"


def plainness(messages):
    return fmean([character.isascii() for character in last_reply(messages)] or [0])


async def test_reward_by_the_judges_rule_rises(tmp_path):
    folder = tmp_path / "run"
    with FakeLLM(rule=plainness, system_prompt="Be plain.") as llm:
        overrides = {
            "model": save_model(tmp_path / "model"),
            "tasks.model": llm.model,
            "tasks.api_base": llm.url,
            "tasks.concurrency": 1,  # so that the tasks come in the same order every time
            "sampling.max_tokens": 4,
            "train.learning_rate": 0.01,
            "train.steps": 30,
            "eval.temperature": 1,
            "backend.device": "cpu",
        }
        config = load_config(EXAMPLE, [f"{key}={value}" for key, value in overrides.items()])
        summary = await run(config, folder, in_this_process(config, folder), None)
        card = await evaluate(config, folder, backends=in_this_process)
        found = await check(config, 2, backends=in_this_process)

    with Store.read(folder) as store:
        scores = [rollout.score for rollout in store.rollouts(split="train")]
    assert fmean(scores[-48:]) > fmean(scores[:48]) + 0.15
    assert summary.evals[0].reward_mean == 0.5 < summary.evals[-1].reward_mean
    assert (summary.adapter / "adapter_model.safetensors").is_file()
    assert card.models[1].win_rate.mean > 0.5
    assert found.groups_with_signal == 2
