"""What becomes of every field that OpenAI's and Anthropic's clients can send.

A test compares these lists with the installed clients' types, and with `docs/runtime.md`.
"""

from rftkit.runtime.apis.fields import Fields
from rftkit_adapters._responses_request import TEXT_PARTS

_TEXT_ONLY = "only text can be trained on"
_FUNCTIONS_ONLY = "a tool must be a plain function with JSON arguments, which the agent runs"
_USE_TOOLS = "use `tools` and `tool_choice`."
_WHOLE_HISTORY = "send the whole history with each call."
_OWN_TRIMMING = "the history is never edited for you. Trim it in the agent."
_NO_NAMESPACE = "the policy knows a tool by its name alone. Give each tool a name of its own."
_CALLED_DIRECTLY = "the policy sees every tool at once, calls it directly and waits for it."
_PROVIDERS_OWN = "only the provider's own models can do this."

_SAMPLING = (
    "model temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty"
)
# vLLM's, which an agent may send to any of the three APIs in `extra_body`.
_VLLM = {
    "guided_json guided_regex guided_choice guided_grammar structured_outputs": (
        "ask for a JSON schema in the API's own field, such as `response_format`."
    ),
    "logit_bias allowed_token_ids bad_words min_tokens use_beam_search ignore_eos stop_token_ids "
    "logits_processors": "it changes which tokens are sampled, and the run owns the sampling.",
    "chat_template truncate_prompt_tokens documents echo": "it changes how the prompt is built.",
}

_OPENAI_HARMLESS = (
    "user safety_identifier metadata service_tier prompt_cache_key prompt_cache_retention"
)
_OPENAI = {
    "stream_options": Fields("include_usage", harmless="include_obfuscation"),
    "moderation": Fields(harmless="model", refused={"policy": "only OpenAI has its filters."}),
    "prompt_cache_options": Fields(
        harmless="mode ttl comparison_response_id", refused={"prewarm": "a turn has a reply."}
    ),
}
_REASONING = Fields(
    "effort",
    harmless="summary generate_summary context",
    refused={"mode experimental": _PROVIDERS_OWN},
    no_ops={"mode": ("standard",)},
)
_THINKING = Fields(
    replaced="budget_tokens",
    harmless="display block_binding",
    types="enabled disabled adaptive between_tools",
    because="thinking is enabled or disabled",
)

_CHAT_PART = Fields(
    "text refusal",
    harmless="prompt_cache_breakpoint cache_control",
    types=" ".join(TEXT_PARTS),
    because=_TEXT_ONLY,
)
_CHAT_MESSAGE = Fields(
    "role name tool_call_id refusal reasoning reasoning_content",
    harmless="annotations parsed cache_control provider_specific_fields",
    refused={"function_call": _USE_TOOLS, "audio": f"{_TEXT_ONLY}."},
    nested={
        "content": _CHAT_PART,
        "tool_calls": Fields(
            "id",
            harmless="index",
            nested={"function": Fields("name arguments", harmless="parsed_arguments")},
            types="function",
            because=_FUNCTIONS_ONLY,
        ),
    },
)
CHAT = Fields(
    "stop max_tokens max_completion_tokens parallel_tool_calls stream logprobs top_logprobs "
    "reasoning_effort chat_template_kwargs continue_final_message add_generation_prompt",
    replaced=_SAMPLING,
    harmless=f"{_OPENAI_HARMLESS} store verbosity prediction",
    refused={
        **_VLLM,
        "functions function_call": _USE_TOOLS,
        "audio modalities web_search_options": "the policy only writes text.",
        "n best_of": "a turn has one reply. Make a call for each.",
    },
    no_ops={"modalities": (["text"],), "n": (1,), "best_of": (1,), "web_search_options": ()},
    nested={
        **_OPENAI,
        "messages": _CHAT_MESSAGE,
        "tools": Fields(
            harmless="cache_control",
            nested={"function": Fields("name description parameters strict")},
            types="function",
            because=_FUNCTIONS_ONLY,
        ),
        "tool_choice": Fields(
            nested={"function": Fields("name"), "allowed_tools": Fields("mode tools")},
            types="function allowed_tools",
            because=_FUNCTIONS_ONLY,
        ),
        "response_format": Fields(
            nested={"json_schema": Fields("schema strict", harmless="name description")}
        ),
        # As LiteLLM and OpenRouter take them.
        "reasoning": _REASONING,
        "thinking": _THINKING,
        "output_config": Fields("effort"),
    },
)

