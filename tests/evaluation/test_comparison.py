"""Base against tuned, and the statistics behind the table."""

import itertools
import json

import pytest

from rftkit import rft_handler
from rftkit.backends import Checkpoints
from rftkit.errors import UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.evaluation.statistics import mean_of, pass_all, pass_at, rate_of
from tests.support.agents import graded, in_turn, unrewarded
from tests.support.fake_llm import FakeLLM, last_reply
from tests.support.fake_vllm import Reply
from tests.support.training import ScriptedBackend, ask, config_for, run_with, varied


@pytest.mark.parametrize(
    ("count", "t"), [(2, 12.706), (3, 4.303), (6, 2.571), (31, 2.042), (1000, 1.962)]
)
def test_the_interval_is_students(count, t):
    estimate = mean_of([count, *[0] * (count - 1)])  # a mean and a standard error of 1
    assert (estimate.low, estimate.high) == pytest.approx((1 - t, 1 + t), abs=1e-3)


def test_a_perfect_rate_still_has_an_interval():
    estimate = rate_of([1] * 10)
    assert (estimate.low, estimate.high) == pytest.approx((0.7225, 1), abs=1e-4)


@pytest.mark.parametrize(("k", "passes"), list(itertools.product([1, 2, 5], [0, 2, 4, 5])))
def test_pass_rates_equal_the_average_over_every_draw(k, passes):
    draws = list(itertools.combinations([n < passes for n in range(5)], k))
    assert pass_at(k, 5, passes) == pytest.approx(sum(map(any, draws)) / len(draws))
    assert pass_all(k, 5, passes) == pytest.approx(sum(map(all, draws)) / len(draws))


@pytest.fixture
async def run_dir(tmp_path, backend):
    """A run whose best checkpoint is 1 and whose latest is 2."""
    await run_with(tmp_path, backend, varied(), validation="wxyz", train={"steps": 2})
    checkpoints = Checkpoints(tmp_path / "run")
    for step, name in ((1, "best"), (2, "latest")):
        with checkpoints.writing(step) as folder:
            (folder / "adapter_config.json").write_text(json.dumps({"r": step, "lora_alpha": 16}))
            (folder / "adapter_model.safetensors").touch()
        checkpoints.link(name, step)
    return tmp_path / "run"


def serving(vllm, **replies):
    """`replies["step1"]["w"]` are what checkpoint 1 says to the task `w`, in turn."""
    cycles = {
        (f"policy@{step[4:]}", prompt): in_turn(*answers)
        for step, by_prompt in replies.items()
        for prompt, answers in by_prompt.items()
    }
    vllm.respond = lambda r: cycles[r["model"], r["messages"][0]["content"]](r)
    return lambda config, _: ScriptedBackend(
        vllm, config.train.lora_rank if config.train.init_adapter else 0
    )


async def test_the_table_matches_values_worked_out_by_hand(run_dir, vllm):
    backends = serving(
        vllm,
        step0={"w": "00", "x": "01", "y": "00", "z": "11"},
        step1={"w": "11", "x": "11", "y": "01", "z": "1?"},
    )
    tables = {
        "eval": {"samples": 2, "temperature": 1},
        "agent": {"retries": 0, "on_error": "retry"},
    }
    config = config_for(run_dir.parent, validation="wxyz", **tables)
    card = await evaluate(config, run_dir, agent=graded(float), backends=backends)

    base, tuned = card.models
    assert (base.reward.mean, base.pass_at_k, base.pass_all_k) == (
        0.375,
        {1: 0.375, 2: 0.5},
        {1: 0.375, 2: 0.25},
    )
    # The failed sample is not a zero, and its task has too few samples for k = 2.
    assert (tuned.reward.mean, tuned.rollouts, tuned.failures) == (0.875, 7, {"agent_error": 1})
    assert tuned.pass_all_k[2] == pytest.approx(2 / 3)
    # Differences by task are 1, 0.5, 0.5 and 0: a standard error of 0.2041, and t is 3.182.
    assert (tuned.difference.mean, tuned.difference.low) == pytest.approx((0.5, -0.1496), abs=1e-3)
    for text in ("+0.500 [-0.150, +1.150]", "1 agent_error", "pass^2", "no gain shown"):
        assert text in str(card)


@pytest.mark.parametrize(("name", "step"), [("best", 1), ("latest", 2), ("2", 2)])
async def test_any_checkpoint_is_read_and_the_run_is_unchanged(run_dir, vllm, name, step):
    def contents():
        # SQLite makes two side files for any reader.
        paths = (path for path in run_dir.rglob("*") if not path.name.startswith("store.db-"))
        own = (path for path in paths if "measured" not in path.parts)
        return {path: path.is_file() and path.read_bytes() for path in own}

    backends = serving(vllm, **{f"step{n}": dict.fromkeys("wxyz", str(n)) for n in range(3)})
    config, before = config_for(run_dir.parent, validation="wxyz"), contents()
    card = await evaluate(config, run_dir, name, agent=graded(float), backends=backends)
    assert card.models[1].reward.mean == step
    assert card.models[1].source == f"{run_dir} after step {step}"
    assert card.stages[0].difference.mean == step
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "tables", "message"),
    [
        ("7", {"validation": "w"}, "Choose best, latest or one of these: 1, 2"),
        ("best", {}, "no validation tasks"),
        ("best", {"model": "other"}, "trained scripted, but"),
    ],
)
async def test_mistakes_are_refused_before_a_model_loads(run_dir, name, tables, message):
    with pytest.raises(UsageError, match=message):
        await evaluate(config_for(run_dir.parent, **tables), run_dir, name, backends=None)


async def test_without_rewards_the_judge_gives_a_win_rate(run_dir, vllm):
    tuned = {"w": ["0.9"], "x": ["0.9"], "y": ["0.5"], "z": ["0.1"]}
    backends = serving(vllm, step0={prompt: ["0.5"] for prompt in tuned}, step1=tuned)
    with FakeLLM(rule=lambda messages: float(last_reply(messages))) as llm:
        judge = {"model": llm.model, "api_base": llm.url}
        config = config_for(run_dir.parent, validation="wxyz", judge=judge)
        card = await evaluate(config, run_dir, agent=unrewarded, backends=backends)
    assert (card.models[1].win_rate.mean, card.models[1].reward) == (0.625, None)


async def test_overflowing_on_most_tasks_does_not_validate_as_perfect(tmp_path, backend, vllm):
    @rft_handler
    async def agent(payload):
        return {"reward": 1} if (await ask(payload["prompt"])).finish_reason == "stop" else {}

    vllm.respond = in_turn("Done.", *[Reply("And", finish_reason="length")] * 3)
    summary = await run_with(tmp_path, backend, agent, validation="wxyz", train={"steps": 0})
    assert (summary.evals[0].reward_mean, summary.evals[0].pass_at_1) == (0.25, 0.25)
