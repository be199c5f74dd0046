"""The arguments of a call, from the notations in which models write them, as JSON."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress

from rftkit.chat.json_schema import choices
from rftkit.records import Json

_STRING = r'"(?:\\.|[^"\\])*"'
_IDENTIFIER = r"[A-Za-z_]\w*(?:[-.]\w+)*"
_GEMMA = re.compile(
    rf'<\|"\|>(?P<text>.*?)<\|"\|>|{_STRING}|(?<=[{{,])\s*(?P<key>\w+)\s*:', re.DOTALL
)
_PYTHON = re.compile(
    rf"""(?P<string>{_STRING} | '(?:\\.|[^'\\])*')
    | (?P<function>{_IDENTIFIER})\s*\( | (?P<key>{_IDENTIFIER})\s*= | \) | True | False | None""",
    re.VERBOSE,
)
_PYTHON_WORDS = {")": "}}", "True": "true", "False": "false", "None": "null"}
# What Python's strings spell otherwise than JSON's.
_REQUOTED = {"\\'": "'", '"': '\\"', "\t": "\\t"}
_ANY_TYPE = ("object", "array", "integer", "number", "boolean", "null")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _from_gemma(text: str) -> str:
    """Gemma's keys are bare, and its strings stand unescaped between two markers."""

    def rewritten(found: re.Match[str]) -> str:
        if found["text"] is not None:
            return json.dumps(found["text"])
        return f'"{found["key"]}":' if found["key"] else found[0]

    return _GEMMA.sub(rewritten, text)


def _from_python(text: str) -> str:
    """A list of calls with keyword arguments. Their names may be ones that Python would refuse."""

    def rewritten(found: re.Match[str]) -> str:
        if found["function"]:
            return f'{{"name": "{found["function"]}", "arguments": {{'
        if found["key"]:
            return f'"{found["key"]}":'
        if string := found["string"]:
            inner = re.sub(r'\\.|["\t]', lambda c: _REQUOTED.get(c[0], c[0]), string[1:-1])
            return f'"{inner}"'
        return _PYTHON_WORDS.get(found[0], found[0])

    if not text.lstrip().startswith("["):
        raise ValueError("The calls are not in a list.")
    return _PYTHON.sub(rewritten, text)


AS_JSON: dict[str, Callable[[str], str]] = {
    "json": str,
    "gemma": _from_gemma,
    "python": _from_python,
}


def typed(arguments: Json, schema: Json, is_quoted: bool) -> Json:
    """The arguments, with each text as the first other type of its parameter that it spells.

    Where strings stand in quotes, one that may be a string stays one.
    """
    cast = dict(arguments)
    for name, parameter in (schema.get("properties") or {}).items():
        text = arguments.get(name)
        kinds = [kind for each in choices(parameter, schema) for kind in _kinds(each)]
        if not isinstance(text, str) or (is_quoted and "string" in kinds):
            continue
        for kind in kinds:
            with suppress(ValueError, KeyError):
                cast[name] = _as(kind, text.strip())
                break
    return cast


def _kinds(schema: Json) -> list[str]:
    if "type" in schema:
        return [schema["type"], "null"] if schema.get("nullable") else [schema["type"]]
    values = schema.get("enum") or [schema.get("const")]
    return ["string"] if all(isinstance(each, str) for each in values) else list(_ANY_TYPE)


def _as(kind: str, text: str) -> object:
    """Raises `ValueError` or `KeyError` unless the text spells a value of this kind."""
    if kind == "boolean":
        return _BOOLEANS[text.lower()]
    if kind == "null" and text in ("null", "None"):
        return None
    if kind in ("integer", "number"):
        with suppress(ValueError):
            return int(text)
        number = float(text)
        if number.is_integer() and (kind == "integer" or "." not in text):
            return int(number)
        if kind == "number" and math.isfinite(number):
            return number
    if (kind, text[:1]) in (("object", "{"), ("array", "[")):
        return json.loads(text)
    raise ValueError(f"It is no {kind}.")
