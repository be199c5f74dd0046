"""Writes an Ollama Modelfile. Ollama reads no Jinja, so the prompt is put as a Go template.

What stands between two messages is cut out of sample prompts, whose contents are all one mark.
"""

import json
import re
from typing import Any

from rftkit.chat.formats import FALLBACK, BadRequest
from rftkit.chat.templates import ChatTemplate
from rftkit.export.chat_template import TEMPLATES
from rftkit.records import Json

_MARK = "Qz"
_FUNCTION = {"name": _MARK, "description": "d", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": _FUNCTION}
_CALLED = {"name": _MARK, "arguments": {}}
_CALL = {"id": "a" * 9, "type": "function", "function": _CALLED}
_WRITTEN = [
    *map(json.dumps, (_TOOL, _FUNCTION)),
    f"<tool_call>\n{json.dumps(_CALLED)}\n</tool_call>",
]
_MARKED = re.compile("|".join(map(re.escape, [*_WRITTEN, _MARK])))
# The roles, the number of tools, and a name for each stretch of text around their marks.
_SAMPLES = (
    ("system user", 0, "open_system after_system user_to_reply"),
    ("user assistant user", 0, "bare after_user before_user _"),
    ("system user", 2, "open_both system_to_tools between_tools after_tools _"),
    ("user caller tool tool", 1, "open_tools _ _ before_result between_results result_to_reply"),
    ("user caller tool user", 1, "_ _ _ _ result_to_user _"),
    ("user caller tool assistant user", 1, "_ _ _ _ after_result _ _"),
)


def modelfile(template: ChatTemplate, variables: Json) -> str | None:
    """None for a model that thinks or has calls of another family, which Ollama must know."""
    if template.format.family is not FALLBACK.family:
        return None
    tokenizer = template.tokenizer
    pieces: dict[str, str] = {}
    for roles, tools, names in _SAMPLES:
        try:
            prompt = template.prompt(list(map(_message, roles.split())), [_TOOL] * tools, variables)
        except BadRequest:
            return None
        # Ollama adds this itself where the tokenizer does.
        adds_bos = tokenizer.encode("")[:1] == prompt[:1] == [tokenizer.bos_token_id]
        text = tokenizer.decode(prompt[adds_bos:], clean_up_tokenization_spaces=False)
        found = _MARKED.split(text)
        if len(found) != len(names.split()) or template.thought_after(prompt) != "ruled out":
            return None
        pieces |= dict(zip(names.split(), found, strict=True))
    is_wrapped = _WRITTEN[0] in text
    pieces["open_tool"] = '{"type": "function", "function": ' * is_wrapped
    pieces["close_tool"] = "}" * is_wrapped
    del pieces["_"]
    settings = (f"{{{{- ${name} := {_quoted(text)} }}}}\n" for name, text in pieces.items())
    body = (TEMPLATES / "ollama.gotmpl").read_text(encoding="utf-8").rstrip()
    # Ollama's own defaults would add a penalty that training never had.
    return (
        f'FROM .\nTEMPLATE """{"".join(settings)}{body}"""\nPARAMETER repeat_penalty 1\n'
        f"PARAMETER stop {_quoted(tokenizer.eos_token)}\n"
    )


def tokenizer_warning(tokenizer: Any) -> str | None:
    """Ollama's converter knows a byte-level tokenizer by its splitting pattern, if it has one."""
    steps = str(json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"])
    if "'ByteLevel'" not in steps or "'Split'" in steps:
        return None
    return (
        "Ollama's own converter splits this model's text into other tokens than training did, "
        "which spoils its answers. For Ollama, convert it with llama.cpp, and name that GGUF file "
        "after FROM in the Modelfile."
    )


def _message(role: str) -> Json:
    if role == "caller":
        return {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    return {"role": role, "content": _MARK, "tool_call_id": _CALL["id"]}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
