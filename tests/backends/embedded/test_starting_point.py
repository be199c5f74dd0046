"""What a run can start from: PEFT's adapters, multimodal wrappers and mixtures of experts."""

import json
import logging
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings
from rftkit.backends.embedded import driver as embedded
from rftkit.backends.embedded.model import architecture
from rftkit.errors import UsageError
from rftkit.export.base_files import set_generation
from rftkit.export.model import export_model
from rftkit.store import Store
from rftkit.training.run import run
from tests.backends.contract import a_batch
from tests.support.backends import plain_logprobs, plain_peft, save_adapter, served
from tests.support.tiny_models import CHATML, WRAPPERS, save_model, save_multimodal
from tests.support.training import config_for, varied

ADAPTERS = {
    "q and v": {},
    "a higher rank": {"r": 12, "lora_alpha": 5, "target_modules": ["down_proj"]},
    "ranks by layer": {"r": 2, "rank_pattern": {"v_proj": 9}, "alpha_pattern": {"q_proj": 3}},
    "rsLoRA": {"r": 4, "use_rslora": True, "target_modules": "all-linear"},
}


def agrees(model, turn):
    return turn.logprobs == pytest.approx(plain_logprobs(model, turn).tolist(), abs=1e-3)


async def trained(model, folder, steps=2):
    """Trains a run, and gives a turn that was sampled after its first update."""
    train = {"steps": steps, "group_size": 2, "learning_rate": 0.02}
    tables = {"train": train, "sampling": {"max_tokens": 4}, "run": {"keep_every": 1}}
    config, settings = config_for(folder, model=model, **tables), BackendSettings(threads=1)
    backend = embedded.create(model, settings, LearnerSettings(), folder / "run")
    await run(config, folder / "run", backend, varied())
    with Store.read(folder / "run") as store:
        rollout = next(each for each in store.rollouts() if each.policy_step == steps - 1)
        return store.trajectory(rollout.id).turns[0]


def exported(folder, merged_as=None, step="1"):
    export_model(folder / "run", step, merged_as, out := folder / f"{merged_as}", print)
    return out


@pytest.mark.parametrize("options", ADAPTERS.values(), ids=ADAPTERS)
async def test_an_adapter_is_started_from_whatever_its_targets_and_rank(llama, tmp_path, options):
    adapter = save_adapter(llama, tmp_path / "adapter", **options)
    async with served(llama, tmp_path, LearnerSettings(init_adapter=adapter)) as server:
        turn = await server.turn("Hi")
        await server.train(await a_batch(server))
    assert agrees(plain_peft(llama, adapter), turn)
    assert not agrees(AutoModelForCausalLM.from_pretrained(llama), turn)
    weights = load_file(Checkpoints(tmp_path).open(1) / "adapter_model.safetensors")
    assert all(w.any(dim=0).all() for key, w in weights.items() if "lora_B" in key)

    Path(adapter, "adapter_config.json").unlink()  # A run that has begun no longer needs it.
    async with served(llama, tmp_path, LearnerSettings(init_adapter=adapter)) as server:
        assert agrees(plain_peft(llama, Checkpoints(tmp_path).open(1)), await server.turn("Hi"))


async def test_an_adapters_folder_as_the_model_is_in_the_export_with_its_template(llama, tmp_path):
    adapter = save_adapter(llama, tmp_path / "adapter", r=16)
    Path(adapter, "chat_template.jinja").write_text("Own. " + CHATML)
    turn = await trained(adapter, tmp_path)

    alone, merged = exported(tmp_path), exported(tmp_path, "float32")
    assert (
        json.loads((alone / "adapter_config.json").read_text())["base_model_name_or_path"] == llama
    )
    assert agrees(plain_peft(llama, alone), turn)
    assert agrees(AutoModelForCausalLM.from_pretrained(merged), turn)
    assert agrees(plain_peft(llama, adapter), first_turn(tmp_path))
    words = AutoTokenizer.from_pretrained(merged)
    prompt = words.apply_chat_template(turn.request["messages"], add_generation_prompt=True)
    assert prompt["input_ids"] == turn.prompt_token_ids
    assert words.decode(turn.prompt_token_ids).startswith("Own. ")


def first_turn(folder):
    with Store.read(folder / "run") as store:
        return store.trajectory(next(store.rollouts()).id).turns[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"target_modules": ["q_proj", "lm_head"]}, "trains lm_head"),
        ({"modules_to_save": ["norm"]}, r"also holds model\..*norm"),
    ],
)
async def test_what_a_lora_on_linear_layers_cannot_hold_is_refused(
    llama, tmp_path, options, message
):
    adapter = save_adapter(llama, tmp_path / "adapter", **options)
    with pytest.raises(UsageError, match=f"{message}.*merge_and_unload"):
        async with served(adapter, tmp_path):
            pass


