"""Real templates: each gets its own format, and what it renders is parsed back the same."""

import json
import os

import pytest

from rftkit.chat.families import FAMILIES
from rftkit.chat.formats import FIRST_RELEASE, has_malformed_call
from rftkit.chat.templates import chat_template_for
from rftkit.errors import UsageError
from rftkit.export.vllm_flags import vllm_flags
from tests.support import ROOT
from tests.support.real_templates import ONE_OF_EACH_FAMILY, real, source_of, tokenizer_of

TEMPLATES = ONE_OF_EACH_FAMILY | {
    "qwen2_5": "hermes",
    "qwen3_instruct_2507": "hermes",
    "qwen3_5_nothink": "qwen-xml",
    "qwen3_coder": "qwen-xml",
    "nemotron_3_nano": "qwen-xml",
    "llama3_2": "llama-3",
}
NO_TOOL_FORMAT = ["smollm2", "gemma3", "phi3_5", "olmo3_think"]
ARGUMENTS = {
    "city": 'Zürich, 東京 "{x}"\nsecond line',
    "zip": "01234",
    "days": 3,
    "ratio": -0.5,
    "exact": True,
    "stops": [{"name": "Łódź", "hours": [1, 2.5]}],
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
PROPERTIES = {key: {"type": TYPES[type(v)], "description": "d"} for key, v in ARGUMENTS.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["days"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": PARAMETERS}}
    for name in ("plan_trip", "plan")
]
USER = {"role": "user", "content": "Plan it."}
THOUGHT = "First the dates, née Tuesday."


def calling(*calls, **fields):
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": text}}
        for n, (name, text) in enumerate((name, json.dumps(given)) for name, given in calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **fields}


def calls_of(reply):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in reply.calls]


def parsed_back(template, message):
    """The template's own rendering of a reply, read as if the model had written it."""
    words, variables = template.tokenizer, {"enable_thinking": "reasoning" in message}
    prompt = template.prompt([USER], TOOLS, variables)
    messages, tools = template.format.template_inputs([USER, message], TOOLS)
    whole = words.apply_chat_template(messages, tools=tools, **variables)["input_ids"]
    start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    return template.parse(whole[:start], template.text(whole[start:]), TOOLS)


def check_round_trip(template):
    # LFM2.5's template leaves a line break in a string unescaped, which is no Python.
    city = {"city": "Zürich, 東京"} if template.format.name == "lfm2" else {}
    calls = [("plan_trip", ARGUMENTS | city), ("plan", {"days": 1})]
    calls = calls if template.format.family.separator else calls[:1]
    reply = parsed_back(template, calling(*calls))
    assert json.dumps(calls_of(reply), sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert not reply.content and not reply.reasoning
    if template.format.thinking:
        reply = parsed_back(template, calling(*calls, reasoning=THOUGHT))
        assert (reply.reasoning, calls_of(reply)) == (THOUGHT, calls)


@pytest.mark.parametrize("name", [*TEMPLATES, *NO_TOOL_FORMAT])
def test_calls_and_a_thought_parse_back_the_same(name):
    template = real(name)
    assert template.format.name == TEMPLATES.get(name, "hermes")
    assert template.format.in_prompt == (name in NO_TOOL_FORMAT)
    assert ("written into the prompt" in str(template.format)) == (name in NO_TOOL_FORMAT)
    check_round_trip(template)


@pytest.mark.parametrize("name", [*ONE_OF_EACH_FAMILY, "olmo3_think"])
def test_the_next_prompt_has_every_call_and_result_and_the_thought(name):
    template = real(name)
    reply = calling(("plan", {"days": 7001}), ("plan", {"days": 7002}), reasoning=THOUGHT)
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"Rx{n}"} for n in (0, 1)]
    ids = template.prompt([USER, reply, *results], TOOLS, {"enable_thinking": True})
    text = template.tokenizer.decode(ids)
    assert [text.count(each) for each in ("7001", "7002", "Rx0", "Rx1")] == [1] * 4
    assert text.count(THOUGHT) == bool(template.format.thinking)


