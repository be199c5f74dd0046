"""Exporting and serving a model that was really trained."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.errors import UsageError
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.records import Step
from rftkit.store import Store
from tests.support.backends import plain_logprobs
from tests.support.runtime import ADD
from tests.support.shipping import conversation, served_turn, trained_project

LOADERS = {"adapter": AutoPeftModelForCausalLM, "merged": AutoModelForCausalLM}


@pytest.fixture
def run_dir(tmp_path_factory, tmp_path):
    original = trained_project(tmp_path_factory) / "runs" / "default"
    return shutil.copytree(original, tmp_path / "run", symlinks=True)


def rftkit(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format_", LOADERS)
@pytest.mark.parametrize(("step", "policy_step"), [("2", 2), ("latest", 3)])
def test_the_export_gives_the_prompt_and_logprobs_that_were_served(
    run_dir, tmp_path, format_, step, policy_step
):
    out = tmp_path / "out"
    done = rftkit("export", run_dir, "--format", format_, "--step", step, "-o", out)
    assert done.stdout == f"{out}\n"

    prompt, turn = served_turn(run_dir, policy_step)
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(
        conversation(prompt), tools=[ADD], add_generation_prompt=True
    )
    assert ids["input_ids"] == turn.prompt_token_ids
    model, served = LOADERS[format_].from_pretrained(out), torch.tensor(turn.logprobs)
    assert torch.allclose(plain_logprobs(model, turn), served, atol=1e-4)
    assert not torch.allclose(*_untrained(model, run_dir), atol=1e-2)
    assert not [path for path in out.iterdir() if re.match(r"\.|optimizer", path.name)]
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def _untrained(model, run_dir):
    """The export's logprobs for a turn of the base model, and the base model's."""
    _, turn = served_turn(run_dir, 0)
    return plain_logprobs(model, turn), torch.tensor(turn.logprobs)


@pytest.mark.parametrize(("format_", "library"), [("adapter", "peft"), ("merged", "transformers")])
def test_the_card_is_valid_and_its_sample_runs(run_dir, tmp_path, monkeypatch, format_, library):
    (out := tmp_path / "empty").mkdir()
    monkeypatch.chdir(out)
    rftkit("export", run_dir, "--format", format_, "--step", "2", "-o", ".")

    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == library
    assert "| 2 | not validated |" in card.text
    assert "| train.learning_rate | 0.02 |" in card.text
    greedy = """ --override-generation-config '{"temperature": 0}'""" * (format_ == "adapter")
    assert f"`--enable-auto-tool-choice --tool-call-parser hermes{greedy}` comes" in card.text
    assert "`rftkit eval --endpoint URL`" in card.text
    assert str(tmp_path.parent) not in card.content
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})


def test_a_merged_model_can_be_halved(run_dir, tmp_path):
    rftkit("export", run_dir, "--format", "merged", "--dtype", "bfloat16", "-o", tmp_path / "out")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


async def test_steps_are_counted_as_training_prints_them(run_dir, tmp_path):
    with Store.open(run_dir) as store:
        await store.add_step(Step(4, 3, 0.0, 1.0, 0, {3: "flat"}), {})
        with (
            checkpoint_snapshot(run_dir, "4") as flat,
            checkpoint_snapshot(run_dir, "latest") as latest,
        ):
            assert flat.step == latest.step == 4
            weights = [(each.adapter / "adapter_model.safetensors") for each in (flat, latest)]
            assert weights[0].read_bytes() == weights[1].read_bytes()


def test_best_is_the_default_even_in_a_copy_that_followed_links(run_dir, tmp_path):
    best = int((run_dir / "best").resolve().name)
    copy = shutil.copytree(run_dir, tmp_path / "copy")
    done = rftkit("export", copy, "--format", "adapter", "-o", tmp_path / "out")
    assert f"after step {best}." in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format adapter --step 1 -o out", r"no checkpoint for --step 1\. .*2, 3\. .*keep_every"),
        ("--format adapter --step ../.. -o out", "no checkpoint for --step"),
        ("--format merged", "Name a new folder with --output"),
        ("--format parquet", "Name a file with --output"),
        ("--format merged -o run", "already there"),
        ("--format merged -o run/store.db", "already there"),
        ("--format merged -o run/store.db/out", "Could not write"),
        ("-o my-model", "Add --format: adapter or merged"),
        ("--step 2", "--step chooses a model"),
        ("--format adapter --dtype bfloat16 -o out", "merged only"),
    ],
)
def test_a_mistaken_export_writes_nothing(run_dir, monkeypatch, flags, message):
    monkeypatch.chdir(run_dir.parent)
    before = contents(run_dir.parent)
    with pytest.raises(UsageError, match=message):
        rftkit("export", "run", *flags.split())
    assert contents(run_dir.parent) == before


def test_a_base_model_that_has_gone_is_named(run_dir, tmp_path):
    config = run_dir / "latest" / "adapter_config.json"
    config.write_text(config.read_text().replace('/model"', '/moved"'))
    with pytest.raises(UsageError, match=r"Cannot load the base model .*moved"):
        rftkit("export", run_dir, "--format", "merged", "--step", "3", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@contextmanager
def serving(run_dir, *flags):
    command = [sys.executable, "-m", "rftkit", "serve", "--run-dir", run_dir, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, key = (process.stdout.readline().strip().partition("=")[2] for _ in range(2))
            yield openai.OpenAI(base_url=url, api_key=key, max_retries=0)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_the_served_model_is_the_trained_one_and_its_run_is_left_alone(run_dir, tmp_path_factory):
    prompt, turn = served_turn(trained_project(tmp_path_factory) / "runs" / "default", 3)
    for leftover in run_dir.glob("store.db-*"):
        leftover.unlink()
    before = contents(run_dir)
    asked = {"model": "gpt-4o", "messages": conversation(prompt), "tools": [ADD], "max_tokens": 4}

    with serving(run_dir, "--step", "latest", "--device", "cpu") as client:
        assert contents(run_dir) == before
        with Store.open(run_dir):  # Training goes on, and prunes what is being served.
            shutil.rmtree(run_dir / "checkpoints")
            greedy = client.chat.completions.create(**asked, logprobs=True)
        chunks = list(client.chat.completions.create(**asked, temperature=0, stream=True))
        sampled = asked | {"temperature": 1}
        seeded = [client.chat.completions.create(**sampled, seed=seed) for seed in (1, 1, 2)]
        assert [model.id for model in client.models.list()] == ["run-step-3"]

    [choice] = greedy.choices
    assert greedy.usage.prompt_tokens == len(turn.prompt_token_ids)
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(
        turn.logprobs, abs=1e-4
    )
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == choice.message.content
    first, again, other = (each.choices[0].message.content for each in seeded)
    assert first == again != other


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run-dir absent", "is not a run"),
        ("--run-dir recorded", "holds no checkpoint"),
        ("--run-dir run --step 1", "no checkpoint for --step 1"),
        ("--run-dir run --open", "Add --upstream"),
        ("--run-dir run --device tpu", "--device must be"),
        ("--run-dir run --step 2 --upstream http://127.0.0.1:9/v1", "Leave out --upstream"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(run_dir, monkeypatch, flags, message):
    monkeypatch.chdir(run_dir.parent)
    Store.open("recorded").close()
    with pytest.raises(UsageError, match=message):
        rftkit("serve", "--port", "0", *flags.split())
    assert not (run_dir.parent / "absent").exists()
