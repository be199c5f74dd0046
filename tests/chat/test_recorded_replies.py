"""canitoolcall's recorded replies, for the families in docs/models.md. `-s` shows misses."""

import json
from importlib.resources import files

from rftkit.chat.families import FAMILIES, THINKING
from rftkit.chat.formats import ChatFormat
from rftkit.chat.templates import ChatTemplate
from tests.support.tiny_models import tokenizer

HARMONY, GEMMA, MISTRAL, THINK = THINKING
# By the start of a model's name. The first that fits is its format.
FORMATS = {
    "Qwen/Qwen3-Coder": ("qwen-xml", None),
    "Qwen/Qwen3.": ("qwen-xml", THINK),
    "Qwen/Qwen3-": ("hermes", THINK),
    "zai-org/GLM-4.5": ("glm-4.5", THINK),
    "zai-org/GLM": ("glm-4.7", THINK),
    "meta-llama/Llama-3": ("llama-3", None),
    "mistralai/Mistral-7B": ("mistral-nemo", None),
    "mistralai/": ("mistral", MISTRAL),
    "google/gemma-4": ("gemma-4", GEMMA),
    "openai/gpt-oss": ("gpt-oss", HARMONY),
}


def cases():
    for folder in (files("canitoolcall") / "_data" / "fixtures").iterdir():
        for path in sorted(folder.glob("*.jsonl")):
            for case in map(json.loads, path.read_text().splitlines()):
                if start := next((k for k in FORMATS if case["models"][0].startswith(k)), None):
                    yield case, *FORMATS[start], folder


def is_right(case, name, thinking, folder, words):
    template = ChatTemplate(words, ChatFormat(name, FAMILIES[name], thinking=thinking))
    models = json.loads((folder / "family.json").read_text())["reference_models"]
    default = next(m for m in models if m["repo"] == case["models"][0]).get(
        "default_generation_prompt"
    )
    prompt = words.encode(case.get("generation_prompt", default) or "")
    reply = template.parse(prompt, case["raw_output"], case["tools"])
    if "expected_error" in case:
        return not reply.calls
    wanted, functions = case["expected"], [call["function"] for call in reply.calls]
    calls = [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]
    texts = (reply.content, wanted["content"], reply.reasoning, wanted["reasoning_content"])
    # Its own soft comparison, which ignores white space at the ends.
    content, its_content, thought, its_thought = ((text or "").strip() for text in texts)
    return (content, thought, typed(calls)) == (
        its_content,
        its_thought,
        typed(wanted["tool_calls"]),
    )


def typed(value):
    """With true apart from 1, and 1 the same as 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def test_at_least_95_percent_parse_right():
    words, found = tokenizer(), list(cases())
    misses = [each[0]["id"] for each in found if not is_right(*each, words)]
    print(f"{len(found) - len(misses)} of {len(found)} are right. Misses:", *misses, sep="\n")
    assert len(found) > 300 and len(misses) <= 0.05 * len(found)
