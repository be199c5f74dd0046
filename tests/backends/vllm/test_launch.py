"""The server that the vllm backend starts: its command line, its failures and its end."""

import asyncio
import json
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings, create_backend, vllm
from rftkit.backends.embedded import loading
from rftkit.backends.embedded.model.devices import Device
from rftkit.backends.vllm import backend
from rftkit.backends.vllm.client import Client
from rftkit.errors import RunError, UsageError
from tests.backends.contract import RATE, a_batch, same_weights, started, weights_of
from tests.support import ROOT
from tests.support.backends import save_adapter, served
from tests.support.dispatch import is_gone
from tests.support.fake_lora_vllm import LoraVllm
from tests.support.real_templates import source_of
from tests.support.runtime import until


@pytest.fixture
def program(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    with LoraVllm(llama, max_rank=64) as service:
        monkeypatch.setenv("STAND_IN", service.origin)
        yield [sys.executable, "-m", "tests.support.vllm_program", str(tmp_path / "started.json")]


@pytest.fixture
def create(llama, program, tmp_path):
    def create(*flags, create=vllm.create, **settings):
        command = [*program, *flags, "--polite"]
        settings = BackendSettings(kind="vllm", command=command, device="cpu", **settings)
        return create(llama, settings, LearnerSettings(lora_rank=20), tmp_path)

    return create


async def record_of(program):
    while not (Path(program[-1]).exists() and (text := Path(program[-1]).read_text())):
        await asyncio.sleep(0.05)
    return json.loads(text)


async def until_gone(pids):
    await until(lambda: all(map(is_gone, pids)))


async def test_it_is_started_for_the_run_and_stopped_with_it(create, program, llama):
    async with started(create("serve", "--max_loras=3", max_context=99)) as server:
        record = await record_of(program)
    line = " ".join(record["words"])
    for words in (
        f"serve {llama} ",
        "--max-lora-rank 32",
        "--max-model-len 99",
        "--host 127.0.0.1",
        "--logprobs-mode processed_logprobs",
        # Without these, vLLM cannot start a model that also has files in Mistral's own format.
        "--config-format hf",
        "--load-format hf",
        "--tokenizer-mode hf",
    ):
        assert words in line
    assert "parser" not in line and "--max-loras" not in line
    assert record["variables"]["VLLM_API_KEY"] not in (*record["words"], server.serving.api_key)
    assert record["variables"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    await until_gone(record["pids"])


@pytest.mark.parametrize(
    ("flag", "timeout", "message"),
    [("--crash", 200, "(?s)status 1.*infer device type"), ("--hang", 1, r"raise backend\.timeout")],
)
async def test_one_that_does_not_come_up_is_explained(create, program, flag, timeout, message):
    with pytest.raises(UsageError, match=message):
        async with started(create(flag, timeout=timeout)):
            pass
    if flag == "--crash":
        await until_gone((await record_of(program))["pids"])


@pytest.mark.parametrize("maker", [vllm.create, create_backend], ids=["here", "in a child"])
async def test_its_death_is_reported(create, program, maker):
    async with started(create(create=maker)) as server:
        pids = (await record_of(program))["pids"]
        psutil.Process(pids[0]).kill()
        with pytest.raises(RunError, match=r"(?s)status 137.*vllm\.log"):
            await asyncio.wait_for(server.driver.watch(), 20)
    await until_gone(pids)


@pytest.mark.full
async def test_one_that_ignores_sigterm_ends_when_its_starter_is_killed(program, tmp_path):
    starter = """
import asyncio, pathlib, sys, types
from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.backends.starting_point import StartingPoint
from rftkit.backends.vllm.launch import ManagedServer
settings = BackendSettings(kind="vllm", command=sys.argv[1:])
server = ManagedServer(settings, pathlib.Path())
plan = types.SimpleNamespace(window=99)
split = types.SimpleNamespace(learner=plan, share=None, sleep_mode=False)
asyncio.run(server.start(split, StartingPoint("model", LearnerSettings())))
"""
    command = [sys.executable, "-c", starter, *program, "--hang"]
    with psutil.Popen(command, cwd=tmp_path) as process:
        pids = (await record_of(program))["pids"]
        process.kill()
    await until_gone(pids)


async def test_a_program_that_cannot_be_run_is_named(llama, tmp_path):
    (script := tmp_path / "vllm").write_text("#!/a/python/that/was/moved\n")
    script.chmod(0o755)
    settings = BackendSettings(kind="vllm", command=[str(script)], device="cpu")
    with pytest.raises(UsageError, match=r"Cannot start .*/vllm.*Check backend\.command"):
        async with started(vllm.create(llama, settings, LearnerSettings(), tmp_path)):
            pass


@pytest.mark.full
async def test_it_ends_when_the_backends_process_is_killed(create, program):
    child = create(create=create_backend)
    async with started(child):
        child._process.stop()
        await until_gone((await record_of(program))["pids"])


def a_card(monkeypatch, gibibytes):
    size = gibibytes * 2**30
    card = Device(torch.device("cpu"), torch.float32, size, size, "Test")
    monkeypatch.setattr(backend, "find_device", lambda settings: card)


@pytest.mark.parametrize(("given", "share"), [([], "0.9"), (["--gpu_memory_utilization=.5"], ".5")])
async def test_on_a_roomy_card_it_gets_a_share_and_never_sleeps(
    create, program, monkeypatch, given, share
):
    a_card(monkeypatch, 80)
    async with started(create(*given)):
        record = await record_of(program)
    line = " ".join(record["words"]).replace("_", "-").replace("=", " ")
    assert line.count("--gpu-memory-utilization") == line.count(f"utilization {share}") == 1
    assert "sleep" not in line and "VLLM_SERVER_DEV_MODE" not in record["variables"]


async def test_on_a_small_card_they_take_turns_and_learn_the_same(
    create, program, llama, tmp_path, monkeypatch
):
    async with served(llama, tmp_path / "embedded", LearnerSettings(lora_rank=20)) as server:
        for groups in (batches := [await a_batch(server), await a_batch(server)]):
            await server.train(groups, RATE)

    a_card(monkeypatch, 2)
    weights, seen, load, request = [], [], loading._load_weights, Client._request

    def noted_load(*arguments):
        model, lora = load(*arguments)
        weights.append(weakref.ref(lora.layers[0].weight.untyped_storage()))
        seen.append("learner")
        return model, lora

    async def noted_request(client, route, body=None):
        assert not any(each() for each in weights), "the learner holds the card"
        seen.extend([route.split("?")[0].removeprefix("../")] * ("../" in route))
        return await request(client, route, body)

    monkeypatch.setattr(loading, "_load_weights", noted_load)
    monkeypatch.setattr(Client, "_request", noted_request)
    async with started(create()) as server:
        for groups in batches:
            await server.train(groups, RATE)
            await server.driver.prune({0})

    assert seen == ["learner", "sleep", "wake_up", *["sleep", "learner", "wake_up"] * 2]
    assert "--enable-sleep-mode" in (await record_of(program))["words"]
    calls = Path(program[-1]).with_suffix(".calls").read_text().split()
    assert calls[:2] == ["/sleep?level=1&mode=keep", "/wake_up"]
    assert Checkpoints(tmp_path).steps() == [0, 2]
    assert same_weights(weights_of(tmp_path, 2), weights_of(tmp_path / "embedded", 2), 2e-4)


async def test_one_that_cannot_sleep_is_refused_before_any_rollout(create, monkeypatch):
    a_card(monkeypatch, 2)
    with pytest.raises(UsageError, match=r"404 to /sleep.*does not fit beside the learner"):
        async with started(create("--sleepless")):
            pass


async def test_it_gets_the_base_and_rank_of_what_the_run_starts_from_and_we_its_template(
    program, llama, tmp_path
):
    folder = save_adapter(llama, tmp_path / "adapter", r=40)
    Path(folder, "chat_template.jinja").write_text(source_of("qwen3_5_think"))
    settings = BackendSettings(kind="vllm", command=[*program, "--polite"], device="cpu")
    async with started(vllm.create(folder, settings, LearnerSettings(), tmp_path)) as server:
        words = (await record_of(program))["words"]
    assert [words[words.index(flag) + 1] for flag in ("--model", "--max-lora-rank")] == [
        llama,
        "64",
    ]
    assert server.serving.chat_format.name == "qwen-xml"


def test_float32_is_refused_by_name_on_a_gpu(create, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for flags, settings in (((), {"dtype": "float32"}), (("--dtype", "float32"), {})):
        with pytest.raises(UsageError, match=r"only in 16 bits.*backend\.dtype"):
            create(*flags, **settings)
    create("--dtype=bfloat16", dtype="float32")
