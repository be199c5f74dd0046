"""Runs and captured calls that every release can write. `write.py` runs it under an old one."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import chdir
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer
from openai import OpenAI

import rftkit
from rftkit.store import Store
from rftkit.training import Summary
from rftkit.ui.groups import step_page
from rftkit.ui.runs import Run
from rftkit.ui.validation import validation_page
from rftkit_adapters.openai import wrap_client

try:
    from tests.support import fake_vllm, training
except ImportError:  # where 0.1.0 had them
    from tests import fake_vllm
    from tests.training import support as training

BUCKET = "runs"
TABLES = {
    "plain": {"agent": {}, "train": {}},
    "penalised": {"agent": {"error_reward": -1}, "train": {"advantage": "per_turn"}},
}
# What the attempts at each task come to, in turn.
_ENDINGS = {
    "mixed": [[3, 1], [0, 5], "cut off", "crash", [2, 2]],
    "away": ["outage", [1, 0], [0, 0.5]],
    "flat": [[1, 0]],
    "v": [[0, 0.5], [0, 1]],
    "w": ["crash", [1, 0], "cut off"],
    "x": ["cut off", [0, 0], "crash"],
}


def respond(request):
    is_cut_off = request["messages"][0]["content"] == "cut off"
    return fake_vllm.Reply("Hello.", finish_reason="length" if is_cut_off else None)


def new_agent():
    attempts = Counter()

    @rftkit.rft_handler
    async def agent(payload):
        endings = _ENDINGS[payload["prompt"]]
        ending = endings[attempts[payload["prompt"]] % len(endings)]
        attempts[payload["prompt"]] += 1
        await training.ask(payload["prompt"])
        await training.ask("cut off" if ending == "cut off" else "go on")
        if ending == "crash":
            raise KeyError("team")
        if ending == "outage":
            raise ConnectionError("the database is away")
        return {} if ending == "cut off" else {"reward": ending}

    return agent


async def train(folder, name, vllm, steps, mirrored):
    """Runs, or goes on with, the project of this `name` in `folder`. Returns its summary."""
    return await training.run_with(
        folder,
        training.CheckpointingBackend(vllm, folder.absolute() / "run"),
        new_agent(),
        *("mixed", "away", "flat"),
        validation="vwx",
        agent={"concurrency": 1, **TABLES[name]["agent"]},
        train={"steps": steps, **TABLES[name]["train"]},
        run={"mirror": f"s3://{BUCKET}/{name}"} if mirrored else {},
        eval={"every": 1, "success_threshold": 1},
    )


def figures(run_dir, steps=2):
    """What `show` and the dashboard say of a run's first steps and their validations."""
    with Store.read(run_dir) as store:
        run, summary = Run("run", store), Summary.of(store)
        groups = [group for step in range(steps) for group in step_page(run, step + 1)["groups"]]
        validations = [validation_page(run, 0, step + 1)["tasks"] for step in range(steps)]
    return {
        "steps": [[s.reward_mean, s.trained_tokens, s.failures] for s in summary.steps[:steps]],
        "evals": [[e.reward_mean, e.pass_at_1, e.failures] for e in summary.evals[: steps + 1]],
        "groups": [[group["outcome"], group["mean"], group["deviation"]] for group in groups],
        "rollouts": {
            each["id"]: [each.get("reward"), each.get("advantage"), each.get("advantages")]
            for group in groups
            for each in group["rollouts"]
        },
        "validations": [[task["rewards"] for task in tasks] for tasks in validations],
    }


def printed(*words):
    return subprocess.check_output([sys.executable, "-m", "rftkit", *words], text=True)


def _write_runs(vllm):
    s3 = boto3.client("s3", region_name="us-east-1")
    s3.create_bucket(Bucket=BUCKET)
    for name in TABLES:
        Path(name).mkdir()
        with chdir(name):
            asyncio.run(train(Path.cwd(), name, vllm, steps=2, mirrored=True))
            Path("figures.json").write_text(json.dumps(figures("run")))
            printed("export", "run", "-o", "rollouts.jsonl")
    for entry in s3.list_objects_v2(Bucket=BUCKET)["Contents"]:
        path = Path("bucket", entry["Key"])
        path.parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(BUCKET, entry["Key"], str(path))


def _write_captures(vllm):
    from tests.support.capturing import flush

    os.environ["RFT_CAPTURE"] = str(Path("captured").absolute())
    client = wrap_client(OpenAI(api_key="unused", base_url=vllm.url))
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

    @rftkit.rft_handler
    def answer(payload):
        messages = [{"role": "user", "content": payload["prompt"]}]
        vllm.script(fake_vllm.Reply(tool_calls=[fake_vllm.call("add", a=1)]), "The sum is 1.")
        reply = client.chat.completions.create(model="prod", messages=messages, tools=tools)
        message = reply.choices[0].message
        messages.append({"content": "", **message.model_dump(exclude_none=True)})
        messages.append({"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"})
        client.chat.completions.create(model="prod", messages=messages, tools=tools)
        return rftkit.capture_id()

    for number, reward in enumerate([1, 0, 1, None]):
        id_ = answer({"prompt": f"Add {number}."})
        if reward is not None:
            rftkit.record_feedback(id_, reward)
    flush()
    Path("transcripts.jsonl").write_text(printed("transcripts", "show", "captured"))
    Path("summary.json").write_text(printed("transcripts", "summary", "captured", "--json"))


def _main():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()),
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_EC2_METADATA_DISABLED="true",
    )
    with fake_vllm.FakeVllm(respond) as vllm:
        _write_runs(vllm)
        if hasattr(rftkit, "capture_id"):
            _write_captures(vllm)
    server.stop()


if __name__ == "__main__":
    _main()
