"""The whole loop over a scripted model, for tests that are not about learning."""

import asyncio
import json
import random
from contextlib import chdir

from openai import AsyncOpenAI

from rftkit import rft_handler
from rftkit.backends import BackendSettings, Checkpoints, Serving, Update
from rftkit.config.loading import load_config
from rftkit.records import Policy
from rftkit.store import Store
from rftkit.training import Summary
from rftkit.training.run import run
from rftkit_adapters.openai import wrap_client

client = wrap_client(AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1:9", max_retries=0))


class ScriptedBackend:
    """Serves a `FakeVllm` and keeps each batch that it is given."""

    capabilities = BackendSettings(kind="embedded").capabilities
    is_ours = False

    def __init__(self, vllm, step=0, train_seconds=0):
        self.vllm, self.step, self.train_seconds = vllm, step, train_seconds
        self.batches, self.kept, self.supervised, self.reference = [], [], [], None
        self.lessons, self.sizes, self.went_back_to = [], [], []

    async def start(self, chat_format="auto"):
        return Serving(self.vllm.url, "key", await self.policy(self.step), self.is_ours)

    async def policy(self, step):
        return Policy(f"policy@{step}", step)

    async def train(self, groups, learning_rate):
        await asyncio.sleep(self.train_seconds)
        self.batches.append(groups)
        self.step += 1
        tokens = sum(len(t.token_ids) for group in groups for member in group for t in member.turns)
        return Update(await self.policy(self.step), tokens, {})

    async def train_steered(self, groups, lessons, size):
        self.lessons.append(lessons)
        self.sizes.append(size)
        return await self.train(groups, size.learning_rate)

    async def go_back(self, step):
        self.went_back_to.append(step)
        self.step += 1
        return await self.policy(self.step)

    async def supervised_loss(self, turns):
        return 1.0

    async def turn_problems(self, turns):
        return [None] * len(turns)

    async def train_supervised(self, batches):
        self.supervised += batches
        self.step += 1
        return Update(await self.policy(self.step), 1, {"loss": 1 / self.step})

    async def set_reference(self, step):
        self.reference = step

    async def prune(self, keep):
        self.kept.append(set(keep))

    async def watch(self):
        await asyncio.Event().wait()

    async def close(self):
        pass


class CheckpointingBackend(ScriptedBackend):
    """Keeps real checkpoint folders, whose weights are the prompts trained on so far."""

    def __init__(self, vllm, run_dir, **options):
        super().__init__(vllm, **options)
        self.checkpoints = Checkpoints(run_dir)
        self.weights = []

    async def start(self, chat_format="auto"):
        if steps := self.checkpoints.steps():
            self.step = steps[-1]
            self.weights = json.loads((self.checkpoints.open(self.step) / "weights").read_text())
        else:
            self._save()
        return await super().start()

    async def train(self, groups, learning_rate):
        update = await super().train(groups, learning_rate)
        self.weights += prompts_of(groups)
        self._save()
        return update

    async def train_supervised(self, batches):
        update = await super().train_supervised(batches)
        self.weights += [turn.reply["content"] for batch in batches for turn in batch.turns]
        self._save()
        return update

    async def go_back(self, step):
        self.weights = json.loads((self.checkpoints.open(step) / "weights").read_text())
        policy = await super().go_back(step)
        self._save()
        return policy

    async def prune(self, keep):
        await super().prune(keep)
        self.checkpoints.keep_only({*keep, self.step})

    def _save(self):
        with self.checkpoints.writing(self.step) as folder:
            (folder / "weights").write_text(json.dumps(self.weights))


def write_tasks(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return str(path)


def write_transcripts(path, exchanges):
    """Each exchange is a prompt, its reply and perhaps a reward."""
    with path.open("w") as file:
        for prompt, reply, *reward in exchanges:
            messages = [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": reply},
            ]
            print(json.dumps({"messages": messages, "reward": next(iter(reward), None)}), file=file)
    return str(path)


def config_for(folder, prompts=("a",), validation=(), **tables):
    tasks = {"train": write_tasks(folder / "train.jsonl", prompts)}
    if validation:
        tasks["validation"] = write_tasks(folder / "validation.jsonl", validation)
    length = {} if "epochs" in tables.get("train", {}) else {"steps": 1}
    groups = {"groups_per_step": len(prompts), "group_size": 4, "adaptive_groups": False}
    train = {**length, **groups, **tables.pop("train", {})}
    return in_folder(folder, {"model": "scripted", "tasks": tasks, "train": train, **tables})


def in_folder(folder, tables):
    """A config as if its file were in `folder`, which is then its project and holds its runs."""
    with chdir(folder):
        return load_config(tables)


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


def prompts_of(batch):
    return [group[0].turns[0].request["messages"][0]["content"] for group in batch]


def varied(before=None):
    """An agent whose groups are never flat. It awaits `before(prompt)` between its two calls."""

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        if before:
            await before(payload["prompt"])
            await ask(payload["prompt"])
        return {"reward": random.random()}

    return agent


def recorded(folder):
    """The run's summary, as `rftkit show` reads it."""
    with Store.read(folder / "run") as store:
        return Summary.of(store)


def warnings_of(step):
    return [str(alarm) for alarm in step.alarms]


def rewards_of(batch):
    return [sorted(member.reward for member in group) for group in batch]
