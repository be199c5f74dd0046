"""Writes an Ollama Modelfile. Ollama reads no Jinja, so the prompt is put as a Go template.

What stands between two messages is cut out of sample prompts, whose contents are all one mark.
"""

import hashlib
import json
import re
from pathlib import Path

from rftkit.chat.formats import FALLBACK, BadRequest
from rftkit.chat.templates import ChatTemplate
from rftkit.export.chat_template import TEMPLATES
from rftkit.records import Json

_GGUF_FILE = "model.gguf"
NEEDS_GGUF = (
    "Ollama's own converter would split text into other tokens than training did, so the Modelfile "
    f"names {_GGUF_FILE}. To use Ollama, first make that file in the export's folder with "
    f"llama.cpp: python convert_hf_to_gguf.py . --outtype f16 --outfile {_GGUF_FILE}"
)
# The splitting patterns that Ollama's converter knows, by the start of their SHA-256: those of
# Llama 3, Qwen2 and Qwen3.5. For any other it uses a default, and says so only in its log.
_KNOWN_PATTERNS = ("d98f9631be1e", "1ff7f4106489", "d30d75d9059f")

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


def modelfile(template: ChatTemplate, variables: Json, needs_gguf: bool) -> str | None:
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
    source = f"# {NEEDS_GGUF}\nFROM ./{_GGUF_FILE}" if needs_gguf else "FROM ."
    # Ollama's defaults add a penalty, and its OpenAI API overrides a temperature but not `top_k`.
    return (
        f'{source}\nTEMPLATE """{"".join(settings)}{body}"""\nPARAMETER repeat_penalty 1\n'
        f"PARAMETER top_k 1\nPARAMETER stop {_quoted(tokenizer.eos_token)}\n"
    )


def converts_tokenizer(folder: Path) -> bool:
    """Whether Ollama's converter is known to get the tokenizer in this export right."""
    if (folder / "tokenizer.model").is_file():  # It takes a SentencePiece model as it is.
        return True
    if not (folder / "tokenizer.json").is_file():
        return False
    splitter = json.loads((folder / "tokenizer.json").read_bytes()).get("pre_tokenizer") or {}
    steps = [step for step in splitter.get("pretokenizers", ()) if step["type"] == "Split"]
    patterns = "".join(step["pattern"].get("Regex", "") for step in steps)
    return hashlib.sha256(patterns.encode()).hexdigest().startswith(_KNOWN_PATTERNS)


def _message(role: str) -> Json:
    if role == "caller":
        return {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    return {"role": role, "content": _MARK, "tool_call_id": _CALL["id"]}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
