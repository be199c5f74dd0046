"""ART's real Tinker backend and the real SDK, against `FakeTinker`. `test_backend.py` runs it."""

import json
import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rftkit import rft_handler
from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings, create_backend
from rftkit.backends import tinker as kind
from rftkit.chat.formats import FIRST_RELEASE, SECOND_RELEASE
from rftkit.errors import RunError, UsageError
from rftkit.records import Member
from rftkit.store import Store
from rftkit.training.run import run
from tests.backends.contract import HELLO, RATE, Contract, a_batch, fingerprint, started
from tests.support.backends import reply_of
from tests.support.fake_tinker import KEY, FakeTinker, read_datum
from tests.support.real_templates import real_model
from tests.support.tiny_models import save_model
from tests.support.training import client, config_for

# ART chooses a chat format by the name, and finds the tokenizer in a folder of that name.
QWEN, LLAMA = "Qwen/Qwen3-Tiny-Instruct", "meta-llama/Tiny"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|eot_id|>"]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
# The start and the end of what 0.2.0 itself wrote. The model's template would write neither.
OLD_START = "<|im_start|>system\n# Tools\n\nYou may call one or more functions"
OLD_END = (
    f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{CALL}<|im_end|>\n<|im_start|>user\n"
    "<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    folder = save_model(home / QWEN)
    words, model = (kind.from_pretrained(folder) for kind in (AutoTokenizer, AutoModelForCausalLM))
    words.add_special_tokens({"additional_special_tokens": SPECIAL})
    model.resize_token_embeddings(len(words), mean_resizing=False)
    words.save_pretrained(folder)
    model.save_pretrained(folder)
    shutil.copytree(folder, home / LLAMA)
    return home


@pytest.fixture
def llama(home, monkeypatch):
    monkeypatch.chdir(home)
    return QWEN


@pytest.fixture
def service(llama, monkeypatch):
    with FakeTinker(llama) as service:
        monkeypatch.setenv("TINKER_API_KEY", KEY)
        monkeypatch.setenv("TINKER_TELEMETRY", "0")
        monkeypatch.setenv("TINKER_BASE_URL", service.origin)
        yield service


@pytest.fixture
def create(service):
    def create(run_dir, learner, **settings):
        settings = BackendSettings(kind="tinker", url=service.origin, **{"timeout": 60, **settings})
        return kind.create(service.model, settings, learner, run_dir)

    return create


@pytest.fixture
def start(create, tmp_path):
    return lambda run="run", **learner: started(create(tmp_path / run, LearnerSettings(**learner)))


@pytest.fixture
def words(llama):
    return AutoTokenizer.from_pretrained(llama)


class TestTinker(Contract):
    kind = "tinker"

    @pytest.fixture
    def model_of_the_family(self, family, tmp_path, monkeypatch):
        name = f"{QWEN}-{family}"  # The cookbook keeps a tokenizer by its name.
        monkeypatch.chdir(tmp_path)
        (tmp_path / "Qwen").mkdir()
        shutil.move(real_model(family, tmp_path, SPECIAL), name)
        return name

    @pytest.fixture
    def say(self, service):
        service.window = 16384
        return service.script.append


@rft_handler
async def adder(payload):
    messages = [{"role": "user", "content": payload["prompt"]}]
    first = await client.chat.completions.create(model="m", messages=messages, tools=[ADD])
    [call] = first.choices[0].message.tool_calls
    total = json.loads(call.function.arguments)["a"] + 41
    messages += [
        first.choices[0].message.model_dump(exclude_none=True),
        {"role": "tool", "tool_call_id": call.id, "content": f"sum {total}"},
    ]
    last = await client.chat.completions.create(model="m", messages=messages, tools=[ADD])
    return {"reward": float(last.choices[0].message.content == "ab")}


@pytest.mark.parametrize(("model", "end"), [(QWEN, "<|im_end|>"), (LLAMA, "<|eot_id|>")])
async def test_a_tool_call_goes_round_and_the_sampled_ids_are_trained(
    service, words, tmp_path, model, end, capfd
):
    service.model = model
    # "ab" spelled as the tokenizer never would.
    unusual = words.convert_tokens_to_ids(["a", "b", end])
    service.script += [words.encode(CALL + end), unusual]
    service.script += [words.encode(CALL + end), words.encode("no" + end)]
    train = {"steps": 1, "group_size": 2, "groups_per_step": 1}
    config = config_for(tmp_path, "a", model=model, train=train, agent={"concurrency": 1})
    settings = BackendSettings(kind="tinker", url=service.origin, timeout=120)
    backend = create_backend(model, settings, config.train, tmp_path / "run")

    [step] = (await run(config, tmp_path / "run", backend, adder)).steps

    assert (step.policy_step, step.reward_mean, len(service.steps)) == (1, 0.5, 1)
    assert step.metrics["importance_ratio"] == pytest.approx(1, abs=1e-3)
    assert '"name":"add"' in words.decode(service.samples[0][0]).replace(" ", "")
    assert "sum 42" in words.decode(service.samples[1][0])
    with Store.read(tmp_path / "run") as store:
        turns = [t for r in store.rollouts() for t in store.trajectory(r.id).turns]
    stored = [(list(turn.prompt_token_ids), turn.token_ids) for turn in turns]
    assert sorted(stored) == sorted(service.samples)
    trained = [
        (tokens[: at + 1], target)
        for tokens, given in map(read_datum, service.passes[0].data)
        for at, target in enumerate(given["target_tokens"])
        if given["advantages"][at]
    ]
    sampled = [(p + ids[:at], token) for p, ids in service.samples for at, token in enumerate(ids)]
    assert sorted(trained) == sorted(sampled)
    stored = b"".join(p.read_bytes() for p in (tmp_path / "run").rglob("*") if p.is_file())
    assert KEY.encode() not in stored and KEY not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("learner", "clip"),
    [
        ({}, (0, 5)),
        ({"loss": "ppo"}, (0.8, 1.2)),
        ({"loss": "ppo", "clip_low": 0.1, "clip_high": 0.3}, (0.9, 1.3)),
    ],
)
async def test_the_settings_reach_the_wire(service, start, learner, clip):
    async with start(lora_rank=4, seed=7, **learner) as server:
        update = await server.train(await a_batch(server), RATE)
    [created], [request], [adam] = service.created, service.passes, service.steps
    assert (created.lora_config.rank, created.lora_config.seed) == (4, 7)
    assert request.loss_fn == learner.get("loss", "cispo")
    sent = [request.loss_fn_config[f"clip_{end}_threshold"] for end in ("low", "high")]
    assert sent == pytest.approx(clip)
    assert (adam.learning_rate, adam.beta2, adam.grad_clip_norm) == (RATE, 0.99, 0.1)
    assert {"loss", "importance_ratio", "logprob_gap_max"} <= set(update.metrics)
    assert not service.sessions


