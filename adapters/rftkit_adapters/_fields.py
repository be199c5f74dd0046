"""Chooses which of a framework's settings for its production model go on to the policy.

Frameworks mix what shapes a reply with addresses and credentials, under hundreds of names. So only
known fields are sent, for the runtime to apply or refuse, and an unknown one gets one warning.
"""

import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from rftkit_adapters._chat_parts import function_choice

logger = logging.getLogger("rftkit")

# vLLM's and other providers' fields, which OpenAI's client takes only in `extra_body`.
_EXTRA = re.compile(
    r"chat_template(_kwargs)?|thinking|reasoning|guided_\w+|structured_outputs|best_of|min_tokens"
    r"|allowed_token_ids|bad_words|stop_token_ids|ignore_eos|use_beam_search|logits_processors"
    r"|continue_final_message|add_generation_prompt|truncate_prompt_tokens|documents|echo"
    r"|top_k|min_p|repetition_penalty"
)
# Who is calling, and how to reach the provider.
_NOT_FOR_THE_POLICY = re.compile(
    r"(model|user|metadata|store|safety_identifier|service_tier|organization)$"
    r"|.*(key|secret|password|credential|auth|_token$|header|query|url|_base$|version|region)"
    r"|.*(provider|client|proxy|ssl|timeout|retr|fallback|cach|callback|log(ger|ging))"
    r"|.*(model|deployment|tenant|trace|session)_id"
    r"|.*(drop_params|cost|^[rt]pm$)|aws_|azure|vertex|litellm_|anthropic_beta"
)
_warned: set[str] = set()


@cache
def _openai_fields() -> frozenset[str]:
    # Only now, since the runtime imports this module and has no other use for OpenAI's client.
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase

    return frozenset({*CompletionCreateParamsBase.__annotations__, "stream"})


def request_fields(settings: Mapping[str, Any], warn: bool = True) -> dict[str, Any]:
    """Arguments for `chat.completions.create`. With `warn`, a setting that is lost is logged."""
    fields: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    for name, value in flattened(settings).items():
        if value is None:
            continue
        if _EXTRA.fullmatch(name):
            extra[name] = value
        elif _NOT_FOR_THE_POLICY.match(name):
            continue
        elif name in _openai_fields():
            fields[name] = value
        elif warn and name not in _warned:
            _warned.add(name)
            logger.warning(
                "The model setting `%s` is not sent to the policy, as no chat request has such a "
                "field. If it changes production's replies, the policy is trained without that.",
                name,
            )
    if isinstance(choice := fields.get("tool_choice"), Mapping):
        fields |= chat_tool_choice(choice)
    return fields | ({"extra_body": extra} if extra else {})


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `extra_body` merged in, as on the wire, since it too may hold credentials."""
    rest = {name: value for name, value in settings.items() if name != "extra_body"}
    return rest | dict(settings.get("extra_body") or {})


def guardrails_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that name a provider's guardrail. A call that has one is never routed."""
    names = ("guardrail_id", "guardrail_config", "guardrailConfig", "guardrails")
    found = {name: settings[name] for name in names if settings.get(name)}
    # LangChain's default is a dict of empty values.
    return {k: v for k, v in found.items() if not isinstance(v, Mapping) or any(v.values())}


def with_schema(request: Mapping[str, Any]) -> Mapping[str, Any]:
    """`request` with a `response_format` that is a class spelled as OpenAI's client sends it."""
    if not isinstance(wanted := request.get("response_format"), type):
        return request
    # It is private, so only the capture of such a call may depend on it.
    from openai.lib._parsing import type_to_response_format_param

    return {**request, "response_format": type_to_response_format_param(wanted)}


def chat_tool_choice(choice: Mapping[str, Any]) -> dict[str, Any]:
    """Translates Anthropic's, Bedrock's or the Responses API's `tool_choice` into chat fields."""
    kind = choice.get("type") or next(iter(choice), "auto")
    name = choice.get("name") or (choice.get("tool") or {}).get("name")
    spelled: Any = {"any": "required", "auto": "auto", "none": "none"}.get(kind, choice)
    if name and kind in ("tool", "function"):
        spelled = function_choice(name)
    single = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    return {"tool_choice": spelled, **single}