async def test_another_models_adapter_is_refused(llama, tmp_path):
    adapter = save_adapter(save_model(tmp_path / "wide", hidden_size=64), tmp_path / "adapter")
    with pytest.raises(UsageError, match=r"does not fit this model.*made for .*wide"):
        async with served(llama, tmp_path, LearnerSettings(init_adapter=adapter)):
            pass


@pytest.mark.parametrize("wrapper", WRAPPERS)
async def test_a_wrappers_text_model_trains_and_its_export_fits_the_published_class(
    tmp_path, wrapper, caplog
):
    caplog.set_level(logging.INFO)
    base = Path(save_multimodal(tmp_path / "model", wrapper))
    turn = await trained(str(base), tmp_path)
    assert "Not adapted: all outside the text model." in caplog.text

    alone, merged = exported(tmp_path), exported(tmp_path, "float32")
    published = AutoModelForImageTextToText.from_pretrained(base)
    assert not agrees(published, turn)
    assert agrees(PeftModel.from_pretrained(published, alone), turn)
    assert agrees(AutoModelForImageTextToText.from_pretrained(merged), turn)
    for path in base.iterdir():
        if path.suffix == ".safetensors":
            theirs, ours = load_file(path), load_file(merged / path.name)
            assert theirs.keys() == ours.keys()
            changed = (key for key, weight in theirs.items() if not torch.equal(weight, ours[key]))
            assert all("language_model" in key and "proj" in key for key in changed)
        elif path.stem not in ("chat_template", "tokenizer_config", "generation_config"):
            assert path.read_bytes() == (merged / path.name).read_bytes()


@pytest.mark.parametrize("wrapper", ["qwen3_5", "gemma3"])
async def test_a_run_on_the_text_only_class_or_with_an_adapted_tower_goes_on(tmp_path, wrapper):
    """0.1.0 loaded whatever AutoModelForCausalLM gave, and adapted all of it."""
    base = save_multimodal(tmp_path / "model", wrapper)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(architecture, "is_multimodal", lambda config: False)
        turn = await trained(base, tmp_path)
    published = AutoModelForImageTextToText.from_pretrained(base)
    assert agrees(PeftModel.from_pretrained(published, exported(tmp_path)), turn)
    assert agrees(AutoModelForImageTextToText.from_pretrained(exported(tmp_path, "float32")), turn)

    async with served(base, tmp_path / "run") as server:
        learner = server.backend._learner
        old = load_file(Checkpoints(tmp_path / "run").open(2) / "optimizer.safetensors")
        moments = learner._optimizers.state()["exp_avg"]
        assert torch.equal(moments, old["exp_avg"][: len(moments)])
        assert (await server.train(await a_batch(server))).policy.step == 3


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
async def test_experts_are_announced_as_not_adapted_and_exported_as_they_were(
    tmp_path, name, caplog
):
    caplog.set_level(logging.INFO)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    base = save_model(tmp_path / "model", name, **experts)
    turn = await trained(base, tmp_path)
    assert "on 8 layers (q_proj, k_proj, v_proj, o_proj). Not adapted: experts (" in caplog.text
    merged = exported(tmp_path, "float32")
    assert agrees(AutoModelForCausalLM.from_pretrained(merged), turn)
    files = (Path(folder, "model.safetensors") for folder in (base, merged))
    assert len({frozenset(load_file(path)) for path in files}) == 1


def test_a_base_with_no_generation_settings_keeps_its_end_token(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    set_generation(tmp_path, 7)
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [7]


async def test_an_old_checkpoint_keeps_its_form_and_stops_where_training_did(tmp_path):
    base = Path(save_model(tmp_path / "model", "gpt2"))
    weights = {
        k.removeprefix("transformer."): w for k, w in load_file(base / "model.safetensors").items()
    }
    (base / "model.safetensors").unlink()
    torch.save(weights, base / "pytorch_model.bin")
    (base / "generation_config.json").write_text('{"eos_token_id": 7, "repetition_penalty": 1.1}')
    (base / "notes.txt").write_text("Private.")
    turn = await trained(str(base), tmp_path)

    merged = exported(tmp_path, "float32")
    assert agrees(AutoModelForCausalLM.from_pretrained(merged), turn)
    assert torch.load(merged / "pytorch_model.bin").keys() == weights.keys()
    generation = json.loads((merged / "generation_config.json").read_text())
    assert generation == {"eos_token_id": [7, 0], "do_sample": True, "temperature": 0.01}
    # A user who quantises the export saves it again, and transformers checks these settings then.
    AutoModelForCausalLM.from_pretrained(merged).save_pretrained(tmp_path / "again")
    assert not (merged / "notes.txt").exists()
