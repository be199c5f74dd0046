"""The demo's merged export in other projects' real programs, against `rftkit serve`."""

import json
import runpy
import subprocess
import sys

import openai
import pytest
import torch
import urllib3
from transformers import AutoTokenizer

from rftkit.chat.formats import calls_in_text
from tests.export.test_ship import rftkit, serving
from tests.support import ROOT
from tests.support.llama_cpp import ONE_THREAD, gguf_of, llama_cpp_with, ollama_with
from tests.support.peers import python_with

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

EXAMPLE = ROOT / "examples" / "calculator"
AGENT = runpy.run_path(str(EXAMPLE / "agent.py"))
TOOLS = [AGENT["TOOL"]]
GENERATE = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
words = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
chats, tools = json.load(sys.stdin)
for start in range(0, len(chats), 20):
    options = {"add_generation_prompt": True, "padding": True, "return_dict": True}
    prompts = words.apply_chat_template(
        chats[start : start + 20], tools=tools, return_tensors="pt", **options
    )
    ids = model.generate(**prompts, do_sample=False, max_new_tokens=48)
    for text in words.batch_decode(ids[:, prompts["input_ids"].shape[1] :], True):
        print(json.dumps(text))
"""


@pytest.fixture(scope="module", autouse=True)
def all_cores():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")
        yield


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "rftkit", "train", EXAMPLE, "--run-dir", run_dir]
    subprocess.run(command, check=True)
    return run_dir


@pytest.fixture(scope="module")
def export(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    rftkit("export", demo, "--format", "merged", "-o", folder)
    return folder


@pytest.fixture(scope="module")
def served(demo):
    """For each validation task, the conversations that the agent sent, with their replies."""
    tasks = []
    with serving(demo) as client:
        for line in (EXAMPLE / "validation.jsonl").read_text().splitlines():
            chat = [*AGENT["PREAMBLE"], {"role": "user", "content": json.loads(line)["prompt"]}]
            reply = ask(client, chat)
            tasks.append([(chat, said(reply))])
            if reply.tool_calls and (result := AGENT["calculate"](call := reply.tool_calls[0])):
                called = {"role": "assistant", "content": "", "tool_calls": [call.model_dump()]}
                chat = [*chat, called, {"role": "tool", "tool_call_id": call.id, "content": result}]
                tasks[-1].append((chat, said(ask(client, chat))))
    assert sum(len(turns) == 2 for turns in tasks) > 90
    return tasks


def ask(client, chat):
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": 48}
    return client.chat.completions.create(model="demo", messages=chat, **options).choices[0].message


def said(message):
    message = message if isinstance(message, dict) else message.model_dump()
    functions = (call["function"] for call in message["tool_calls"] or ())
    return message["content"] or "", [(f["name"], json.loads(f["arguments"])) for f in functions]


def agreement(served, answer, name):
    same = sum(all(answer(chat) == reply for chat, reply in turns) for turns in served)
    print(f"{name}: {same} of {len(served)} tasks have the same replies")
    return same / len(served)


@pytest.fixture(scope="module")
def ollama(export, tmp_path_factory):
    with ollama_with(export, tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.fixture(scope="module")
def gguf(ollama, tmp_path_factory):
    return gguf_of(ollama[1], tmp_path_factory.mktemp("gguf"))


def test_transformers_of_bedrocks_import(export, served):
    python = python_with(
        "bedrock", "transformers==4.51.3", f"torch=={torch.__version__.split('+')[0]}"
    )
    chats = [chat for turns in served for chat, _ in turns]
    given = json.dumps([chats, TOOLS]).encode()
    lines = subprocess.check_output([python, "-c", GENERATE, export], input=given).splitlines()
    texts = dict(zip(map(id, chats), map(json.loads, lines), strict=True))

    def answer(chat):
        content, calls = calls_in_text(texts[id(chat)])
        return said({"content": content, "tool_calls": calls})

    assert agreement(served, answer, "transformers 4.51.3") >= 0.95


def test_llama_cpp(export, served, gguf):
    with llama_cpp_with(export, gguf) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        chat = served[0][-1][0]
        shown = urllib3.request(
            "POST", f"{url}/apply-template", json={"messages": chat, "tools": TOOLS}
        )
        assert shown.json()["prompt"] == prompt_of(export, chat)
        assert agreement(served, lambda chat: said(ask(client, chat)), "llama.cpp") >= 0.95


def test_ollama(demo, export, served, ollama, gguf, monkeypatch):
    modelfile = (export / "Modelfile").read_text()
    assert modelfile.startswith("# Ollama's own converter")
    gguf.with_name("Modelfile").write_text(modelfile + ONE_THREAD)
    ollama[1]("create", "demo", "--file", gguf.with_name("Modelfile"))
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    url, chat = ollama[0], served[0][-1][0]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    asked = {"model": "demo", "messages": chat, "tools": TOOLS}
    shown = client.chat.completions.create(**asked, extra_body={"_debug_render_only": True})
    assert shown._debug_info["rendered_template"] == prompt_of(export, chat)
    assert agreement(served, lambda chat: said(ask(client, chat)), "Ollama") >= 0.95

    question = [{"role": "user", "content": "What is the capital of France?"}]
    plain = client.chat.completions.create(
        model="direct", messages=question, temperature=0, max_tokens=24
    )
    assert "Paris" in plain.choices[0].message.content

    def rewards(*flags):
        done = rftkit("eval", EXAMPLE, "--run-dir", demo, "--limit", "20", "--json", *flags)
        print(means := [each["reward"]["mean"] for each in json.loads(done.stdout)["models"]])
        return means

    # A named model gets the agent's own settings, and this agent sets no temperature.
    base, tuned, named = rewards("--model", "openai/demo", "--api-base", f"{url}/v1")
    assert named > base + 0.5 and named == pytest.approx(tuned, abs=0.05)
    monkeypatch.setenv("RFT_ROUTE_MODEL", "demo")
    _, deployed = rewards("--endpoint", f"{url}/v1")
    assert deployed > base + 0.5 and deployed == pytest.approx(tuned, abs=0.05)


def prompt_of(export, chat):
    words = AutoTokenizer.from_pretrained(export)
    return words.apply_chat_template(chat, tools=TOOLS, tokenize=False, add_generation_prompt=True)
