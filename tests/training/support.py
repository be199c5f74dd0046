"""The whole loop over a scripted model, for tests that are not about learning."""

import asyncio
import json

from openai import AsyncOpenAI

from rftkit.backends import Serving, Update
from rftkit.store import Policy, Store
from rftkit.training.config_file import load_config
from rftkit.training.run import run
from rftkit_adapters.openai import wrap_client

client = wrap_client(AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1:9", max_retries=0))


class ScriptedBackend:
    """Serves a `FakeVllm` and keeps each batch that it is given."""

    shows_tools = True

    def __init__(self, vllm, step=0, train_seconds=0):
        self.vllm, self.step, self.train_seconds = vllm, step, train_seconds
        self.batches, self.kept = [], []

    async def start(self):
        return Serving(self.vllm.url, "key", await self.policy(self.step))

    async def policy(self, step):
        return Policy(f"policy@{step}", step)

    async def train(self, groups, learning_rate):
        await asyncio.sleep(self.train_seconds)
        self.batches.append(groups)
        self.step += 1
        tokens = sum(len(t.token_ids) for group in groups for member in group for t in member.turns)
        return Update(await self.policy(self.step), tokens, {})

    async def prune(self, keep):
        self.kept.append(set(keep))

    async def watch(self):
        await asyncio.Event().wait()

    async def close(self):
        pass


def write_tasks(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return str(path)


def config_for(folder, prompts=("a",), validation=(), **tables):
    tasks = {"train": write_tasks(folder / "train.jsonl", prompts)}
    if validation:
        tasks["validation"] = write_tasks(folder / "validation.jsonl", validation)
    length = {} if "epochs" in tables.get("train", {}) else {"steps": 1}
    train = {**length, "groups_per_step": len(prompts), "group_size": 4, **tables.pop("train", {})}
    return load_config({"model": "scripted", "tasks": tasks, "train": train, **tables})


async def run_with(folder, backend, handler, /, *prompts, **tables):
    config = config_for(folder, prompts or ("a",), **tables)
    return await run(config, folder / "run", backend, handler)


async def ask(text, **options):
    messages = [{"role": "user", "content": text}]
    reply = await client.chat.completions.create(model="prod", messages=messages, **options)
    return reply.choices[0]


def trajectories(folder, **filters):
    with Store.read(folder / "run") as store:
        return [store.trajectory(rollout.id) for rollout in store.rollouts(**filters)]


def rewards_of(batch):
    return [sorted(member.reward for member in group) for group in batch]
