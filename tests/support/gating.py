"""A finished run over a scripted model, and its gate against a scripted production model."""

import json

from rftkit import environment_failed, rft_handler
from rftkit.backends import Checkpoints
from rftkit.evaluation.gate import gate
from rftkit.rollouts.outside import outside_model
from tests.support.fake_llm import FakeLLM
from tests.support.fake_vllm import FakeVllm
from tests.support.training import ScriptedBackend, ask, config_for, run_with, varied


@rft_handler
async def worth_its_answer(payload):
    reply = (await ask(payload["prompt"])).message.content
    if reply == "outage":
        environment_failed("The database is down.")
    return {"reward": float(reply), "metrics": {"length": len(reply)}}


async def trained_run(folder):
    """Its best checkpoint is that of its one step."""
    with FakeVllm() as vllm:
        await run_with(folder, ScriptedBackend(vllm), varied(), validation="vw")
    checkpoints = Checkpoints(folder / "run")
    with checkpoints.writing(1) as adapter:
        (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 16}))
        (adapter / "adapter_model.safetensors").touch()
    checkpoints.link("best", 1)


async def gated(folder, tuned, production, margin=0.2, agent=worth_its_answer, judge=None, **more):
    """Each model's replies to the test tasks "0", "1" and so on. With none, to the validation's."""
    rows = [{"prompt": str(n), "kind": "odd" if n % 2 else "even"} for n in range(len(tuned))]
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = config_for(folder, "a", "vw", agent={"retries": 0}, judge=judge)
    if tuned:
        tasks = config.tasks.model_copy(update={"test": str(folder / "test.jsonl")})
        config = config.model_copy(update={"tasks": tasks})

    def answering(replies):
        return lambda body: replies[int(body["messages"][0]["content"])] if replies else "1"

    with FakeVllm(answering(tuned)) as vllm, FakeLLM() as llm:
        llm.always = answering(production)
        baseline = outside_model(llm.model, llm.url, None)
        options = {"agent": agent, "backends": lambda *_: ScriptedBackend(vllm), **more}
        return await gate(config, folder / "run", "best", baseline, margin, **options)