DRAFT = '<tool_call>\n{"name": "plan", "arguments": {"days": 1}}\n</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        ("qwen3", f"<think>\nMaybe {DRAFT}\n</think>\n\nbilling", f"Maybe {DRAFT}", "billing"),
        ("qwen3", f"<think>\nMaybe {DRAFT}", f"Maybe {DRAFT}", ""),
        ("qwen3", " billing <think>x</think>", None, " billing <think>x</think>"),
        ("qwen3_5_think", "Hm.\n</think>\n\nbilling", "Hm.", "billing"),
        ("qwen3_5_nothink", "billing", None, "billing"),
        ("gptoss", f"{HARMONY}billing", "Hm.", "billing"),
    ],
)
def test_thinking_has_its_own_field_and_a_call_drafted_in_it_is_not_made(
    name, text, reasoning, content
):
    template = real(name)
    sampled = template.text(template.tokenizer.encode(text))
    assert template.parse(template.prompt([USER], TOOLS), sampled, TOOLS) == (
        content,
        reasoning,
        [],
    )


def test_arguments_written_as_a_json_string_are_read_as_granite_means_them():
    text = '<tool_call>\n{"name": "plan", "arguments": "{\\"days\\": 16}"}\n</tool_call>'
    assert calls_of(real("qwen2_5").parse([], text, TOOLS)) == [("plan", {"days": 16})]


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_a_call_that_is_cut_off_stays_text_and_counts_as_malformed(name):
    template = real(name)
    prompt = template.prompt([USER], TOOLS, {"enable_thinking": False})
    messages, _ = template.format.template_inputs([USER, calling(("plan", {"zip": "CUT"}))], TOOLS)
    whole = template.tokenizer.apply_chat_template(messages, tokenize=False).partition("CUT")[0]
    opening = next(each for each in template.format.family.spellings if each in whole)
    reply = template.parse(prompt[:-40], whole[whole.rindex(opening) :], TOOLS)
    assert not reply.calls
    assert has_malformed_call({"role": "assistant", "content": reply.content})


def test_a_model_that_we_never_heard_of_works_if_it_writes_as_a_family_does():
    source = source_of("qwen3_coder").replace("im_start", "turn").replace("Qwen", "Acme")
    assert chat_template_for(tokenizer_of(source)).format.name == "qwen-xml"


def test_a_name_overrides_what_is_found():
    assert real("llama3_1", "hermes").format.in_prompt
    assert not real("qwen3", "hermes").format.in_prompt
    assert real("glm4moe", "glm-4.7").format.family is FAMILIES["glm-4.7"]
    with pytest.raises(UsageError, match=r"chat_format is llama-3, .* no place for tools"):
        real("gemma3", "llama-3")


@pytest.mark.parametrize(("name", "in_prompt"), [("qwen3", False), ("qwen3_5_think", True)])
def test_the_first_release_knew_only_hermes_and_no_thinking(name, in_prompt):
    template, text = real(name, FIRST_RELEASE), "<think>\nHm.\n</think>\n\nNo."
    assert template.format.in_prompt == in_prompt
    assert template.parse(template.prompt([USER], TOOLS), text, TOOLS) == (text, None, [])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("smollm2", "hermes"),
        ("qwen3", "hermes qwen3"),
        ("qwen3_5_think", "qwen3_xml qwen3"),
        ("qwen3_5_nothink", 'qwen3_xml {"enable_thinking": false} qwen3'),
        ("lfm2_2_5", "lfm2"),
        ("gemma4", "gemma4 gemma4"),
        ("mistral_medium_3_5", "mistral hf hf hf mistral"),
    ],
)
def test_vllms_parsers(name, flags):
    assert " ".join(vllm_flags(real(name)).values()) == flags


def test_the_docs_list_every_family_with_its_parser():
    rows = (ROOT / "docs" / "models.md").read_text().splitlines()
    for name, family in FAMILIES.items():
        assert any(row.startswith(f"| `{name}` |") and family.vllm_parser in row for row in rows)


def test_an_answer_in_json_is_no_malformed_call():
    assert not has_malformed_call({"content": '{"name": "plan", "parameters": {}}'})
