"""A finished run over a scripted model, and its gate against a scripted production model."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from openai import AsyncOpenAI

from rftkit import environment_failed, rft_handler
from rftkit.backends import Checkpoints
from rftkit.evaluation.gate.run import gate
from rftkit.rollouts.outside import outside_model
from rftkit_adapters.openai import wrap_client
from tests.support.fake_llm import FakeLLM
from tests.support.fake_vllm import FakeVllm
from tests.support.training import ScriptedBackend, in_folder, run_with, varied


def save_adapter(run_dir, policy_step, link="best"):
    checkpoints = Checkpoints(run_dir)
    with checkpoints.writing(policy_step) as adapter:
        (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 16}))
        (adapter / "adapter_model.safetensors").write_text(str(policy_step))
    checkpoints.link(link, policy_step)


async def trained_run(folder, *prompts, validation="vw", **tables):
    """Its best checkpoint is that of its last step."""
    with FakeVllm() as vllm:
        backend = ScriptedBackend(vllm)
        await run_with(folder, backend, varied(), *prompts, validation=validation, **tables)
    save_adapter(folder / "run", backend.step)


@dataclass
class Gating:
    """The small model's server and production's provider. Each answers task "n" with reply n."""

    folder: Path
    vllm: FakeVllm
    llm: FakeLLM

    def answer(self, tuned, production):
        def answering(replies):
            def reply(body):
                prompt = body["messages"][0]["content"]
                chosen = replies[int(prompt)] if prompt.isdigit() and replies else "1"
                return chosen(body) if callable(chosen) else chosen

            return reply

        self.vllm.respond, self.llm.always = answering(tuned), answering(production)

    def test_tasks(self, rows):
        (self.folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def agent(self, **settings):
        """It is deployed on `llm`, and its reward is the number that the model replies."""
        # Nothing is retried here, and a busy machine can take more than the usual 5 s to connect.
        client = wrap_client(
            AsyncOpenAI(base_url=self.llm.url, api_key="its own", max_retries=0, timeout=120)
        )

        @rft_handler
        async def worth_its_answer(payload):
            messages = [{"role": "user", "content": payload["prompt"]}]
            done = await client.chat.completions.create(model="big", messages=messages, **settings)
            reply = done.choices[0].message.content
            if reply == "outage":
                environment_failed("The database is down.")
            return {"reward": float(reply), "metrics": {"length": len(reply)}}

        return worth_its_answer

    def config(self, tasks=None, **tables):
        names = (name for name in ("train", "validation", "test") if self._has(name))
        files = {name: str(self.folder / f"{name}.jsonl") for name in names}
        tables["agent"] = {"retries": 0, **tables.get("agent", {})}
        return in_folder(self.folder, {"model": "scripted", "tasks": tasks or files, **tables})

    def backends(self, *_):
        return ScriptedBackend(self.vllm)

    async def gate(self, margin=0.2, named=False, config=None, step="best", **more):
        model = (
            outside_model(self.llm.model, self.llm.url) if named else outside_model("production")
        )
        options = {"agent": self.agent(), "backends": self.backends, **more}
        return await gate(
            config or self.config(), self.folder / "run", step, model, margin, **options
        )

    def _has(self, split):
        return (self.folder / f"{split}.jsonl").exists()


@contextmanager
def gating(folder, tuned=(), production=()):
    """With as many test tasks as `tuned` has replies."""
    with FakeVllm() as vllm, FakeLLM() as llm:
        made = Gating(folder, vllm, llm)
        made.answer(tuned, production)
        if tuned:
            kinds = ("even", "odd")
            made.test_tasks({"prompt": str(n), "kind": kinds[n % 2]} for n in range(len(tuned)))
        yield made


async def gated(folder, tuned, production, margin=0.2, **more):
    with gating(folder, tuned, production) as made:
        return await made.gate(margin, **more)