async def test_a_flat_batch_counts_no_update(service, start):
    async with start() as server:
        update = await server.train([[Member([await server.turn(HELLO)], 1) for _ in range(2)]])
    assert (update.policy.step, update.trained_tokens, service.steps) == (0, 0, [])


async def test_pruned_checkpoints_last_long_enough_for_a_mirror_that_is_behind(
    service, start, tmp_path
):
    async with start() as server:
        await server.train(await a_batch(server), RATE)
        first = await fingerprint(server, 1)
        shutil.copytree(Checkpoints(tmp_path / "run").path(1), Checkpoints(tmp_path / "b").path(1))
        await server.train(await a_batch(server), RATE)
        del service.saved[next(iter(service.saved))]  # step 0, which its owner has deleted
        await server.driver.prune({2})
    assert Checkpoints(tmp_path / "run").steps() == [2]
    assert {path[-1] for path, saved in service.saved.items() if saved.ttl} == {"1"}

    async with start("b") as server:
        assert await fingerprint(server, 1) == pytest.approx(first, abs=1e-4)
        await server.train(await a_batch(server), RATE)
    assert not any(saved.ttl for saved in service.saved.values())
    *_, newest = (saved for saved in service.saved.values() if saved.optimizer)
    assert newest.optimizer["state"][0]["step"] == torch.tensor(2.0)


@pytest.mark.parametrize("learner", [{"ratio": "sequence"}, {"lora_alpha": 4}])
def test_what_tinker_cannot_honour_is_refused(create, tmp_path, learner):
    with pytest.raises(UsageError, match=f"cannot honour train.{next(iter(learner))}"):
        create(tmp_path, LearnerSettings(**learner))