_RESPONSES_PART = Fields(
    "text refusal",
    harmless="prompt_cache_breakpoint annotations logprobs parsed",
    types=" ".join(TEXT_PARTS),
    because=_TEXT_ONLY,
)
_RESPONSES_ITEM = Fields(
    "role call_id name arguments",
    harmless="id status phase caller agent encrypted_content parsed_arguments",
    refused={"namespace": _NO_NAMESPACE, "async": _CALLED_DIRECTLY},
    nested=dict.fromkeys(("content", "output", "summary"), _RESPONSES_PART),
    types="message function_call function_call_output reasoning",
    because="only messages and function calls are",
)
RESPONSES = Fields(
    "instructions max_output_tokens parallel_tool_calls stream include top_logprobs truncation "
    "previous_response_id store chat_template_kwargs",
    replaced=_SAMPLING,
    harmless=f"{_OPENAI_HARMLESS} max_tool_calls storage_routing access_programs image",
    refused={
        **_VLLM,
        "conversation": "send `previous_response_id`, or the whole history as `input`.",
        "prompt": "stored prompts exist only at OpenAI. Use `instructions`.",
        "background background_options": "a turn is recorded when its reply is delivered.",
        "context_management": _OWN_TRIMMING,
        "multi_agent": _PROVIDERS_OWN,
        "continue_final_message": "prefill a reply through chat completions.",
    },
    nested={
        **_OPENAI,
        "input": _RESPONSES_ITEM,
        "tools": Fields(
            "name description parameters strict output_schema",
            refused={"defer_loading allowed_callers async": _CALLED_DIRECTLY},
            no_ops={"allowed_callers": (["direct"],)},
            types="function",
            because=_FUNCTIONS_ONLY,
        ),
        "tool_choice": Fields(
            "name mode tools", types="function allowed_tools", because=_FUNCTIONS_ONLY
        ),
        "text": Fields(
            harmless="verbosity",
            nested={"format": Fields("schema strict", harmless="name description")},
        ),
        "reasoning": _REASONING,
    },
)

_ANTHROPIC_TEXT = Fields(
    "text", harmless="cache_control citations parsed_output", types="text", because=_TEXT_ONLY
)
_ANTHROPIC_BLOCK = Fields(
    "text thinking id name input tool_use_id is_error status",
    harmless="cache_control citations parsed_output signature caller",
    refused={"toolset_name": _NO_NAMESPACE},
    nested={"content": _ANTHROPIC_TEXT},
    types="text thinking tool_use tool_result",
    because="only text, thinking, tool calls and their results are",
)
_ANTHROPIC_FORMAT = Fields("schema")
MESSAGES = Fields(
    "max_tokens stop_sequences stream chat_template_kwargs",
    replaced=_SAMPLING,
    harmless=(
        "metadata service_tier speed inference_geo cache_control diagnostics billing_policy "
        "fallbacks fallback_credit_token server_timeout_minutes"
    ),
    refused={
        **_VLLM,
        "mcp_servers container": "the agent must run its own tools.",
        "compaction": _OWN_TRIMMING,
        "continue_final_message": "a last assistant message is continued without it.",
    },
    nested={
        "system": _ANTHROPIC_TEXT,
        "messages": Fields(
            "role",
            refused={"clear_at": _OWN_TRIMMING, "output_config": "set it on the request."},
            no_ops={"clear_at": ("never",)},
            nested={"content": _ANTHROPIC_BLOCK},
        ),
        "tools": Fields(
            "name description input_schema input_examples strict",
            harmless="cache_control eager_input_streaming",
            refused={"defer_loading allowed_callers": _CALLED_DIRECTLY},
            no_ops={"allowed_callers": (["direct"],)},
            types="custom",
            because="Anthropic's built-in tools are defined only there",
        ),
        "tool_choice": Fields("name disable_parallel_tool_use"),
        "output_config": Fields(
            "effort", refused={"task_budget": _PROVIDERS_OWN}, nested={"format": _ANTHROPIC_FORMAT}
        ),
        "output_format": _ANTHROPIC_FORMAT,
        "thinking": _THINKING,
        "thread": Fields(types="create", because="each call must send the whole history"),
        "resumption": Fields(refused={"token": _WHOLE_HISTORY}),
        "context_management": Fields(
            nested={
                # Whether earlier thinking is shown is the chat template's decision.
                "edits": Fields(
                    harmless="keep",
                    types="clear_thinking_20251015",
                    because="the history is never edited for you",
                )
            }
        ),
    },
)
