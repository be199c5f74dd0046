"""What the runtime does about a vLLM's template, and about its handling of schemas."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError

from rftkit.chat import role_fixes
from rftkit.chat.templates import chat_template_for
from rftkit.export.chat_template import training_template
from rftkit.runtime.options import RequestOptions
from tests.support.fake_vllm import Error, FakeVllm, Reply, call, decode, error_response
from tests.support.real_templates import real
from tests.support.runtime import ADD, SCHEMA, running
from tests.support.strict_templates import TEMPLATES
from tests.support.tiny_models import CHATML, tokenizer

ORDERS = [
    "system user",
    "system system user",
    "system user user",
    "system user assistant system user",
    "user system",
    "system assistant user",
    "user assistant assistant user",
    "system user tool user user",
]


class TemplatedVllm(FakeVllm):
    def __init__(self, template, **options):
        super().__init__(**options)
        self.words = tokenizer(template)

    def _prompt_ids(self, body):
        try:
            text = self.words.apply_chat_template(
                body["messages"], tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(error) from None
        return list(text.encode())

    async def _tokenize(self, request):
        try:
            return await super()._tokenize(request)
        except ValueError as error:
            return error_response(Error(400, str(error)))


def conversation(order):
    messages = []
    for number, role in enumerate(order.split()):
        if role == "tool":
            made = {**call("add"), "id": "1"}
            messages.append({"role": "assistant", "content": "", "tool_calls": [made]})
        messages.append({"role": role, "content": f"text {number}"})
    return messages


@pytest.mark.parametrize("has_tokenize", [True, False])
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
async def test_every_message_shows_in_order_and_the_export_agrees(tmp_path, template, has_tokenize):
    vllm = TemplatedVllm(template, has_tokenize=has_tokenize)
    exported = training_template(vllm.words, is_ours=False, requests=RequestOptions())
    async with running(tmp_path / "run", vllm) as h:
        for order in ORDERS:
            live, messages = await h.open(), conversation(order)
            tools = [ADD] if "tool" in order else None
            assert (await h.chat(live, messages, tools=tools)).status == 200, order
            prompt = decode(h.turns(live)[0].prompt_token_ids)
            places = [prompt.index(f"text {n}") for n in range(len(order.split()))]
            assert places == sorted(places)
            options = {"chat_template": exported, "add_generation_prompt": True, "tokenize": False}
            assert vllm.words.apply_chat_template(messages, tools, **options) == prompt


async def test_a_template_that_takes_any_order_gets_the_messages_as_they_came(tmp_path):
    async with running(tmp_path / "run", TemplatedVllm(CHATML)) as h:
        for order in ORDERS[:-1]:
            await h.chat(await h.open(), conversation(order))
            assert h.vllm.requests[-1]["messages"] == conversation(order)


async def test_instructions_beside_a_developer_item(tmp_path):
    async with running(tmp_path / "run", TemplatedVllm(TEMPLATES["alternating"])) as h:
        items = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        body = {"instructions": "Sum.", "input": items}
        await h.send(f"/rollout/{(await h.open()).wire_id}/v1/responses", body)
    assert h.vllm.requests[-1]["messages"][0] == {"role": "system", "content": "Sum.\n\nBe brief."}


def test_the_exported_role_fixes_are_the_runtimes_for_any_conversation():
    from rftkit.export.chat_template import _step

    words = tokenizer()
    message = st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "user", "tool"]), "content": st.text("ab", max_size=2)}
    ) | st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": st.text("ab", max_size=2)},
        optional={"tool_calls": st.just([call("add")])},
    )
    last = _step("last", thought_in="field", thought_markers=[])
    template = _step("first") + _step("role_fixes") + last + "{{ messages | tojson }}"

    @settings(max_examples=300, deadline=None, derandomize=True)
    @given(
        st.lists(message, min_size=1, max_size=6), st.lists(st.sampled_from(role_fixes.ALL_FIXES))
    )
    def agrees(messages, fixes):
        # As in the runtime, every result has an id.
        messages = [m | {"tool_call_id": "c"} if m["role"] == "tool" else m for m in messages]
        text = words.apply_chat_template(
            messages, chat_template=template, tokenize=False, rft_fixes=fixes
        )
        assert json.loads(text) == role_fixes.apply(messages, fixes)

    agrees()


def test_a_run_of_the_first_release_exports_no_role_fixes():
    words = tokenizer(TEMPLATES["drops later system messages"])
    messages = conversation("system system user")
    template = training_template(words, is_ours=True, requests=RequestOptions(fix_roles=False))
    ids = words.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
    assert ids["input_ids"] == chat_template_for(words).prompt(messages, None)


def wanting(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("calls", [True, False])
async def test_tools_beside_a_schema_give_a_call_or_the_json(h, native, calls):
    def respond(request):
        """As vLLM, whose schema binds the first token."""
        if "response_format" in request:
            return '{"a": 1}'
        written = 'Let me add. <tool_call>{"name": "add", "arguments": {}}</tool_call>'
        return (
            "It is 1." if not calls else Reply("Let me add.", [call("add")]) if native else written
        )

    h.vllm.respond, h.vllm.native_tools = respond, native
    live = await h.open()
    message = (await h.chat(live, tools=[ADD], response_format=wanting(SCHEMA))).message

    assert (message["content"], "tool_calls" in message) == (None if calls else '{"a": 1}', calls)
    (turn,) = h.turns(live)
    assert turn.token_ids == h.vllm.replies[-1]["choices"][0]["token_ids"]
    assert ("response_format" in turn.request) != calls
    assert len({tuple(reply["prompt_token_ids"]) for reply in h.vllm.replies}) == 1


async def test_a_schema_that_the_server_refuses_is_enforced_in_part(h, caplog):
    h.vllm.respond = lambda r: Error(400, "Unimplemented") if "uniqueItems" in str(r) else "[]"
    for _ in range(2):
        wanted = wanting({"type": "array", "uniqueItems": True})
        assert (await h.chat(await h.open(), response_format=wanted)).status == 200
    assert h.vllm.requests[-1]["response_format"] == wanting({"type": "array"})
    (warning,) = caplog.messages
    assert "`uniqueItems`" in warning


async def test_a_server_gets_the_messages_as_the_chat_format_needs_them(tmp_path):
    chat = conversation("user tool")
    chat[1]["tool_calls"].append({**call("add"), "id": "2"})
    chat.append({"role": "tool", "content": "second", "tool_call_id": "2"})
    async with running(tmp_path) as h:
        sent = {}
        for name in ("llama3_1", "olmo3_instruct"):
            h.runtime.set_upstream(h.vllm.url, chat_format=real(name).format)
            await h.chat(live := await h.open(), chat, tools=[ADD])
            sent[name] = [message["role"] for message in h.turns(live)[0].request["messages"]]
    assert sent == {
        "llama3_1": ["user", "assistant", "tool", "assistant", "tool"],
        "olmo3_instruct": ["system", "user", "assistant", "user"],
    }


async def test_a_server_with_no_reasoning_parser_is_named(tmp_path):
    warnings = []
    async with running(tmp_path, FakeVllm(lambda _: "Hm.</think>No."), warn=warnings.append) as h:
        await h.chat(await h.open())
    assert ["--reasoning-parser qwen3" in each for each in warnings] == [True]


async def test_arguments_that_a_server_passes_on_as_a_string_are_read(tmp_path):
    reply = Reply(tool_calls=[call("add", json.dumps('{"a": 16}'))])
    async with running(tmp_path, FakeVllm(lambda _: reply)) as h:
        answer = await h.chat(await h.open(), tools=[ADD])
    assert answer.message["tool_calls"][0]["function"]["arguments"] == '{"a": 16}'
