"""The README of an exported model. It names no task, agent or server, so it can be shared."""

import json
import re
import shlex
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot
from rftkit.evaluation.gate.saved import latest_report
from rftkit.rollouts.describe import describe_eval

_SETTINGS = ("groups_per_step", "group_size", "learning_rate", "lora_rank", "lora_alpha", "seed")
_WARM_START = ("epochs", "learning_rate")
_REWRITTEN = (
    "Training built its prompts with changes to the base model's template, such as tools written "
    "out as text. The template in this folder does the same. Use it, and not the base model's."
)
_SERVING = (
    "Call it at temperature 0, as the gate does. A server reads replies with its own parser. On "
    "vLLM, `--enable-auto-tool-choice %s` comes nearest. It may still leave white space before an "
    "answer, or run a call that was cut off or only drafted in a thought. So before you deploy, "
    "run `rftkit eval --endpoint URL` in the project, which scores the agent on that very server."
)


class Usage(NamedTuple):
    """What an export's user must know. `rewritten` says that the template is not the base's."""

    merged: bool
    rewritten: bool
    multimodal: bool
    vllm_flags: dict[str, str]


def model_card(model: CheckpointSnapshot, usage: Usage) -> str:
    """The card as Markdown."""
    merged, flags = usage.merged, shlex.join(chain(*usage.vllm_flags.items()))
    if not merged:  # vLLM would take the base model's default.
        flags += """ --override-generation-config '{"temperature": 0}'"""
    updates = model.policy_step
    local = Path(model.base_model).is_absolute()
    base = Path(model.base_model).name if local else model.base_model
    front: dict[str, object] = {
        **({} if local else {"base_model": base}),
        "library_name": "transformers" if merged else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["rftkit", "grpo", "reinforcement-learning"],
    }
    settings = {f"train.{key}": model.config["train"][key] for key in _SETTINGS}
    settings |= {f"sampling.{key}": value for key, value in model.config["sampling"].items()}
    supervised = sum(step.supervised for step in model.steps)
    stages = [f"{model.step} steps of reinforcement learning ({updates} updates)"]
    if supervised:
        settings |= {f"warm_start.{key}": model.warm_start["settings"][key] for key in _WARM_START}
        rest = model.step - supervised
        stages = [f"supervised training on {model.warm_start['transcripts']:,} transcripts"]
        stages += [f"{rest} steps of reinforcement learning"] * bool(rest)
        front["tags"] = ["rftkit", "sft", *["grpo", "reinforcement-learning"] * bool(rest)]
    results = [
        f"| {e.step}{' (warm start)' * e.warm_started} | {describe_eval(e, with_metrics=False)} |"
        for e in model.evals
    ]
    if not any(each.policy_step == updates for each in model.evals):
        results.append(f"| {model.step} | not validated |")
    gate = latest_report(model.run_dir, updates)
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---"]),
        f"# {_markdown_escaped(base)}, trained with rftkit",
        f"{'The model with a LoRA adapter merged in' if merged else 'A LoRA adapter'}, after "
        f"{' and '.join(stages)} for one agent. "
        "It expects that agent's prompts and tools. The base model's licence applies.",
        "## Use",
        _sample(usage, base),
        _REWRITTEN if usage.rewritten else "The chat template is the base model's own.",
        _SERVING % flags,
        "## Validation",
        "\n".join(["| After step | Result |", "|---|---|", *results]),
        "The last row is this model. If it was chosen as the best on these tasks, expect a little "
        "less on new ones.",
        *(gain.sentence for gain in model.stages),
        *(["## Against production", _markdown_escaped(gate.sentence)] if gate else []),
        "## Training",
        "\n".join(["| Setting | Value |", "|---|---|", *map(_setting_row, settings.items())]),
    ]
    return "\n\n".join(sections) + "\n"


def _setting_row(setting: tuple[str, object]) -> str:
    key, value = setting
    return f"| {key} | {'chosen by rftkit' if value is None else value} |"


def _sample(usage: Usage, base: str) -> str:
    loader = "AutoModelForImageTextToText" if usage.multimodal else "AutoModelForCausalLM"
    if usage.merged:
        imports = f"from transformers import {loader}, AutoTokenizer"
        load = f"{loader}.from_pretrained(folder)"
    elif usage.multimodal:
        imports = f"from peft import PeftModel\nfrom transformers import {loader}, AutoTokenizer"
        load = f"PeftModel.from_pretrained({loader}.from_pretrained({base!r}), folder)"
    else:
        imports = (
            "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
        )
        load = 'AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")'
    return f"""```python
{imports}

folder = "."  # the one that holds this file
model = {load}
tokenizer = AutoTokenizer.from_pretrained(folder)
messages = [{{"role": "user", "content": "Hello"}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0]))
```"""


def _markdown_escaped(text: str) -> str:
    return re.sub(r"[\\`*_<>\[\]&#|]", r"\\\g<0>", " ".join(text.split()))
