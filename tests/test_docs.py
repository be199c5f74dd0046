"""The docs' samples are run, their configs and commands parsed, and their links followed.

A block that needs a service or a GPU goes under a line `<!-- not run: the reason -->`. Then only
its syntax and its imports from rftkit are checked.
"""

import ast
import inspect
import re
import shutil
import socket
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import tomllib
import typer
from typer.testing import CliRunner

import rftkit
from rftkit.cli.app import app
from rftkit.config.loading import load_config
from rftkit.training import run
from tests.support import shipping
from tests.support.documents import (
    PAGES,
    ROOT,
    SHELLS,
    anchors,
    blocks,
    code_spans,
    commands,
    config_keys,
    links,
    mentions,
)
from tests.support.sdk_fixtures import production, service, untrusting  # noqa: F401

COMMAND = typer.main.get_command(app)
# The changelog names flags and keys that are gone.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
REFERENCE = ROOT / "docs" / "config.md"
# These belong to pip, uv, vLLM, SkyPilot and the examples' scripts.
OTHER_PROGRAMS_FLAGS = {
    *("--extra-index-url", "--index-strategy", "--env", "--calculator"),
    *("--gpu-memory-utilization", "--reasoning-parser", "--enable-lora"),
    "--override-generation-config",
}
TASK = {"prompt": "Where is my parcel?", "team": "hello", "answer": "hello"}
# What a fragment leaves to its reader. A name is defined only for the samples that use it.
GIVEN = {
    "httpx": "import httpx",
    "litellm": "import litellm",
    "AsyncOpenAI": "from openai import AsyncOpenAI",
    "Agent": "from strands import Agent",
    "BedrockModel": "from strands.models import BedrockModel",
    "tool": "from strands import tool",
    "track": "import strands\n@strands.tool\ndef track() -> str:\n 'Tracks.'",
    "ChatOpenAI": "from langchain_openai import ChatOpenAI",
    "tools": "tools = []",
    "app": "import bedrock_agentcore\napp = bedrock_agentcore.BedrockAgentCoreApp()",
    "production_client": "import openai\nproduction_client = openai.AsyncOpenAI()",
    "ask": "ask = lambda text: [{'role': 'user', 'content': text}]",
    "team_of": "team_of = lambda reply: reply.choices[0].message.content",
    "run_agent": "run_agent = lambda task: 1.0",
    "triage": "from tests.support.shipping import agent as triage",
}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def offline(production, monkeypatch):  # noqa: F811
    """A sample's production model is a stand-in, and it cannot reach beyond loopback."""
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def local(host):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"A sample may not reach {host}."
        return host

    monkeypatch.setattr(socket, "getaddrinfo", lambda to, *a, **k: look_up(local(to), *a, **k))
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: local(to[0]) and connect(s, to))
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "RFT_SERVE_API_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{production.url}/v1")


def prepare_folder(sample, folder, tmp_path_factory, monkeypatch):
    """A trained project, with what the page's earlier commands export from it."""
    monkeypatch.chdir(folder)
    earlier = [b for b in blocks(*SHELLS, pages=[sample.page]) if b.line < sample.line]
    exports = [
        words
        for block in earlier
        for words in commands(block)
        if words[0] == "export" and words[-2:-1] == ["-o"] and f'"{words[-1]}"' in sample.text
    ]
    if exports or re.search(r"runs/|rft\.toml", sample.text):
        project = shipping.trained_project(tmp_path_factory)
        shutil.copytree(project, folder, symlinks=True, dirs_exist_ok=True)
        monkeypatch.setattr(run, "backend_for", shipping.in_this_process)
    for words in exports:
        CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.mark.parametrize("sample", blocks("python", "py"), ids=str)
