"""Fills an export's folder. This is the part that needs transformers."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rftkit.backends.embedded.model.architecture import is_multimodal
from rftkit.backends.pretrained import loading
from rftkit.backends.starting_point import template_in
from rftkit.chat.templates import chat_template_for
from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot
from rftkit.export import base_files, weights
from rftkit.export.chat_template import training_template
from rftkit.export.model_card import Usage, model_card
from rftkit.export.ollama import NEEDS_GGUF, converts_tokenizer, modelfile
from rftkit.export.vllm_flags import vllm_flags

_ADVICE = "It must be where it was in training."


def write_contents(
    model: CheckpointSnapshot, merged_as: str | None, folder: Path, say: Callable[[str], None]
) -> None:
    base, requests = model.base_model, model.requests
    disable_progress_bar()
    with loading("the base model", base, _ADVICE):
        tokenizer, config = AutoTokenizer.from_pretrained(base), AutoConfig.from_pretrained(base)
        wanted = base_files.TOKENIZER_FILES + base_files.MODEL_FILES * bool(merged_as)
        source = base_files.find_base_files(base, wanted)
    base_files.copy_files(source, wanted, folder)
    own = template_in(model.adapter)
    own = None if own == tokenizer.chat_template else own
    tokenizer.chat_template = own or tokenizer.chat_template
    trained = chat_template_for(tokenizer, requests.chat_format)
    is_ours = model.embedded or requests.prompt_format >= 3
    if template := training_template(tokenizer, is_ours, requests) or own:
        base_files.set_template(folder, template)
    if merged_as:
        weights.save_merged(model.adapter, base, config, getattr(torch, merged_as), folder)
        base_files.set_dtype(folder, merged_as)
        base_files.set_generation(folder, tokenizer.eos_token_id)
        needs_gguf = not converts_tokenizer(folder)
        if text := modelfile(trained, requests.chat_template_kwargs, needs_gguf):
            if needs_gguf:
                say(NEEDS_GGUF)
            (folder / "Modelfile").write_text(text, encoding="utf-8")
    else:
        weights.save_adapter(model.adapter, config, folder)
    usage = Usage(bool(merged_as), bool(template), is_multimodal(config), vllm_flags(trained))
    (folder / "README.md").write_text(model_card(model, usage), encoding="utf-8")
