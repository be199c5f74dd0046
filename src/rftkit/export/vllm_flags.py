"""The flags with which a deployed vLLM reads a model's replies most nearly as training did."""

from rftkit.chat.families import HERMES
from rftkit.chat.templates import ChatTemplate

# Left to itself, vLLM prefers the files in Mistral's own format, and ignores the chat template.
_HUGGING_FACE_FILES = dict.fromkeys(("--tokenizer-mode", "--config-format", "--load-format"), "hf")


def vllm_flags(template: ChatTemplate) -> dict[str, str]:
    family, thinking = template.format.family, template.format.thinking
    source = str(template.tokenizer.chat_template)
    flags = {"--tool-call-parser": family.vllm_parser}
    # Granite 4 writes its arguments as a string, which vLLM's other parsers pass on as one.
    if family is HERMES and "<|start_of_role|>" in source:
        flags["--tool-call-parser"] = "granite4"
    if family.vllm_parser == "mistral":
        flags |= _HUGGING_FACE_FILES
    if thinking is None:
        return flags
    if thinking.open == "<think>":
        # Its parser takes a whole reply for a thought, unless it hears that thinking is off.
        default = template.thought_after(template.prompt([{"role": "user", "content": "u"}], None))
        if default != "begun" and "enable_thinking" not in source:
            return flags
        if default == "ruled out":
            flags["--default-chat-template-kwargs"] = '{"enable_thinking": false}'
    return flags | {"--reasoning-parser": thinking.vllm_parser}