@pytest.mark.usefixtures("offline")
async def test_python(sample, service, production, tmp_path, tmp_path_factory, monkeypatch):  # noqa: F811
    source = re.sub(r"http://(127\.0\.0\.1|localhost):\d+", production.url, sample.text)
    code = compile(source, str(sample), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    nodes = list(ast.walk(ast.parse(source)))
    if sample.excused:
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rftkit"):
                exec(ast.unparse(node), {})
        return
    prepare_folder(sample, tmp_path, tmp_path_factory, monkeypatch)
    names = {name: getattr(rftkit, name) for name in rftkit.__all__}
    names["request"] = rftkit.RolloutRequest(**service.payload("whole", instance=TASK))
    names["pytest_report"] = lambda path: SimpleNamespace(passed=True, text="")
    for name in {node.id for node in nodes if isinstance(node, ast.Name)} & set(GIVEN):
        exec(GIVEN[name], names)
    if "agents." in source:  # These settings are the whole process's.
        from agents.models import _openai_shared as shared

        for setting in ("_default_openai_client", "_use_responses_by_default"):
            monkeypatch.setattr(shared, setting, getattr(shared, setting))

    await finished(eval(code, names))

    for handler in filter(is_rewarding_handler, nodes):
        payload = service.payload(handler.name, prompt=TASK["prompt"], instance=TASK)
        await finished(names[handler.name](payload))
        assert handler.name in service.rewards
        assert not production.calls


def is_rewarding_handler(node):
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    return is_function and all(text in ast.unparse(node) for text in ("@rft_handler\n", "'reward'"))


async def finished(result):
    return await result if inspect.isawaitable(result) else result


@pytest.mark.parametrize("sample", blocks("toml"), ids=str)
def test_toml(sample):
    tables = tomllib.loads(sample.text)
    if not sample.excused:
        load_config({"model": "some/model", "tasks": {"train": "train.jsonl"}, **tables})


def command_named(words):
    command = COMMAND
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"There is no command {words[0]}."
        command, words = command.commands[words[0]], words[1:]
    return command, words


@pytest.mark.parametrize("sample", [b for b in blocks(*SHELLS) if commands(b)], ids=str)
def test_commands(sample):
    for words in commands(sample):
        command, arguments = command_named(words)
        if command is COMMAND:  # Its options act as soon as they are parsed.
            assert set(arguments) <= options_of(command)
            continue
        values = command.make_context("rftkit", arguments).params
        if overrides := values.get("overrides"):
            tasks = {"train": "train.jsonl", "validation": "validation.jsonl"}
            load_config({"model": "some/model", "tasks": tasks}, overrides)


def options_of(command):
    return {
        "--help",
        *(name for each in command.params for name in each.opts + each.secondary_opts),
    }


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_in_running_text(page):
    for text in mentions(page):
        command, _ = command_named(text.split()[1:])
        assert set(re.findall(r"(?<![\w-])--[a-z-]+", text)) <= options_of(command), text


def all_commands(command=COMMAND, name="rftkit"):
    yield name, command
    for word, each in getattr(command, "commands", {}).items():
        yield from all_commands(each, f"{name} {word}")


# The flags that stand alone on the performance page are the benchmarks' own.
@pytest.mark.parametrize(
    "page", [page for page in CURRENT_PAGES if page.name != "performance.md"], ids=name_of
)
def test_flags_in_running_text(page):
    known = {flag for _, command in all_commands() for flag in options_of(command)}
    shown = {re.split("[ =]", text)[0] for text in code_spans(page) if text.startswith("--")}
    assert shown <= known | OTHER_PROGRAMS_FLAGS


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=name_of)
def test_keys_in_running_text(page):
    keys = config_keys()
    tables = "|".join({key.partition(".")[0] for key in keys if "." in key})
    names = re.findall(rf"(?<![\w./-])(?:{tables})\.\w+", "\n".join(code_spans(page)))
    files = (".py", ".js", ".csv", ".json", ".jsonl")
    assert {name for name in names if not name.endswith(files)} <= set(keys)


def test_the_reference_lists_every_command():
    listed = mentions(REFERENCE)
    for name, command in all_commands():
        if not hasattr(command, "commands"):
            assert any(f"{text} ".startswith(f"{name} ") for text in listed), name


def test_the_variables_in_the_docs_are_those_that_the_code_reads():
    def found_in(paths, pattern=r"\bRFT_\w+"):
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("adapters/**/*.py")]
    assert found_in([REFERENCE]) == found_in(CURRENT_PAGES) == found_in(sources, r'"(RFT_\w+)"')


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    broken = []
    for link in links(page):
        path, _, anchor = unquote(link).partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_index_and_the_readme_list_every_page():
    index = ROOT / "docs" / "README.md"
    pages = {page for page in PAGES if index.parent in page.parents} - {index}
    assert ROOT / "docs" / "quickstart.md" in pages
    assert sorted(index.parent / link for link in links(index) if "#" not in link) == sorted(pages)
    assert pages <= {ROOT / link for link in links(ROOT / "README.md")}


@pytest.mark.parametrize("page", ["models.md", "deploying.md"])
def test_what_bedrock_cannot_import_is_said_where_a_model_is_chosen_and_deployed(page):
    text = " ".join((ROOT / "docs" / page).read_text().split())
    assert re.search(r"Bedrock.*tool calling only for gpt-oss.*Converse.*Qwen2\.5", text)