async def test_a_missing_or_wrong_key_is_named_and_not_shown(service, start, tmp_path):
    os.environ["TINKER_API_KEY"] = "tml-wrong-secret"
    with pytest.raises(UsageError, match="refused the key in TINKER_API_KEY") as caught:
        async with start():
            pass
    assert "wrong-secret" not in str(caught.value)
    del os.environ["TINKER_API_KEY"]
    with pytest.raises(UsageError, match="Set TINKER_API_KEY"):
        create_backend(QWEN, BackendSettings(kind="tinker"), LearnerSettings(), tmp_path)


async def test_a_key_may_end_in_a_newline(service, start):
    os.environ["TINKER_API_KEY"] = f"{KEY}\n"
    async with start():
        pass


async def test_a_service_that_is_down_is_given_up_on(service, tmp_path):
    service.__exit__()
    settings = BackendSettings(kind="tinker", url=service.origin, timeout=2)
    with pytest.raises(UsageError, match=r"did not start within 2 s|could not start"):
        async with started(create_backend(QWEN, settings, LearnerSettings(), tmp_path)):
            pass


async def test_a_model_that_tinker_or_art_lacks_is_refused(service, create, tmp_path):
    backend = create(tmp_path, LearnerSettings())
    service.model = "Other/Model"
    with pytest.raises(UsageError, match=f"does not train {QWEN}.*Other/Model"):
        await backend.start()
    with pytest.raises(UsageError, match="no chat format"):
        create(tmp_path, LearnerSettings())


@pytest.mark.parametrize(
    ("trouble", "message"), [("stalled", r"backend\.timeout"), ("failing", "worker was lost")]
)
async def test_an_update_that_does_not_end_well_leaves_no_checkpoint(
    service, create, tmp_path, trouble, message
):
    async with started(create(tmp_path, LearnerSettings())) as server:
        batch = await a_batch(server)
        getattr(service, trouble).add("forward_backward")
        server.driver._timeout = 0.5 if trouble == "stalled" else 60
        with pytest.raises(RunError, match=message):
            await server.train(batch)
    assert Checkpoints(tmp_path).steps() == [0]


async def test_the_chat_route_refuses_what_it_would_ignore(service, start, words):
    async with start() as server:
        request = {"model": server.policy.model, "messages": HELLO, "max_tokens": 99}
        assert server.serving.base_url.startswith("http://127.0.0.1:")
        assert (await server.post(request, {"Authorization": "Bearer other"}))[0] == 401
        for field, value in {
            "top_logprobs": 2,
            "tool_choice": "required",
            "response_format": {"type": "json_object"},
        }.items():
            status, reply = await server.post({**request, "tools": [ADD], field: value})
            assert status == 400 and f"`{field}`" in reply["error"]["message"]
        assert not service.samples

        service.script.append(words.encode('<tool_call>\n{"name": \n</tool_call><|im_end|>'))
        broken = await server.turn(HELLO, tools=[ADD], max_tokens=99)
        assert "<tool_call>" in broken.response["choices"][0]["message"]["content"]

        service.script.append(words.encode("one; two<|im_end|>"))
        stopped = await server.turn(HELLO, stop=[";"], max_tokens=99)
        assert (reply_of(stopped)["content"], words.decode(stopped.token_ids)) == ("one", "one;")

        service.window = 64
        status, reply = await server.post(request)
        assert status == 400 and "maximum context length is 64" in reply["error"]["message"]


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE])
async def test_a_run_of_an_earlier_release_keeps_the_cookbooks_prompts(
    service, create, words, tmp_path, release
):
    service.script += [words.encode(f"{CALL}<|im_end|>"), words.encode("42<|im_end|>")]
    async with started(create(tmp_path, LearnerSettings()), release) as server:
        first = await server.turn(HELLO, tools=[ADD], max_tokens=99)
        [call] = reply_of(first)["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "42"}
        last = await server.turn([*HELLO, reply_of(first), result], tools=[ADD])
    assert reply_of(last)["content"] == "42" and server.serving.chat_format is None
    prompt = words.decode(last.prompt_token_ids)
    assert prompt.startswith(OLD_START) and prompt.endswith(OLD_END)
