"""Real chat templates, which TRL ships, on a tiny tokenizer that has their control tokens."""

import re
from importlib.metadata import distribution

from rftkit.chat.templates import chat_template_for
from tests.support.tiny_models import save_model, tokenizer

_CONTROL = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<end_of_turn>|\[/?[A-Z_]{4,}\]")
_ADDED = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")
# TRL has no template of this family.
_MISTRAL_NEMO = (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.tool_calls %}[TOOL_CALLS]"
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    "{% elif m.role == 'assistant' %}{{ m.content }}"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
)
ONE_OF_EACH_FAMILY = {
    "qwen3": "hermes",
    "qwen3_5_think": "qwen-xml",
    "glm4moe": "glm-4.5",
    "glm4_7": "glm-4.7",
    "llama3_1": "llama-3",
    "mistral_medium_3_5": "mistral",
    "mistral_nemo": "mistral-nemo",
    "gemma4": "gemma-4",
    "gptoss": "gpt-oss",
    "lfm2_2_5": "lfm2",
}


def source_of(name):
    if name == "mistral_nemo":
        return _MISTRAL_NEMO
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def tokenizer_of(source):
    """As in the real ones, tags such as `<think>` are tokens, but not special ones."""
    made = tokenizer(source)
    made.add_special_tokens({"eos_token": "<|eos|>"})  # to gpt-oss, "<|end|>" ends no reply
    made.add_tokens(sorted({*_CONTROL.findall(source), "<|constrain|>"}), special_tokens=True)
    made.add_tokens(sorted(set(_ADDED.findall(source))))
    return made


def real(name, chat_format="auto"):
    return chat_template_for(tokenizer_of(source_of(name)), chat_format)


def real_model(name, folder, special=()):
    """Saves a tiny model with this template, and with room for a token for each byte."""
    words = tokenizer_of(source_of(name))
    if "<|im_end|>" in words.chat_template:
        words.eos_token = "<|im_end|>"
    words.add_tokens(list(special), special_tokens=True)
    return save_model(folder / name, words=words, max_position_embeddings=16384)
