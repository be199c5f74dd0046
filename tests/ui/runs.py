"""Runs for the dashboard's tests, each made by the real loop."""

import itertools
import json

from openai import AsyncOpenAI

from rftkit import current_rollout, rft_handler
from rftkit.evaluation.cost import Price, Prices
from rftkit.evaluation.gate.run import gate
from rftkit.rollouts.outside import outside_model
from rftkit.training.run import run
from rftkit_adapters.openai import wrap_client
from tests.support.agents import TOOLS, in_this_process
from tests.support.fake_llm import FakeLLM, scores_json, shown_trajectories
from tests.support.fake_vllm import FakeVllm, Reply, call
from tests.support.training import ScriptedBackend, client, config_for, in_folder

MARKUP = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1">'


async def say(*messages, **options):
    reply = await client.chat.completions.create(model="prod", messages=messages, **options)
    return reply.choices[0].message.model_dump(exclude_none=True)


def user(text):
    return {"role": "user", "content": text}


@rft_handler
async def writer(payload):
    first = await say(user(payload["prompt"]))
    second = await say(user(payload["prompt"]), first, user("Go on."))
    return {"reward": sum(letter.isascii() for letter in first["content"] + second["content"]) / 12}


async def tiny(folder, model):
    """Real weights, so it has a loss, an entropy and a tokenizer."""
    config = config_for(
        folder.parent,
        ("one", "two"),
        ("three", "four"),
        model=model,
        train={"steps": 3, "learning_rate": 0.02},
        sampling={"max_tokens": 6},
        backend={"device": "cpu", "threads": 1},
    )
    await run(config, folder, in_this_process(config, folder), writer)


def _write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _fruit(numbers):
    """Tasks whose answer is their first letter. The last kind is never taught rightly."""
    kinds = ("apple", "berry", "cherry", "date")
    return [{"prompt": f"{kinds[n % 4]} {n}", "kind": kinds[n % 4]} for n in numbers]


async def taught(folder, model):
    """Real weights, with a teacher, adaptive groups, two gates and then a cascade's."""

    def production(body):
        prompt = body["messages"][0]["content"]
        is_lazy = prompt.startswith("date") and int(prompt.split()[1]) < 24
        return "a" if is_lazy else prompt[0]

    with FakeLLM() as llm:
        llm.always = production
        deployed = wrap_client(AsyncOpenAI(base_url=llm.url, api_key="its own", max_retries=0))

        @rft_handler
        async def initial(payload):
            asked = [user(payload["prompt"])]
            done = await deployed.chat.completions.create(model="big", messages=asked)
            reply = done.choices[0].message.content or ""
            return {
                "reward": float(reply == payload["prompt"][0]),
                "metrics": {"length": len(reply)},
            }

        splits = {"train": range(32), "validation": range(32, 44), "test": range(44, 68)}
        tables = {
            "model": model,
            "tasks": {
                name: _write_rows(folder.with_name(f"{name}.jsonl"), _fruit(numbers))
                for name, numbers in splits.items()
            },
            "warm_start": {"model": "production", "max_tasks": 30, "learning_rate": 0.01},
            "train": {"steps": 3, "groups_per_step": 4, "group_size": 4},
            "sampling": {"max_tokens": 3},
            "backend": {"device": "cpu", "threads": 1},
        }
        config = in_folder(folder.parent, tables)
        await run(config, folder, in_this_process(config, folder), initial)
        options = {"agent": initial, "backends": in_this_process, "prices": Prices(Price(2, 10, 2))}
        for margin, more in ((0.01, {}), (0.3, {"by": ["kind"]}), (0.3, {"cascade": True})):
            await gate(
                config, folder, "best", outside_model("production"), margin, **options, **more
            )


async def replayed(folder, model):
    """Real weights, on the turns of recorded conversations, of which a judge scores the prose."""

    def conversation(number):
        said = ["Hello, how may I help you today?", "yes"]
        first, second = ({"role": "assistant", "content": each} for each in said)
        return {
            "id": f"chat-{number}",
            "messages": [user(f"Hi {number}"), first, user("Ok?"), second],
        }

    source = _write_rows(folder.with_name("chats.jsonl"), map(conversation, range(4)))
    with FakeLLM() as llm:
        tables = {
            "model": model,
            "tasks": {"transcripts": source, "validation_fraction": 0.25},
            "judge": {"model": llm.model, "api_base": llm.url},
            "train": {"steps": 2, "groups_per_step": 3, "group_size": 3},
            "sampling": {"max_tokens": 6},
            "backend": {"device": "cpu", "threads": 1},
        }
        config = in_folder(folder.parent, tables)
        await run(config, folder, in_this_process(config, folder), None)


def _answers():
    numbers = itertools.count()

    def respond(request):
        last = request["messages"][-1]
        if last["role"] == "tool":
            return f"It is {next(numbers) % 7}, naïvely. {MARKUP}"
        if last["content"] == "Sum up.":
            return "Done."
        return Reply("Let me add.", [call("add", a=2, b=MARKUP)], reasoning="Two numbers.")

    return respond


def _adder():
    numbers = itertools.count()

    @rft_handler
    async def adder(payload):
        number, asked = next(numbers), user(payload["prompt"])
        first = await say(asked, tools=TOOLS)
        if number == 5:
            raise ConnectionError(f"The tool broke: {MARKUP}")
        result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": MARKUP}
        await say(asked, first, result, tools=TOOLS)
        await say(asked, user("Sum up."))
        policy = int(current_rollout().task["prompt"] == "held out") and number > 1
        return {"reward": [float(number % 2 and "held" not in asked["content"]), 0, float(policy)]}

    return adder


def _verdicts(body):
    scores = json.loads(scores_json((name, int(name) / 10) for name in shown_trajectories(body)))
    for each in scores["scores"]:
        each["explanation"] = f"A fair attempt. {MARKUP}"
    return json.dumps(scores)


async def scripted(folder):
    """Tool calls, a failure, a judge and per-turn advantages, with markup in every text.

    Returns the batches that the backend was given.
    """
    with FakeVllm(_answers()) as vllm, FakeLLM() as llm:
        llm.always, backend = _verdicts, ScriptedBackend(vllm)
        config = config_for(
            folder.parent,
            (f"Add these. {MARKUP}", "Add those."),
            ("held out", f"held back {MARKUP}"),
            train={"steps": 2, "advantage": "per_turn"},
            agent={"concurrency": 1},
            judge={"model": llm.model, "api_base": llm.url, "weight": 0.25},
        )
        await run(config, folder, backend, _adder())
    return backend.batches
